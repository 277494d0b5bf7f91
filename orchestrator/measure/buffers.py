"""The arrays of a measurement, with traps for a kernel that writes where it shouldn't."""

import math

from orchestrator.errors import StageError, Status
from orchestrator.measure.bench import Bench
from orchestrator.ops.base import ITEM_BYTES, DType, Problem, Shape

_GUARD_ELEMENTS = 1024
_GUARD_VALUE = -12288.0  # Exact in every dtype.
_CHECK_BYTES = 2**28  # Room for the check's temporaries.


class Inputs:
    """Seeded values of both signs, and a float64 copy that no kernel sees."""

    def __init__(self, bench: Bench, problem: Problem) -> None:
        shapes = problem.op.input_shapes()
        elements = sum(math.prod(shape) for shape in shapes.values())
        _require(bench, "the inputs", elements * (ITEM_BYTES[problem.dtype] + 8))
        self.arrays = {name: bench.normal(shape, problem.dtype) for name, shape in shapes.items()}
        self.exact = {name: bench.float64(array) for name, array in self.arrays.items()}

    def verify_unchanged(self) -> None:
        changed = [name for name, array in self.arrays.items() if (array != self.exact[name]).any()]
        for name in changed:
            self.arrays[name][...] = self.exact[name]  # The next contender needs them whole.
        if changed:
            raise StageError(Status.WRONG_RESULT, f"the kernel changed its input {changed[0]}")


class Output:
    """NaN everywhere, so that what isn't written shows, between two guard zones."""

    def __init__(self, bench: Bench, shape: Shape, dtype: DType) -> None:
        size = math.prod(shape)
        _require(bench, "the output", size * ITEM_BYTES[dtype])
        memory = bench.full(size + 2 * _GUARD_ELEMENTS, math.nan, dtype)
        self._guards = memory[:_GUARD_ELEMENTS], memory[-_GUARD_ELEMENTS:]
        for guard in self._guards:
            guard[...] = _GUARD_VALUE
        self.array = memory[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].reshape(shape)

    def verify_guards(self) -> None:
        if any((guard != _GUARD_VALUE).any() for guard in self._guards):
            raise StageError(Status.WRONG_RESULT, "the kernel wrote outside its output")


def _require(bench: Bench, what: str, size: int) -> None:
    # Linux would grant the memory, and later kill a process of its choice.
    free = max(0, bench.free_bytes() - _CHECK_BYTES)
    if size > free:
        message = f"{what} would take {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
        raise StageError(Status.OUT_OF_MEMORY, message, transient=True)
