"""A problem's inputs on a device, where runnables are checked before and after their timing."""

import functools
import importlib
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from orchestrator.backends.base import Backend
from orchestrator.backends.compiler import Compiler
from orchestrator.backends.library.backend import Library
from orchestrator.measure.bench import Bench
from orchestrator.measure.buffers import Inputs, InputValues, Output, Workspace, outputs_of
from orchestrator.measure.check import Check, checks_of
from orchestrator.measure.records import MeasureSettings, Runnable
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.hard_inputs import LOWEST, HardInputs
from orchestrator.planning.planners import Layout
from orchestrator.runtime.launcher import (
    Call,
    OwnWorkspace,
    Restoring,
    Returning,
    Storing,
    launcher_class,
)
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status, UsageError

_SPARE_SHARE = 0.25  # Of the free memory, for a second set of inputs that is kept.


@dataclass
class LoadedKernel:
    """A runnable that is loaded, with the buffers that it is checked and timed in."""

    call: Call
    problem: Problem  # The one that it solves.
    layout: Layout
    outputs: dict[str, Output]
    workspace: Workspace | OwnWorkspace
    prepare_ms: float
    is_baseline: bool
    rel_error: float = 0.0


class AnyInputs(Protocol):
    """The arrays that kernels read, with the values that updated outputs start from."""

    @property
    def arrays(self) -> dict[str, Array]: ...

    def verify_unchanged(self) -> None: ...


class BaseWorkload(ABC):
    """Holds the inputs that all kernels of one measurement are checked and timed on."""

    inputs: AnyInputs
    updates: tuple[str, ...] = ()  # As in `StandIn`.

    def __init__(self, bench: Bench, problem: Problem, device: Device) -> None:
        self.bench, self._problem, self._device = bench, problem, device

    @abstractmethod
    def renew_inputs(self, hard: HardInputs | None = None) -> None:
        """Other values in the same arrays."""

    @abstractmethod
    def check(self, loaded: LoadedKernel) -> float:
        """The relative error of one call on the inputs as they are now."""

    def check_hard(self, loaded: LoadedKernel, hard: HardInputs) -> None:
        """The inputs have been renewed with `hard`."""
        self.check(loaded)

    def admit(self, runnable: Runnable) -> LoadedKernel:
        """Load and check it."""
        loaded = self.load(runnable)
        loaded.rel_error = self.check(loaded)
        return loaded

    def load(self, runnable: Runnable) -> LoadedKernel:
        bench, backend, plan = self.bench, runnable.backend, runnable.plan
        problem = self._problem
        if isinstance(backend, Library):
            problem = backend.solves(problem, self._device)
        outputs = outputs_of(bench, problem, plan.layout)
        spans = Workspace(bench, runnable.build.manifest.workspace)
        import_runtime(backend, self._device)
        started = time.perf_counter()
        tables = {name: bench.host.upload(table) for name, table in plan.tables.items()}
        buffers = self.inputs.arrays | tables | spans.spans
        buffers |= {name: output.array for name, output in outputs.items()}
        call = backend.prepare(runnable.build, problem, self._device, buffers)
        prepare_ms = (time.perf_counter() - started) * 1e3
        workspace = call if isinstance(call, OwnWorkspace) else spans
        call = call.call if isinstance(call, OwnWorkspace) else call
        return LoadedKernel(
            call, problem, plan.layout, outputs, workspace, prepare_ms, runnable.is_baseline
        )

    def timed_call(self, loaded: LoadedKernel) -> Call:
        """Left alone, an output that is updated would drift towards infinity or zero."""
        if loaded.outputs.keys() & self.inputs.arrays.keys():
            return Restoring(loaded.call, functools.partial(self._restore, loaded))
        return loaded.call

    def is_sound(self) -> bool:
        """A CUDA error sticks to the process."""
        try:
            self.bench.run(lambda: None)
        except RuntimeError:
            return False
        return True

    def _restore(self, loaded: LoadedKernel) -> None:
        for name in loaded.outputs.keys() & self.inputs.arrays.keys():
            loaded.outputs[name].array[...] = self.inputs.arrays[name]

    def _call(self, loaded: LoadedKernel) -> dict[str, Array]:
        """The outputs of one call."""
        for output in loaded.outputs.values():
            output.poison()
        self._restore(loaded)
        self._run(loaded)
        self.inputs.verify_unchanged()
        for guarded in (*loaded.outputs.values(), loaded.workspace):
            guarded.verify_guards()
        return {name: output.array for name, output in loaded.outputs.items()}

    def _run(self, loaded: LoadedKernel) -> None:
        call, updated = loaded.call, self.inputs.arrays
        if isinstance(call, Returning):
            call = call.copied_into(
                {n: o.array for n, o in loaded.outputs.items() if n not in updated}
            )
        self.bench.run(call.whole if isinstance(call, Storing) else call)


