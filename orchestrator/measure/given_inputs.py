"""A user's own values on a device, and the check of what a kernel makes of them."""

import math
import re
from typing import Any

import numpy as np

from orchestrator.measure.bench import Bench
from orchestrator.measure.buffers import Guarded, require_memory
from orchestrator.measure.check import Check
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.custom.given import ArraySet, Given
from orchestrator.planning.planners import Layout
from orchestrator.util.arrays import as_numpy, assign, dtype_name
from orchestrator.util.errors import StageError, Status


class GivenInputs:
    """Each set of values stays on the device, and one at a time is in the arrays of the kernels."""

    def __init__(self, bench: Bench, problem: Problem, sets: list[ArraySet]) -> None:
        size = sum(operand.nbytes for operand in problem.operands.values())
        require_memory(bench, "the arguments", (1 + len(sets)) * size)
        self._guarded, self._images = {}, list[dict[str, Array]]()
        for name, one in problem.operands.items():
            if one.role == "input":
                self._guarded[name] = Guarded(bench, one.shape, one.dtype, math.nan, one.strides)
        # What the outputs hold before a call, if they are updated.
        self._starts = [
            {n: bench.host.upload(values[n]) for n in problem.outputs} for values in sets
        ]
        for values in sets:
            for name, guarded in self._guarded.items():
                assign(guarded.array, bench.host.upload(values[name]))
            self._images.append({n: bench.host.copy(g.bits) for n, g in self._guarded.items()})
        self.current = len(sets) - 1
        self.updated: set[str] = set()

    @property
    def arrays(self) -> dict[str, Array]:
        starts = {name: self._starts[self.current][name] for name in self.updated}
        return {name: guarded.array for name, guarded in self._guarded.items()} | starts

    def select(self, number: int) -> None:
        if number != self.current:
            self.current = number
            self.restore()

    def restore(self) -> None:
        for name, guarded in self._guarded.items():
            guarded.bits[...] = self._images[self.current][name]

    def verify_unchanged(self) -> None:
        """By their bits, since a user's values may be NaN."""
        for name, guarded in self._guarded.items():
            if (guarded.bits != self._images[self.current][name]).any():
                message = f"the kernel changed its input {name}: it should be an output, or scratch"
                if guarded.is_breached():
                    message = f"the kernel wrote outside its input {name}"
                self.restore()  # The next runnable needs them whole.
                raise StageError(Status.WRONG_RESULT, message)


class GivenCheck:
    """The usual check of one output, with the user's limit. Integers count to their last bit."""

    def __init__(
        self, bench: Bench, problem: Problem, name: str, expected: np.ndarray, allows_nan: bool
    ) -> None:
        op = problem.op
        assert isinstance(op, Given)
        self._bench, self._name, self._expected = bench, name, expected
        self._limit, dtype = op.limit(problem, name), problem.operands[name].dtype
        self._exact = self._nans = None
        if "float" not in dtype and not self._limit:
            with np.errstate(invalid="ignore"):
                if ((narrow := expected.astype(dtype)) == expected).all():
                    self._exact = bench.host.upload(narrow)
                    return
        wide = expected.astype(np.float64)
        if allows_nan and (nans := np.isnan(wide)).any():
            self._nans, wide[nans] = bench.host.upload(nans), 0
        self._check = Check(bench, problem, name, Layout.MATRIX, bench.host.upload(wide), True, 1)
        self._check.tolerance = self._limit

    def relative_error(self, output: Array) -> float:
        """Raises `wrong_result`, with the element that is furthest off."""
        if self._exact is not None:
            if (output != self._exact).any():
                raise StageError(Status.WRONG_RESULT, self._worst(output))
            return 0.0
        judged = output
        if self._nans is not None:
            judged = self._bench.float64(output)
            there = judged[self._nans]
            judged[self._nans] = self._bench.float64(there == there) * 1e300
        try:
            return self._check.relative_error(judged)
        except StageError as error:
            cause = re.sub(r"block .* of matrix \d+", "a block", str(error).rpartition(": ")[2])
            raise StageError(Status.WRONG_RESULT, f"{self._worst(output)}: {cause}") from None

    def _worst(self, output: Array) -> str:
        actual: Any = as_numpy(output)
        if "float" in dtype_name(actual):
            actual = actual.astype(np.float64)
        with np.errstate(invalid="ignore"):
            expected = self._expected.astype(np.float64)
            errors = np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf) + 1
            errors *= ~((actual == self._expected) | (np.isnan(expected) & (actual != actual)))
        at = np.unravel_index(np.nan_to_num(errors).argmax(), np.shape(errors))
        found, right = (
            f"{v:.7g}" if isinstance(v, float) else v
            for v in (actual[at].item(), self._expected[at].item())
        )
        return f"{self._name}{list(map(int, at))} is {found}, and should be {right}"
