"""The arrays of a measurement, with traps for a kernel that reads or writes where it shouldn't."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.measure.bench import Bench
from orchestrator.ops.base import ITEM_BYTES, Array, Problem, Shape, span_of
from orchestrator.ops.hard_inputs import HardInputs
from orchestrator.ops.unmasked import Declared
from orchestrator.planning.planners import Layout
from orchestrator.runtime.build import Span
from orchestrator.util.errors import StageError, Status, UsageError

_GUARD_ELEMENTS = 1024
_GUARD_VALUE = -384.0  # Exact in every type of float.
_INTEGER_POISON, _INTEGER_GUARD = 113, 117  # In place of NaN and of that.
_CHECK_BYTES = 2**28  # Room for the check's temporaries.


class Guarded:
    """An array between two guard zones. The gaps that its strides leave are guarded too."""

    def __init__(
        self, bench: Bench, shape: Shape, dtype: str, guard: float, strides: Shape | None = None
    ) -> None:
        host, size = bench.host, span_of(shape, strides) + 2 * _GUARD_ELEMENTS
        guard = guard if "float" in dtype else _INTEGER_GUARD
        memory = bench.full(size, guard, "uint8" if dtype == "bool" else dtype)
        inner = memory[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].view(host.dtype(dtype))
        self.array = host.strided(inner, shape, strides) if strides else inner.reshape(shape)
        # As integers, a NaN equals itself, and torch has all operators for every width.
        self.bits = memory.view(host.dtype(f"int{8 * ITEM_BYTES[dtype]}"))
        self._guard = host.copy(self.bits[:1])
        self._zones: list[Any] = [slice(_GUARD_ELEMENTS), slice(-_GUARD_ELEMENTS, None)]
        if strides and size > math.prod(shape) + 2 * _GUARD_ELEMENTS:
            outside = np.ones(size, bool)
            np.ndarray(shape, bool, outside, _GUARD_ELEMENTS, strides)[...] = False
            self._zones = [host.upload(outside)]

    def is_breached(self) -> bool:
        return any((self.bits[zone] != self._guard).any() for zone in self._zones)

    def reset_guards(self) -> None:
        for zone in self._zones:
            self.bits[zone] = self._guard


@dataclass(frozen=True, eq=False)
class InputValues:
    """Copies of what the inputs hold, which no kernel sees. Those of floats are float64."""

    exact: dict[str, Array]
    masked: dict[str, Array]


class Inputs:
    """Seeded values of both signs, between guards of NaN that spoil what is computed from them.

    What a mask drops has values too, so a kernel that reads it fails the check.
    """

    def __init__(self, bench: Bench, problem: Problem, seed: int) -> None:
        self._bench, self._problem, self._operands = bench, problem, problem.inputs
        self._random = np.random.default_rng(seed)
        self._masks = problem.op.input_masks(problem)
        copied = sum(
            max(math.prod(self._operands[name].shape), mask.heads * math.prod(mask.shape))
            for name, mask in self._masks.items()
        )
        self.bytes = _input_bytes(problem) + copied * 12
        require_memory(bench, "the inputs", self.bytes)
        self._guarded = {
            name: Guarded(bench, operand.shape, operand.dtype, math.nan)
            for name, operand in self._operands.items()
        }
        self.arrays = {name: guarded.array for name, guarded in self._guarded.items()}
        self._fill(list(self.arrays), None)

    def draw(self, hard: HardInputs | None = None) -> None:
        """Put new values into the same arrays. Static operands keep theirs."""
        self._fill([name for name, one in self._operands.items() if one.role != "static"], hard)

    def restore(self, values: InputValues) -> None:
        self.values = values
        for name, guarded in self._guarded.items():
            guarded.array[...] = values.exact[name]
            guarded.reset_guards()

    def masked(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """With zeros where an input's mask drops an element."""
        masked = dict(arrays)
        for name, mask in self._masks.items():
            stack = arrays[name].reshape(-1, *mask.shape)
            by_layout = stack.reshape(-1, min(len(stack), mask.heads), *mask.shape)
            masked[name] = (by_layout * self._bench.host.upload(mask.dense())).reshape(
                -1, *mask.shape
            )
        return masked

    def verify_unchanged(self) -> None:
        for name, guarded in self._guarded.items():
            if guarded.is_breached():
                fault = "wrote outside"
            elif (guarded.array != self.values.exact[name]).any():
                fault = "changed"
            else:
                continue
            self.restore(self.values)  # The next runnable needs them whole.
            raise StageError(Status.WRONG_RESULT, f"the kernel {fault} its input {name}")

    def _fill(self, names: list[str], hard: HardInputs | None) -> None:
        self.values = InputValues({}, {})  # The old copies go before the new ones are made.
        bench, made = self._bench, self._made()
        for name in (name for name in names if name not in made):
            self.arrays[name][...] = bench.normal(self._operands[name].shape, self._dtype(name))
        if hard:
            hard.make(self.arrays)
        for name in made.keys() & names:
            self.arrays[name][...] = bench.host.upload(made[name])
        exact = {
            name: array + 0 if "float" not in self._dtype(name) else bench.float64(array)
            for name, array in self.arrays.items()
        }
        derived = self._problem.op.derived_inputs(self._problem, exact, bench.host.upload)
        for name, values in derived.items():
            self.arrays[name][...] = values.reshape(self._operands[name].shape)
            exact[name] = bench.float64(self.arrays[name])
        self.values = InputValues(exact, self.masked(exact))

    def _made(self) -> dict[str, np.ndarray]:
        made = self._problem.op.make_inputs(self._problem, self._random)
        shapes = {name: tuple(operand.shape) for name, operand in self._operands.items()}
        for name in (name for name in made if np.shape(made[name]) != shapes.get(name)):
            given = f"make_inputs gave {name} as {np.shape(made[name])}"
            raise UsageError(f"{given}, and the inputs are {shapes}")
        for name in (
            name for name in shapes if "float" not in self._dtype(name) and name not in made
        ):
            raise UsageError(f"{name} holds integers, so make_inputs must give its values")
        return {name: np.asarray(values) for name, values in made.items()}

    def _dtype(self, name: str) -> str:
        return self._operands[name].dtype