class Workload(BaseWorkload):
    """Its values are drawn at random, or made by the op."""

    inputs: Inputs

    def __init__(
        self, bench: Bench, problem: Problem, device: Device, settings: MeasureSettings, long: bool
    ) -> None:
        """A `long` one will see many runnables, so it keeps its references."""
        super().__init__(bench, problem, device)
        self.inputs, self._long = Inputs(bench, problem, settings.seed), long
        self._alternates = long and self.inputs.bytes <= _SPARE_SHARE * bench.free_bytes()
        self._spare: InputValues | None = None
        self._checks: dict[tuple[InputValues, str, Layout], dict[str, Check]] = {}

    def renew_inputs(self, hard: HardInputs | None = None) -> None:
        """A long workload alternates between two sets."""
        if self._alternates and not hard:
            spare, self._spare = self._spare, self.inputs.values
            if spare:
                return self.inputs.restore(spare)
        else:
            self._checks.clear()
        self.inputs.draw(hard)

    def check(self, loaded: LoadedKernel) -> float:
        outputs = self._call(loaded)
        values, problem, layout = self.inputs.values, loaded.problem, loaded.layout
        kind = values, problem.key, layout
        if kind not in self._checks:
            self._checks[kind] = checks_of(self.bench, problem, layout, values.masked, self._long)
        return max(self._checks[kind][name].relative_error(outputs[name]) for name in outputs)

    def check_hard(self, loaded: LoadedKernel, hard: HardInputs) -> None:
        outputs = self._call(loaded)
        verify_hard(self.bench, loaded.problem, loaded.layout, self.inputs, hard, outputs)


def import_runtime(backend: Backend, device: Device) -> None:
    """The slow imports of `prepare`, so that they don't count as a kernel's set-up."""
    for module in backend.imports:
        importlib.import_module(module)
    if isinstance(backend, Compiler):
        launcher_class(backend.runtime(device).kind)


_TOLERANCE = 0.05
_REFERENCE_TOLERANCE = 0.005  # A reference that only just passes says little.
# Where rounding decides a result, as near a tie, the reference is right in some blocks by luck. So
# a kernel may miss this share of them, and the share that the reference misses itself.
_LUCKY_SHARE = 0.25


def verify_hard(
    bench: Bench,
    problem: Problem,
    layout: Layout,
    inputs: Inputs,
    hard: HardInputs,
    outputs: dict[str, Array],
) -> None:
    """Raises `wrong_result` if an output fails."""
    checks = functools.partial(checks_of, bench, problem, layout)
    if hard.always_computable:
        for name, check in checks(inputs.values.masked, gain=hard.gain).items():
            check.relative_error(outputs[name], max(check.tolerance, _TOLERANCE))
        return
    with np.errstate(all="ignore"):
        try:
            exact = checks(inputs.values.masked, keep=True)
        except UsageError:  # The user's reference refuses such inputs.
            return
        for name, check in exact.items():
            fit = check.blocks_within(-LOWEST.get(check.dtype, -np.inf))
            wrong = fit & ~check.right_blocks(outputs[name], max(check.tolerance, _TOLERANCE))
            if not wrong.any():  # In 16 bits a reference can be slow, so it runs only if it must.
                continue
            try:
                rounded = checks(inputs.masked(inputs.arrays))[name]
                limit = max(check.tolerance, _REFERENCE_TOLERANCE)
                right = fit & check.right_blocks(rounded, limit)
            except Exception:  # It was written for float64, and may fail in any way without.
                return
            missed, judged = (wrong & right).sum(), right.sum()
            if missed > (_LUCKY_SHARE + 1 - judged / fit.sum()) * judged:
                blocks = f"{missed} of the {judged} blocks in which the reference is right"
                message = f"the kernel is wrong in {blocks} in {problem.dtype}"
                raise StageError(Status.WRONG_RESULT, message)
