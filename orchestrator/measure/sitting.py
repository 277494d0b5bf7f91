"""A problem's inputs on a device, where contenders are checked and then timed in turns."""

import math
import time
from dataclasses import dataclass, field

from orchestrator.backends.base import Call, Returning
from orchestrator.devices import Device
from orchestrator.measure.bench import Bench
from orchestrator.measure.buffers import Inputs, Output, Workspace
from orchestrator.measure.check import Check
from orchestrator.measure.records import Contender, MeasureSettings, Timing
from orchestrator.measure.stopping import is_loser, is_precise, median_interval, should_stop
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Layout


@dataclass
class Entrant:
    """A contender that has passed the check."""

    call: Call
    rel_error: float = 0.0
    prepare_ms: float = 0.0
    valid: list[float] = field(default_factory=list)
    dropped: list[float] = field(default_factory=list)


class Sitting:
    def __init__(
        self, bench: Bench, problem: Problem, device: Device, settings: MeasureSettings, long: bool
    ) -> None:
        """A `long` one will see many contenders, so it keeps its references."""
        self._bench, self._problem, self._device = bench, problem, device
        self._settings, self._long = settings, long
        self.inputs = Inputs(bench, problem, settings.seed)
        self._checks: dict[tuple[str, Layout], Check] = {}

    def admit(self, contender: Contender) -> Entrant:
        bench, backend, plan = self._bench, contender.backend, contender.plan
        problem = backend.solves(self._problem, self._device)
        output = Output(bench, plan.output_shape(problem), problem.output_dtype)
        workspace = Workspace(bench, contender.build.manifest.workspace)
        backend.import_runtime(self._device)
        started = time.perf_counter()
        tables = {name: bench.upload(table) for name, table in plan.tables.items()}
        buffers = {**self.inputs.arrays, **tables, **workspace.spans, "O": output.array}
        call = backend.prepare(contender.build, problem, self._device, buffers)
        prepare_ms = (time.perf_counter() - started) * 1e3
        bench.run(call.copied_into(output.array) if isinstance(call, Returning) else call)
        self.inputs.verify_unchanged()
        output.verify_guards()
        workspace.verify_guards()
        kind = problem.key, plan.layout
        if kind not in self._checks:
            self._checks[kind] = Check(bench, problem, plan.layout, self.inputs.masked, self._long)
        return Entrant(call, self._checks[kind].relative_error(output.array), prepare_ms)

    def is_sound(self) -> bool:
        """A CUDA error sticks to the process."""
        try:
            self._bench.run(lambda: None)
        except RuntimeError:
            return False
        return True

    def time(self, entrants: list[Entrant], best_us: float = math.inf) -> list[Timing]:
        return time_in_turns(self._bench, entrants, self._settings, best_us)


def time_in_turns(
    bench: Bench, entrants: list[Entrant], settings: MeasureSettings, best_us: float = math.inf
) -> list[Timing]:
    """This ends early where all are clearly slower than `best_us`."""
    calls = [entrant.call for entrant in entrants]
    bench.warm_up(calls)
    series = [entrant.valid for entrant in entrants]
    started, rounds, lost = time.monotonic(), 0, False
    while not (lost or should_stop(series, rounds, time.monotonic() - started, settings)):
        for samples in bench.rounds(calls):
            for entrant, sample in zip(entrants, samples, strict=True):
                (entrant.valid if sample.valid else entrant.dropped).append(sample.time_us)
            rounds += 1
        lost = all(is_loser(valid, best_us) for valid in series)
    return [_timing(entrant, bench.timer, settings, lost) for entrant in entrants]


def _timing(entrant: Entrant, timer: str, settings: MeasureSettings, cut_short: bool) -> Timing:
    # With nothing better, a time that is flagged noisy.
    samples = entrant.valid or entrant.dropped
    return Timing(
        samples_us=tuple(samples),
        interval_us=median_interval(samples),
        timer=timer,
        noisy=not is_precise(entrant.valid, settings),
        dropped=len(entrant.dropped),
        rel_error=entrant.rel_error,
        prepare_ms=entrant.prepare_ms,
        cut_short=cut_short,
    )
