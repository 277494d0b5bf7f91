"""A problem's inputs on a device, where contenders are checked before and after their timing."""

import time
from dataclasses import dataclass

from orchestrator.backends.base import Call, OwnWorkspace, Returning
from orchestrator.devices import Device
from orchestrator.measure.bench import Bench
from orchestrator.measure.buffers import Inputs, InputValues, Output, Workspace
from orchestrator.measure.check import Check
from orchestrator.measure.hard_check import verify_hard
from orchestrator.measure.records import Contender, MeasureSettings
from orchestrator.ops.base import Problem
from orchestrator.ops.hard_inputs import HardInputs
from orchestrator.planning.base import Layout

_SPARE_SHARE = 0.25  # Of the free memory, for a second set of inputs that is kept.


@dataclass
class Entrant:
    """A contender that is loaded, with the buffers that it is checked and timed in."""

    call: Call
    problem: Problem  # The one that it solves.
    layout: Layout
    output: Output
    workspace: Workspace | OwnWorkspace
    prepare_ms: float
    is_baseline: bool
    rel_error: float = 0.0


class Sitting:
    def __init__(
        self, bench: Bench, problem: Problem, device: Device, settings: MeasureSettings, long: bool
    ) -> None:
        """A `long` one will see many contenders, so it keeps its references."""
        self.bench, self._problem, self._device, self._long = bench, problem, device, long
        self.inputs = Inputs(bench, problem, settings.seed)
        self._alternates = long and self.inputs.bytes <= _SPARE_SHARE * bench.free_bytes()
        self._spare: InputValues | None = None
        self._checks: dict[tuple[InputValues, str, Layout], Check] = {}

    def admit(self, contender: Contender) -> Entrant:
        """Load and check it."""
        bench, backend, plan = self.bench, contender.backend, contender.plan
        problem = backend.solves(self._problem, self._device)
        output = Output(bench, plan.output_shape(problem), problem.output_dtype)
        spans = Workspace(bench, contender.build.manifest.workspace)
        backend.import_runtime(self._device)
        started = time.perf_counter()
        tables = {name: bench.upload(table) for name, table in plan.tables.items()}
        buffers = {**self.inputs.arrays, **tables, **spans.spans, "O": output.array}
        call = backend.prepare(contender.build, problem, self._device, buffers)
        prepare_ms = (time.perf_counter() - started) * 1e3
        workspace = call if isinstance(call, OwnWorkspace) else spans
        call = call.call if isinstance(call, OwnWorkspace) else call
        entrant = Entrant(
            call, problem, plan.layout, output, workspace, prepare_ms, contender.is_baseline
        )
        entrant.rel_error = self.check(entrant)
        return entrant

    def renew_inputs(self, hard: HardInputs | None = None) -> None:
        """Other values in the same arrays. A long sitting alternates between two sets."""
        if self._alternates and not hard:
            spare, self._spare = self._spare, self.inputs.values
            if spare:
                return self.inputs.restore(spare)
        else:
            self._checks.clear()
        self.inputs.draw(hard)

    def check(self, entrant: Entrant) -> float:
        """The relative error of one call on the inputs as they are now."""
        self._call(entrant)
        values, problem, layout = self.inputs.values, entrant.problem, entrant.layout
        kind = values, problem.key, layout
        if kind not in self._checks:
            self._checks[kind] = Check(self.bench, problem, layout, values.masked, self._long)
        return self._checks[kind].relative_error(entrant.output.array)

    def check_hard(self, entrant: Entrant, hard: HardInputs) -> None:
        """The inputs have been renewed with `hard`."""
        self._call(entrant)
        output = entrant.output.array
        verify_hard(self.bench, entrant.problem, entrant.layout, self.inputs, hard, output)

    def is_sound(self) -> bool:
        """A CUDA error sticks to the process."""
        try:
            self.bench.run(lambda: None)
        except RuntimeError:
            return False
        return True

    def _call(self, entrant: Entrant) -> None:
        call, output = entrant.call, entrant.output
        output.poison()
        self.bench.run(call.copied_into(output.array) if isinstance(call, Returning) else call)
        self.inputs.verify_unchanged()
        output.verify_guards()
        entrant.workspace.verify_guards()
