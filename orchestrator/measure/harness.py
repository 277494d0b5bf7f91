"""Checks each contender, then times those that pass in turns."""

import importlib
import platform
import time
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from orchestrator import blame
from orchestrator.backends.base import Backend, Candidate
from orchestrator.devices import Device
from orchestrator.errors import Failure, Status, failure_of
from orchestrator.keys import code_digest, digest
from orchestrator.measure.bench import Bench
from orchestrator.measure.cpu import CpuBench
from orchestrator.measure.records import Contender, Measurement, MeasureSettings, Timing
from orchestrator.measure.sitting import Entrant, Sitting
from orchestrator.ops.base import Problem

# The last screening's sitting, by its conditions. Inputs, reference and warm-up would otherwise
# cost many times what timing a candidate does.
_OPEN: dict[str, Sitting] = {}


def version() -> str:
    return code_digest([Path(__file__).parent])


def conditions_key(problem: Problem, device: Device, settings: MeasureSettings) -> str:
    """All that decides a time apart from the kernels."""
    # The device record has the thread count in force, however it was chosen.
    options = settings.model_dump(exclude={"threads"})
    return digest(problem, device, options, version())


def measurement_key(
    problem: Problem, device: Device, settings: MeasureSettings, candidates: Sequence[Candidate]
) -> str:
    return digest(conditions_key(problem, device, settings), list(candidates))


def measure(
    problem: Problem, device: Device, settings: MeasureSettings, contenders: Sequence[Contender]
) -> Measurement:
    started = time.perf_counter()
    _OPEN.clear()
    sitting = Sitting(open_bench(device, settings), problem, device, settings, long=False)
    entries: list[Entrant | Failure] = []
    for place, contender in enumerate(contenders):
        blame.suspect(place)
        try:
            entries.append(sitting.admit(contender))
        except Exception as error:
            if not sitting.is_sound():  # The others would get the blame.
                raise
            entries.append(failure_of(error, Status.RUNTIME_ERROR))
    blame.suspect(None)
    entrants = [entry for entry in entries if isinstance(entry, Entrant)]
    timings = sitting.time(entrants) if entrants else []
    return record([timings.pop(0) if isinstance(e, Entrant) else e for e in entries], started)


def screen(
    problem: Problem,
    device: Device,
    settings: MeasureSettings,
    contender: Contender,
    best_us: float,
) -> Measurement:
    """One candidate of a search, whose fastest so far took `best_us`."""
    started, key = time.perf_counter(), conditions_key(problem, device, settings)
    if key not in _OPEN:
        _OPEN.clear()
        _OPEN[key] = Sitting(open_bench(device, settings), problem, device, settings, long=True)
    try:
        (timing,) = _OPEN[key].time([_OPEN[key].admit(contender)], best_us)
        _OPEN[key].inputs.verify_unchanged()  # Or the next candidate would get the blame.
    except Exception as error:
        return record([failure_of(error, Status.RUNTIME_ERROR)], started)
    return record([timing], started)


def import_runtime(backend: Backend, device: Device) -> None:
    """All that a first measurement would import. It is here so that the harness comes too."""
    backend.import_runtime(device)
    if device.kind == "cuda":
        importlib.import_module("orchestrator.measure.cuda")


def open_bench(device: Device, settings: MeasureSettings) -> Bench:
    if device.kind == "cuda":
        from orchestrator.measure.cuda import CudaBench

        return CudaBench(device, settings)
    return CpuBench(device, settings)


def record(outcomes: Sequence[Timing | Failure], started: float) -> Measurement:
    return Measurement(
        id=uuid.uuid4().hex,
        host=platform.node(),
        taken_at=datetime.now(UTC).isoformat(timespec="seconds"),
        outcomes=tuple(outcomes),
        seconds=time.perf_counter() - started,
    )