class Output(Guarded):
    """It is poisoned with NaN, so that what isn't written shows."""

    def __init__(
        self,
        bench: Bench,
        shape: Shape,
        dtype: str,
        what: str = "output",
        strides: Shape | None = None,
    ) -> None:
        require_memory(bench, f"the {what}", span_of(shape, strides) * ITEM_BYTES[dtype])
        super().__init__(bench, shape, dtype, _GUARD_VALUE, strides)
        self._what, self._poison = what, math.nan if "float" in dtype else _INTEGER_POISON
        self.poison()

    def poison(self) -> None:
        self.array[...] = self._poison

    def verify_guards(self) -> None:
        if self.is_breached():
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


def outputs_of(bench: Bench, problem: Problem, layout: Layout) -> dict[str, Output]:
    """The first lies as its plan says, unless the op has declared a shape of its own."""
    shapes = {name: operand.shape for name, operand in problem.outputs.items()}
    if not isinstance(problem.op, Declared):
        shapes[next(iter(shapes))] = layout.shape(problem)
    return {
        name: Output(bench, shapes[name], one.dtype, "output", one.strides)
        for name, one in problem.outputs.items()
    }


def least_bytes(problem: Problem) -> int:
    """What measuring takes with any plan: the inputs, and what the mask keeps of the output."""
    kept = problem.masks["output"].density if "output" in problem.masks else 1
    outputs = int(kept * sum(one.nbytes for one in problem.outputs.values()))
    if problem.by_entry and "weight" in problem.masks:  # Its reference is computed at once.
        outputs += 8 * math.prod(problem.op.output_shape())
    return _input_bytes(problem) + outputs


def _input_bytes(problem: Problem) -> int:
    return sum(one.nbytes + 8 * math.prod(one.shape) for one in problem.inputs.values())


def require_memory(bench: Bench, what: str, size: int) -> None:
    # Linux would grant the memory, and later kill a process of its choice.
    free = max(0, bench.free_bytes() - _CHECK_BYTES)
    if size > free:
        message = f"{what} would take {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
        raise StageError(Status.OUT_OF_MEMORY, message, transient=True)
