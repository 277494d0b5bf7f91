"""A workload on a user's own values, with a kernel that may stand in for their reference."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from orchestrator.measure.bench import Bench
from orchestrator.measure.given_inputs import GivenCheck, GivenInputs
from orchestrator.measure.records import MeasureSettings, Runnable, StandIn
from orchestrator.measure.workload import BaseWorkload, LoadedKernel
from orchestrator.ops.base import Problem
from orchestrator.ops.custom.given import ArraySet, Given
from orchestrator.ops.hard_inputs import HardInputs
from orchestrator.util.arrays import as_numpy
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status

_NOTABLE = 0.01  # Of an output's largest value. Atomic sums differ from call to call by less.


@dataclass
class _OnHost:
    """The sets of values, and what the reference has given for each."""

    sets: list[ArraySet]
    expected: dict[int, ArraySet] = field(default_factory=dict)


# The last problem's. It outlasts a workload, because a user's reference can be slow.
_ON_HOST: dict[tuple[str, int], _OnHost] = {}


def forget_values() -> None:
    _ON_HOST.clear()


class GivenWorkload(BaseWorkload):
    """Kernels are timed on the first set of values, and checked again on the second."""

    inputs: GivenInputs

    def __init__(
        self,
        bench: Bench,
        problem: Problem,
        device: Device,
        settings: MeasureSettings,
        stand_in: StandIn,
    ) -> None:
        assert isinstance(problem.op, Given)
        super().__init__(bench, problem, device)
        self._op = problem.op
        if (key := (problem.key, settings.seed)) not in _ON_HOST:
            forget_values()
            _ON_HOST[key] = _OnHost(self._op.value_sets(problem, settings.seed))
        self._host = _ON_HOST[key]
        self.inputs = GivenInputs(bench, problem, self._host.sets)
        self.inputs.updated = set(problem.outputs)
        self._given_checks: dict[int, dict[str, GivenCheck]] = {}
        self._stand_in = self.load(stand_in.runnable) if stand_in.runnable else None
        found = stand_in.updates
        self.updates = tuple(filter(self._is_read, self._op.undecided)) if found is None else found
        self.inputs.updated -= set(self._op.undecided) - set(self.updates)

    def admit(self, runnable: Runnable) -> LoadedKernel:
        self.inputs.select(0)
        return super().admit(runnable)

    def renew_inputs(self, hard: HardInputs | None = None) -> None:
        self.inputs.select(len(self._host.sets) - 1)

    def check(self, loaded: LoadedKernel) -> float:
        if loaded.is_baseline and self._problem.masks:  # It ignores the mask.
            self._call(loaded)
            return 0.0
        if (number := self.inputs.current) not in self._given_checks:
            self._given_checks[number] = self._checks_of(number)
        try:
            outputs = self._call(loaded)
            return max(
                one.relative_error(outputs[n]) for n, one in self._given_checks[number].items()
            )
        except StageError as error:
            unkeyed = self.inputs.updated & self._op.unkeyed
            if error.failure.status is Status.WRONG_RESULT and unkeyed:  # Other values may mend it.
                raise StageError(Status.WRONG_RESULT, str(error), transient=True) from None
            raise

    def _checks_of(self, number: int) -> dict[str, GivenCheck]:
        op, values, known = self._op, self._host.sets[number], self._host.expected
        if op.has_reference:
            if number not in known:
                known[number] = op.reference(self._problem, values, self.bench.host.upload)
            expected, allows_nan = known[number], True
        else:  # NaN would mostly show that the stand-in has read past an input.
            assert self._stand_in
            outputs = self._call(self._stand_in)
            expected = {name: np.array(as_numpy(outputs[name])) for name in op.checked}
            inputs = (values[name] for name in self._problem.inputs)
            allows_nan = any((array != array).any() for array in inputs)
        return {
            n: GivenCheck(self.bench, self._problem, n, expected[n], allows_nan) for n in op.checked
        }

    def _is_read(self, name: str) -> bool:
        """Whether what the stand-in leaves in an output depends on what that has held before."""
        loaded = self._stand_in
        assert loaded
        self.inputs.select(0)
        array = loaded.outputs[name].array
        usual = np.array(as_numpy(self._call(loaded)[name]))
        try:
            for start in _starts(usual.dtype):
                self._restore(loaded)
                array[...] = self.bench.host.upload(np.full((), start, usual.dtype))
                self._run(loaded)
                if _differs(as_numpy(array), usual, _NOTABLE):
                    self._require_a_change(name, usual)
                    return True
            return False
        finally:
            self.inputs.restore()
            for output in loaded.outputs.values():
                output.reset_guards()

    def _require_a_change(self, name: str, result: np.ndarray) -> None:
        """An earlier call's result in an output would hide what isn't written."""
        start, limit = self._host.sets[0][name], self._op.limit(self._problem, name)
        if (start != start.flat[0]).any() and not _differs(start, result, limit):
            message = (
                f"{name} holds its result before the call, and the kernel reads it or leaves a "
                "part unwritten: pass other values in it, or name it in updates"
            )
            raise StageError(Status.WRONG_RESULT, message, transient=True)


def _starts(dtype: np.dtype) -> Iterator[object]:
    """The output may be a counter or hold indices, so the harmless values come first."""
    yield from (0, 1)
    if dtype.kind in "iu":
        yield from (np.iinfo(dtype).max, np.iinfo(dtype).min)
    elif dtype.kind != "b":
        yield from (np.nan, np.inf, -np.inf)


def _differs(found: np.ndarray, usual: np.ndarray, share: float) -> bool:
    if found.tobytes() == usual.tobytes():
        return False
    if usual.dtype.kind in "iub":
        return True
    found, usual = found.astype(np.float64), usual.astype(np.float64)
    largest = np.max(abs(usual), where=np.isfinite(usual), initial=0)
    return not np.allclose(found, usual, 0, share * largest, equal_nan=True)
