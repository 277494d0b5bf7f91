"""Checks each contender, then times those that pass in turns."""

import platform
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from orchestrator.backends.base import Backend, Call, Candidate
from orchestrator.devices import Device
from orchestrator.errors import Failure, Status, failure_of
from orchestrator.keys import code_digest, digest
from orchestrator.measure.bench import Bench
from orchestrator.measure.buffers import Inputs, Output, Workspace
from orchestrator.measure.check import relative_error
from orchestrator.measure.cpu import CpuBench
from orchestrator.measure.records import Contender, Measurement, MeasureSettings, Timing
from orchestrator.measure.stopping import is_precise, median_interval, should_stop
from orchestrator.ops.base import Problem


def conditions_key(problem: Problem, device: Device, settings: MeasureSettings) -> str:
    """All that decides a time apart from the kernels. The harness's code is its version."""
    # The device record has the thread count in force, however it was chosen.
    options = settings.model_dump(exclude={"threads"})
    return digest(problem, device, options, code_digest([Path(__file__).parent]))


def measurement_key(
    problem: Problem, device: Device, settings: MeasureSettings, candidates: Sequence[Candidate]
) -> str:
    return digest(conditions_key(problem, device, settings), list(candidates))


@dataclass
class _Entrant:
    call: Call
    rel_error: float
    prepare_ms: float
    valid: list[float] = field(default_factory=list)
    dropped: list[float] = field(default_factory=list)

    def timing(self, timer: str, settings: MeasureSettings) -> Timing:
        samples = self.valid or self.dropped  # With nothing better, a time that is flagged noisy.
        return Timing(
            samples_us=tuple(samples),
            interval_us=median_interval(samples),
            timer=timer,
            noisy=not is_precise(self.valid, settings),
            dropped=len(self.dropped),
            rel_error=self.rel_error,
            prepare_ms=self.prepare_ms,
        )


def measure(
    problem: Problem, device: Device, settings: MeasureSettings, contenders: Sequence[Contender]
) -> Measurement:
    bench = open_bench(device, settings)
    inputs = Inputs(bench, problem)
    entries: list[_Entrant | Failure] = []
    for contender in contenders:
        try:
            entries.append(_admit(bench, problem, device, inputs, contender))
        except Exception as error:
            entries.append(failure_of(error, Status.RUNTIME_ERROR))
    if entrants := [entry for entry in entries if isinstance(entry, _Entrant)]:
        _take_turns(bench, entrants, settings)
    return Measurement(
        id=uuid.uuid4().hex,
        host=platform.node(),
        taken_at=datetime.now(UTC).isoformat(timespec="seconds"),
        outcomes=tuple(
            e.timing(bench.timer, settings) if isinstance(e, _Entrant) else e for e in entries
        ),
    )


def import_runtime(backend: Backend, device: Device) -> None:
    """All that a first measurement would import. It is here so that the harness comes too."""
    backend.import_runtime(device)


def open_bench(device: Device, settings: MeasureSettings) -> Bench:
    if device.kind == "cuda":
        from orchestrator.measure.cuda import CudaBench

        return CudaBench(device, settings)
    return CpuBench(device, settings)


def _admit(
    bench: Bench, problem: Problem, device: Device, inputs: Inputs, contender: Contender
) -> _Entrant:
    output = Output(bench, contender.plan.output_shape(problem), problem.output_dtype)
    workspace = Workspace(bench, contender.build.manifest.workspace)
    contender.backend.import_runtime(device)
    started = time.perf_counter()
    tables = {name: bench.upload(table) for name, table in contender.plan.tables.items()}
    buffers = {**inputs.arrays, **tables, **workspace.spans, "O": output.array}
    call = contender.backend.prepare(contender.build, problem, device, buffers)
    prepare_ms = (time.perf_counter() - started) * 1e3
    bench.run(call)
    inputs.verify_unchanged()
    output.verify_guards()
    workspace.verify_guards()
    error = relative_error(bench, problem, contender.plan.layout, inputs.masked, output.array)
    return _Entrant(call, error, prepare_ms)


def _take_turns(bench: Bench, entrants: list[_Entrant], settings: MeasureSettings) -> None:
    calls = [entrant.call for entrant in entrants]
    bench.warm_up(calls)
    series = [entrant.valid for entrant in entrants]
    started, rounds = time.monotonic(), 0
    while not should_stop(series, rounds, time.monotonic() - started, settings):
        for samples in bench.rounds(calls):
            for entrant, sample in zip(entrants, samples, strict=True):
                (entrant.valid if sample.valid else entrant.dropped).append(sample.time_us)
            rounds += 1
