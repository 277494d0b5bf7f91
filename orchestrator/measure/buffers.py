"""The arrays of a measurement, with traps for a kernel that writes where it shouldn't."""

import math

import numpy as np

from orchestrator.backends.base import Span
from orchestrator.errors import StageError, Status
from orchestrator.measure.bench import Bench
from orchestrator.ops.base import ITEM_BYTES, Array, Problem, Shape, Values

_GUARD_ELEMENTS = 1024
_GUARD_VALUE = -12288.0  # Exact in every type of float.
_OF_INTEGERS = 113, 117  # In place of NaN and of that.
_CHECK_BYTES = 2**28  # Room for the check's temporaries.


class Inputs:
    """Seeded values of both signs, and float64 copies that no kernel sees.

    What a mask drops has values too, so a kernel that reads it fails the check.
    """

    def __init__(self, bench: Bench, problem: Problem, seed: int) -> None:
        shapes = problem.op.input_shapes()
        masks = problem.op.input_masks(problem)
        copied = sum(
            max(math.prod(shapes[n]), m.heads * math.prod(m.shape)) for n, m in masks.items()
        )
        require_memory(bench, "the inputs", _input_bytes(problem) + copied * 12)
        random = np.random.default_rng(seed)
        self.arrays = {
            name: _drawn(bench, shape, problem.op.input_values(name, problem.dtype), random)
            for name, shape in shapes.items()
        }
        self.exact = {name: bench.float64(array) for name, array in self.arrays.items()}
        self.masked = dict(self.exact)
        for name, mask in masks.items():
            stack = self.exact[name].reshape(-1, *mask.shape)
            by_layout = stack.reshape(-1, min(len(stack), mask.heads), *mask.shape)
            self.masked[name] = (by_layout * bench.upload(mask.dense())).reshape(-1, *mask.shape)

    def verify_unchanged(self) -> None:
        changed = [name for name, array in self.arrays.items() if (array != self.exact[name]).any()]
        for name in changed:
            self.arrays[name][...] = self.exact[name]  # The next contender needs them whole.
        if changed:
            raise StageError(Status.WRONG_RESULT, f"the kernel changed its input {changed[0]}")


def _drawn(bench: Bench, shape: Shape, values: Values, random: np.random.Generator) -> Array:
    if values.range is None:
        return bench.normal(shape, values.dtype)
    array = bench.full(math.prod(shape), 0, values.dtype)
    if "int" in values.dtype:
        low, high = map(math.ceil, values.range)
        array[...] = bench.upload(random.integers(low, high, len(array)))
    else:
        array[...] = bench.upload(random.uniform(*values.range, len(array)))
    return array.reshape(shape)


class Output:
    """NaN everywhere, so that what isn't written shows, between two guard zones."""

    def __init__(self, bench: Bench, shape: Shape, dtype: str, what: str = "output") -> None:
        size, self._what = math.prod(shape), what
        require_memory(bench, f"the {what}", size * ITEM_BYTES[dtype])
        blank, guard_value = _OF_INTEGERS if "int" in dtype else (math.nan, _GUARD_VALUE)
        self._guard: float = guard_value
        memory = bench.full(size + 2 * _GUARD_ELEMENTS, blank, dtype)
        self._guards = memory[:_GUARD_ELEMENTS], memory[-_GUARD_ELEMENTS:]
        for guard in self._guards:
            guard[...] = self._guard
        self.array = memory[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].reshape(shape)

    def verify_guards(self) -> None:
        if any((guard != self._guard).any() for guard in self._guards):
            raise StageError(Status.WRONG_RESULT, f"the kernel wrote outside its {self._what}")


class Workspace(Output):
    """What passes between the launches of a call. Its spans are float32, whatever they hold."""

    def __init__(self, bench: Bench, spans: dict[str, Span]) -> None:
        words = {
            name: slice(s.start // 4, -(-(s.start + s.size) // 4)) for name, s in spans.items()
        }
        size = max((span.stop for span in words.values()), default=0)
        super().__init__(bench, (size,), "float32", "workspace")
        self.spans: dict[str, Array] = {name: self.array[span] for name, span in words.items()}


def least_bytes(problem: Problem) -> int:
    """What measuring takes with any plan: the inputs, and what the mask keeps of the output."""
    kept = problem.masks["output"].density if "output" in problem.masks else 1
    output = math.prod(problem.op.output_shape()) * kept * ITEM_BYTES[problem.output_dtype]
    return _input_bytes(problem) + int(output)


def _input_bytes(problem: Problem) -> int:
    elements = sum(math.prod(shape) for shape in problem.op.input_shapes().values())
    return elements * (ITEM_BYTES[problem.dtype] + 8)


def require_memory(bench: Bench, what: str, size: int) -> None:
    # Linux would grant the memory, and later kill a process of its choice.
    free = max(0, bench.free_bytes() - _CHECK_BYTES)
    if size > free:
        message = f"{what} would take {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
        raise StageError(Status.OUT_OF_MEMORY, message, transient=True)
