"""Checks each contender, times those that pass in turns, and checks them again."""

import contextlib
import dataclasses
import importlib
import math
import platform
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from orchestrator import blame
from orchestrator.backends.base import Backend, Candidate
from orchestrator.devices import Device
from orchestrator.errors import Failure, StageError, Status, failure_of
from orchestrator.keys import code_digest, digest
from orchestrator.measure.bench import Bench
from orchestrator.measure.cpu import CpuBench
from orchestrator.measure.records import Contender, Measurement, MeasureSettings, Outcome
from orchestrator.measure.sampling import time_in_turns
from orchestrator.measure.sitting import Entrant, Sitting
from orchestrator.ops.base import Problem
from orchestrator.ops.hard_inputs import HardInputs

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
    outcomes = _outcomes(sitting, settings, contenders, problem.op.hard_inputs(problem))
    return record(outcomes, started)


def screen(
    problem: Problem,
    device: Device,
    settings: MeasureSettings,
    contender: Contender,
    best_us: float,
) -> Measurement:
    """One candidate of a search, whose fastest so far took `best_us`. It gets no hard inputs."""
    started, key = time.perf_counter(), conditions_key(problem, device, settings)
    if key not in _OPEN:
        _OPEN.clear()
        _OPEN[key] = Sitting(open_bench(device, settings), problem, device, settings, long=True)
    try:
        return record(_outcomes(_OPEN[key], settings, [contender], [], best_us), started)
    except Exception as error:
        return record([failure_of(error, Status.RUNTIME_ERROR)], started)


def _outcomes(
    sitting: Sitting,
    settings: MeasureSettings,
    contenders: Sequence[Contender],
    hard_inputs: Sequence[HardInputs],
    best_us: float = math.inf,
) -> list[Outcome]:
    entrants: dict[int, Entrant] = {}  # Those that have passed so far, by their places.
    outcomes: dict[int, Outcome] = {}

    @contextlib.contextmanager
    def blaming(place: int, when: str = "") -> Iterator[None]:
        blame.suspect(place)
        try:
            yield
        except Exception as error:
            if not sitting.is_sound():  # The others would get the blame.
                raise
            failure = failure_of(error, Status.RUNTIME_ERROR)
            outcomes[place] = dataclasses.replace(failure, message=when + failure.message)
            entrants.pop(place, None)
        blame.suspect(None)

    for place, contender in enumerate(contenders):
        with blaming(place):
            entrants[place] = sitting.admit(contender)
    if entrants:
        calls = [entrant.call for entrant in entrants.values()]
        timings = time_in_turns(sitting.bench, calls, settings, best_us)
        for (place, entrant), timing in zip(entrants.items(), timings, strict=True):
            outcomes[place] = dataclasses.replace(
                timing, rel_error=entrant.rel_error, prepare_ms=entrant.prepare_ms
            )
        damage = _damage(sitting)
        sitting.renew_inputs()
        for place, entrant in list(entrants.items()):
            with blaming(place, "after timing, with new inputs: "):
                sitting.check(entrant)
        if damage and len(entrants) == len(calls):  # It could have been any of them.
            outcomes |= dict.fromkeys(entrants, damage)
            entrants.clear()
    for hard in hard_inputs:
        if kernels := {place: own for place, own in entrants.items() if not own.is_baseline}:
            sitting.renew_inputs(hard)
        for place, entrant in kernels.items():
            with blaming(place, f"with {hard.name}: "):
                sitting.check_hard(entrant, hard)
    return [outcomes[place] for place in range(len(contenders))]


def _damage(sitting: Sitting) -> Failure | None:
    """That the timed calls have done to the inputs."""
    try:
        sitting.inputs.verify_unchanged()
    except StageError as error:
        return dataclasses.replace(error.failure, message=f"during timing: {error}")
    return None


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


def record(outcomes: Sequence[Outcome], started: float) -> Measurement:
    return Measurement(
        id=uuid.uuid4().hex,
        host=platform.node(),
        taken_at=datetime.now(UTC).isoformat(timespec="seconds"),
        outcomes=tuple(outcomes),
        seconds=time.perf_counter() - started,
    )
