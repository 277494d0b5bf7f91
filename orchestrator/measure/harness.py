"""Checks each runnable, times those that pass in turns, and checks them again."""

import contextlib
import dataclasses
import gc
import importlib
import math
import platform
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from orchestrator.backends.base import Backend, Candidate
from orchestrator.measure.bench import Bench
from orchestrator.measure.cpu import CpuBench
from orchestrator.measure.given_workload import GivenWorkload, forget_values
from orchestrator.measure.records import Measurement, MeasureSettings, Outcome, Runnable, StandIn
from orchestrator.measure.sampling import time_in_turns
from orchestrator.measure.workload import BaseWorkload, LoadedKernel, Workload, import_runtime
from orchestrator.ops.base import Problem
from orchestrator.ops.custom.given import Given
from orchestrator.ops.hard_inputs import HardInputs
from orchestrator.util import attachments, caches
from orchestrator.util.devices import Device
from orchestrator.util.errors import Failure, StageError, Status, failure_of, running_part
from orchestrator.util.keys import PACKAGE, code_digest, digest

# The last screening's workload, by its conditions. Inputs, reference and warm-up would otherwise
# cost many times what timing a candidate does.
_OPEN: dict[str, BaseWorkload] = {}


@caches.per_sweep
def version() -> str:
    return code_digest([PACKAGE / "measure", PACKAGE / "ops" / "hard_inputs.py"])


def conditions_key(problem: Problem, device: Device, settings: MeasureSettings) -> str:
    """All that decides a time apart from the kernels."""
    # The device record has the thread count in force, however it was chosen.
    options = settings.model_dump(exclude={"threads"})
    return digest(problem, device, options, version())


def measurement_key(
    problem: Problem,
    device: Device,
    settings: MeasureSettings,
    candidates: Sequence[Candidate],
    stand_in: StandIn | None = None,
) -> str:
    return digest(conditions_key(problem, device, settings), list(candidates), stand_in)


def measure(
    problem: Problem,
    device: Device,
    settings: MeasureSettings,
    runnables: Sequence[Runnable],
    stand_in: StandIn | None = None,
) -> Measurement:
    started = time.perf_counter()
    _OPEN.clear()
    workload = _workload(problem, device, settings, runnables, stand_in, long=False)
    outcomes = _outcomes(workload, settings, runnables, problem.op.hard_inputs(problem))
    return _concluded(workload, device, outcomes, started)


def screen(
    problem: Problem,
    device: Device,
    settings: MeasureSettings,
    runnable: Runnable,
    best_us: float,
    stand_in: StandIn | None = None,
) -> Measurement:
    """One candidate of a search, whose fastest so far took `best_us`. It gets no hard inputs."""
    started, key = time.perf_counter(), digest(conditions_key(problem, device, settings), stand_in)
    if key not in _OPEN or (isinstance(problem.op, Given) and not stand_in):
        _OPEN.clear()
        _OPEN[key] = _workload(problem, device, settings, [runnable], stand_in, long=True)
    try:
        outcomes = _outcomes(_OPEN[key], settings, [runnable], [], best_us)
    except Exception as error:
        outcomes = [failure_of(error, Status.RUNTIME_ERROR)]
    return _concluded(_OPEN[key], device, outcomes, started)


def _concluded(
    workload: BaseWorkload, device: Device, outcomes: Sequence[Outcome], started: float
) -> Measurement:
    """A wrong kernel may have written anywhere in its device's memory.

    On a GPU, all that we keep there is the workload. So that is made anew, and the process goes on.
    """
    faults = {outcome.status for outcome in outcomes if isinstance(outcome, Failure)}
    faults -= {Status.UNSUPPORTED, Status.COMPILE_ERROR}  # These never ran.
    if device.kind == "cuda" and faults == {Status.WRONG_RESULT} and workload.is_sound():
        _OPEN.clear()
        faults.clear()
    found = record(outcomes, started)
    return dataclasses.replace(found, updates=workload.updates, taints=bool(faults))


def _workload(
    problem: Problem,
    device: Device,
    settings: MeasureSettings,
    runnables: Sequence[Runnable],
    stand_in: StandIn | None,
    long: bool,
) -> BaseWorkload:
    bench = open_bench(device, settings)
    if isinstance(problem.op, Given):
        stand_in = stand_in or StandIn("", runnables[0])
        return GivenWorkload(bench, problem, device, settings, stand_in)
    return Workload(bench, problem, device, settings, long)


def _outcomes(
    workload: BaseWorkload,
    settings: MeasureSettings,
    runnables: Sequence[Runnable],
    hard_inputs: Sequence[HardInputs],
    best_us: float = math.inf,
) -> list[Outcome]:
    passed: dict[int, LoadedKernel] = {}  # Those that have passed so far, by their places.
    outcomes: dict[int, Outcome] = {}

    @contextlib.contextmanager
    def running(place: int, when: str = "") -> Iterator[None]:
        running_part(place)
        try:
            yield
        except Exception as error:
            if not workload.is_sound():  # The others would fail for it too.
                raise
            failure = failure_of(error, Status.RUNTIME_ERROR)
            outcomes[place] = dataclasses.replace(failure, message=when + failure.message)
            passed.pop(place, None)
        running_part(None)

    for place, runnable in enumerate(runnables):
        with running(place):
            passed[place] = workload.admit(runnable)
    if passed:
        calls = list(map(workload.timed_call, passed.values()))
        timings = time_in_turns(workload.bench, calls, settings, best_us)
        for (place, loaded), timing in zip(passed.items(), timings, strict=True):
            error, prepare_ms = loaded.rel_error, loaded.prepare_ms
            outcomes[place] = dataclasses.replace(timing, rel_error=error, prepare_ms=prepare_ms)
        damage = _damage(workload)
        workload.renew_inputs()
        for place, loaded in list(passed.items()):
            with running(place, "after timing, with new inputs: "):
                workload.check(loaded)
        if damage and len(passed) == len(calls):  # It could have been any of them.
            outcomes |= dict.fromkeys(passed, damage)
            passed.clear()
    for hard in hard_inputs:
        if kernels := {place: own for place, own in passed.items() if not own.is_baseline}:
            workload.renew_inputs(hard)
        for place, loaded in kernels.items():
            with running(place, f"with {hard.name}: "):
                workload.check_hard(loaded, hard)
    return [outcomes[place] for place in range(len(runnables))]


def _damage(workload: BaseWorkload) -> Failure | None:
    """That the timed calls have done to the inputs."""
    try:
        workload.inputs.verify_unchanged()
    except StageError as error:
        return dataclasses.replace(error.failure, message=f"during timing: {error}")
    return None


def preload(backend: Backend, device: Device, has_library: bool = False) -> None:
    """All that a first measurement would import. It is here so that the harness comes too."""
    import_runtime(backend, device)
    if has_library and device.has("torch"):  # It is the baseline, or is tried for that.
        importlib.import_module("torch")
    if device.kind == "cuda":
        importlib.import_module("orchestrator.measure.cuda")
        importlib.import_module("torch._inductor.config")  # torch's profiler does, for seconds.


def release() -> None:
    """Give the memory back to a caller that goes on using the device."""
    _OPEN.clear()
    forget_values()
    attachments.release()
    caches.forget()
    if "orchestrator.measure.cuda" in sys.modules:
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()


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
