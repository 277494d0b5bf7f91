"""Takes proposals through generate, compile and measure, and skips what is stored."""

import asyncio
import dataclasses
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from orchestrator.backends.base import Backend, Candidate
from orchestrator.backends.compiler import Compiler
from orchestrator.engine import stages
from orchestrator.engine.job_queue import Need
from orchestrator.engine.point import Point
from orchestrator.engine.scheduler import Scheduler
from orchestrator.measure import harness, records, roofline
from orchestrator.measure.records import (
    Measurement,
    MeasureSettings,
    Outcome,
    StandIn,
    Timing,
    Untimed,
)
from orchestrator.measure.roofline import Roofline
from orchestrator.measure.sampling import longest_s
from orchestrator.ops.base import DType, Problem
from orchestrator.runtime.build import Build
from orchestrator.search.steps import Proposal, Trial
from orchestrator.store.store import Store
from orchestrator.util.devices import Device
from orchestrator.util.errors import Crash, Failure, StageError, Status, UsageError, failure_of
from orchestrator.util.keys import digest

T = TypeVar("T")
# Where a measurement is kept. None keeps it for this sweep alone.
CacheKind = Literal["measurements", "screenings", "costs"] | None
# Screening needs no more than an order, and starting a trace takes longer than all of its samples.
_SCREENING = {"min_samples": 9, "min_time": 0.0, "timer": "events"}
_LONGEST_SCREENING_S = 0.4
BestSoFar = Callable[[], float]  # It is asked at the last moment, once the device is free.


@dataclass(frozen=True)
class Conditions:
    """What a point's kernels are timed on, how patiently, and where the times are kept."""

    point: Point
    problem: Problem  # The point's own, or that of one box of its plan.
    settings: MeasureSettings
    kind: CacheKind = "measurements"
    stand_in: StandIn | None = None


@dataclass(frozen=True)
class Compiled:
    """A proposal that has got as far as the device."""

    candidate: Candidate
    build: Build
    generate_ms: float
    is_baseline: bool = False

    def trial(self, outcome: Outcome) -> Trial:
        return _trial(self.candidate, self.generate_ms, outcome, self.build)

    def timed(self, by: Measurement, place: int) -> Trial:
        trial = self.trial(by.outcomes[place])
        return dataclasses.replace(
            trial, measurement_id=by.id, host=by.host, taken_at=by.taken_at, updates=by.updates
        )

    @property
    def runnable(self) -> records.Runnable:
        return records.Runnable(
            self.candidate.backend, self.candidate.plan, self.build, self.is_baseline
        )


class Runner:
    """Runs each stage through the scheduler, once for all points that need it."""

    def __init__(self, scheduler: Scheduler, store: Store) -> None:
        self._scheduler, self._store = scheduler, store
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._uncached: dict[str, Measurement] = {}
        # What hung or ran out of memory isn't stored, and still gets only one try in a sweep.
        self._overruns: dict[str, Failure] = {}
        self.fresh: set[str] = set()  # Keys of builds and ids of measurements that this sweep made.

    @property
    def builders(self) -> int:
        return self._scheduler.builders

    async def on_builder(self, point: Point, work: Callable[[], T]) -> tuple[T, float] | Failure:
        """The value, and the milliseconds that it took."""
        timed = partial(stages.timed, work)
        return await self._job(point, point.request.backend, "generate", timed)

    async def compile(
        self, point: Point, problem: Problem, backend: Backend, what: Proposal, draw: bool = False
    ) -> Compiled | Trial:
        try:
            generator = backend.generator(problem, point.device, what.planner, what.params)
        except Exception as error:  # A user's function may refuse these parameters in any way.
            failure = failure_of(error, Status.COMPILE_ERROR)
            return Trial(failure, params=what.params, plan=what.planner.name)
        work = partial(stages.generate, generator, problem if draw else None)
        generated = await self._job(point, backend, "generate", work)
        if isinstance(generated, Failure):
            return Trial(generated, params=what.params, plan=what.planner.name)
        candidate, generate_ms, picture = generated
        if candidate.backend == backend:  # Its copy would work out the same key again.
            candidate = dataclasses.replace(candidate, backend=backend)
        if picture:
            self._store.put_picture(candidate.key, picture)
        if candidate.dependencies:
            self._store.put_dependencies(candidate.dependencies)
        build = await self._build(point, candidate)
        if isinstance(build, Failure):
            return _trial(candidate, generate_ms, build)
        return Compiled(candidate, build, generate_ms)

    async def screen(
        self, point: Point, entry: Compiled, best_us: BestSoFar, stand_in: StandIn | None
    ) -> Measurement:
        asked = point.request.options.measure
        longest = min(asked.max_time, _LONGEST_SCREENING_S)
        settings = asked.model_copy(update=_SCREENING | {"max_time": longest})
        conditions = Conditions(point, point.problem, settings, "screenings", stand_in)
        return await self.measure(conditions, [entry], best_us)

    def remember(self, point: Point, candidate: Candidate, failure: Failure) -> None:
        """It has failed on the device, and gets no further try in this sweep."""
        self._overruns[_mark(point, point.problem, candidate)] = failure

    def remembered(self, point: Point, candidate: Candidate) -> Failure | None:
        return self._overruns.get(_mark(point, point.problem, candidate))

    async def roofline(self, point: Point, fewer_threads: int | None) -> Roofline | Failure:
        """On the threads that the point was timed on. A busy CPU's is kept for this sweep alone."""
        device = dataclasses.replace(point.device, units=fewer_threads or point.device.units)
        dtype: DType = "float32" if device.kind == "cpu" else point.problem.dtype
        key = digest("roofline", device, dtype, harness.version())
        work, timeout = partial(roofline.measure, device, dtype), point.request.options.timeout

        async def take() -> Measurement:
            found = await self._scheduler.measure(device, lambda: work, timeout.measure, key)
            return _unmeasured([found.failure] * 2) if isinstance(found, Crash) else found

        found = await self._cached(key, None if fewer_threads else "measurements", take)
        timings = []
        for outcome in found.outcomes:
            if isinstance(outcome, Untimed):
                return Failure(Status.RUNTIME_ERROR, outcome.cause, transient=True)
            if isinstance(outcome, Failure):
                return outcome
            timings.append(outcome)
        return Roofline.of(device, *timings)

    async def measure(
        self, conditions: Conditions, entries: list[Compiled], best_us: BestSoFar | None = None
    ) -> Measurement:
        """With `best_us`, it is a screening of the one entry."""
        point, problem, settings = conditions.point, conditions.problem, conditions.settings
        device, candidates = point.device, [entry.candidate for entry in entries]
        if device.kind == "rocm":
            message = f"it is built for {device.arch}, and kernelsweep runs nothing on AMD GPUs"
            return Measurement("", "", "", (Failure(Status.UNSUPPORTED, message),) * len(entries))
        # The time that the user grants for sampling doesn't count against the limit.
        timeout = point.request.options.timeout.measure + longest_s(settings)

        mark, stand_in = partial(_mark, point, problem), conditions.stand_in

        def order(timed_on: Device, runnables: list[records.Runnable]) -> Callable[[], Measurement]:
            if best_us:
                return partial(
                    harness.screen, problem, timed_on, settings, runnables[0], best_us(), stand_in
                )
            return partial(harness.measure, problem, timed_on, settings, runnables, stand_in)

        async def take_on(timed_on: Device) -> Measurement:
            """A kernel that takes its process down fails alone. The rest start again."""
            known = [self._overruns.get(mark(c)) if self._overruns else None for c in candidates]
            found, seconds = _unmeasured([]), 0.0
            while left := [place for place, failure in enumerate(known) if not failure]:
                work = partial(order, timed_on, [entries[place].runnable for place in left])
                reply = await self._scheduler.measure(
                    timed_on, work, timeout, problem.key, problem.op.attachment
                )
                if isinstance(reply, Measurement):
                    found = reply
                    break
                seconds += timeout if reply.failure.status is Status.TIMEOUT else 0.0
                crashed = left if reply.part is None else [left[reply.part]]
                for place in crashed:
                    known[place] = reply.failure
                if len(crashed) == 1:
                    self._note(mark(candidates[crashed[0]]), reply.failure)
            others = iter(found.outcomes)
            outcomes = tuple(failure or next(others) for failure in known)
            return dataclasses.replace(found, outcomes=outcomes, seconds=found.seconds + seconds)

        async def take() -> Measurement:
            """While a CPU stays busy, the same builds are timed on half as many threads."""
            found, threads = await take_on(device), device.units
            while may_lower and threads > 1 and any(isinstance(o, Untimed) for o in found.outcomes):
                threads //= 2
                again = await take_on(dataclasses.replace(device, units=threads))
                found = _on_fewer_threads(again, threads, found.seconds)
            return found

        key = harness.measurement_key(problem, device, settings, candidates, stand_in)
        may_lower = device.kind == "cpu" and not settings.threads
        return await self._cached(key, conditions.kind, take, may_lower)

    async def _cached(
        self,
        key: str,
        kind: CacheKind,
        take: Callable[[], Awaitable[Measurement]],
        may_lower: bool = False,
    ) -> Measurement:
        """A point that fixes its threads shares no measurement with one that `may_lower` them."""

        def stored() -> Measurement | None:
            return self._store.measurement(key, kind) if kind else self._uncached.get(key)

        async def make() -> Measurement:
            if found := stored():
                return found
            measurement = await take()
            if found := stored():  # Another sweep was quicker, and its runs show that one.
                return found
            self.fresh.add(measurement.id)
            if kind is None and not any(map(records.is_disturbed, measurement.outcomes)):
                self._uncached[key] = measurement
            elif kind and all(map(records.is_lasting, measurement.outcomes)):
                self._store.put_measurement(key, measurement, kind)
            return measurement

        return await self._once(f"{kind} {key} {may_lower}", make)

    async def _build(self, point: Point, candidate: Candidate) -> Build | Failure:
        key = candidate.build_key
        mark = f"{key} {point.request.options.timeout.compile}"

        async def make() -> Build | Failure:
            if known := self._store.build(key) or self._overruns.get(mark):
                return known
            build = await self._compile(point, candidate)
            self.fresh.add(key)
            if isinstance(build, Build) or not build.transient:
                self._store.put_build(key, build)
            else:
                self._note(mark, build)
            return build

        return await self._once(key, make)

    async def _compile(self, point: Point, candidate: Candidate) -> Build | Failure:
        if candidate.assembly:
            parts = candidate.assembly.parts
            outcomes = await asyncio.gather(*(self._build(point, p) for p in parts.values()))
            builds = {}
            for name, outcome in zip(parts, outcomes, strict=True):
                if isinstance(outcome, Failure):
                    return dataclasses.replace(outcome, message=f"{name}: {outcome.message}")
                builds[name] = outcome
            assert isinstance(candidate.backend, Compiler)
            try:
                return candidate.backend.linked(candidate, builds)
            except (StageError, UsageError) as error:
                return failure_of(error, Status.COMPILE_ERROR)
        work = partial(stages.build, candidate)
        return await self._job(point, candidate.backend, "compile", work)

    async def _job(
        self, point: Point, backend: Backend, stage: str, work: Callable[[], T]
    ) -> T | Failure:
        """Earlier points go first. If all kept pace, their finals would come together, at the end,
        and a device would have too little to do until then.
        """
        timeout = getattr(point.request.options.timeout, stage)
        tools = backend.tools(point.device) if isinstance(backend, Compiler) else ()
        need = Need(point.device, tools)
        return await self._scheduler.build(stage, work, timeout, need, point.index)

    def _note(self, mark: str, failure: Failure) -> None:
        if failure.status in (Status.TIMEOUT, Status.OUT_OF_MEMORY):
            self._overruns[mark] = failure

    async def _once(self, key: str, make: Callable[[], Awaitable[T]]) -> T:
        """Points that need the same thing at the same time share one task that makes it."""

        async def run() -> T:
            try:
                return await make()
            finally:
                del self._running[key]

        if key not in self._running:
            self._running[key] = asyncio.create_task(run())
        value: T = await self._running[key]
        return value


def _mark(point: Point, problem: Problem, candidate: Candidate) -> str:
    return digest(problem, point.device, candidate, point.request.options.timeout.measure)


def _unmeasured(failures: list[Failure]) -> Measurement:
    return Measurement(uuid.uuid4().hex, "", "", tuple(failures))


def _on_fewer_threads(found: Measurement, threads: int, spent_s: float) -> Measurement:
    outcomes = (
        dataclasses.replace(o, fewer_threads=threads) if isinstance(o, Timing) else o
        for o in found.outcomes
    )
    return dataclasses.replace(found, outcomes=tuple(outcomes), seconds=found.seconds + spent_s)


def _trial(
    candidate: Candidate, generate_ms: float, outcome: Outcome, build: Build | None = None
) -> Trial:
    stats = candidate.plan.stats
    if build:
        builds = len(candidate.assembly.parts) if candidate.assembly else 1
        stats = stats | {"builds": builds, "build_ms": build.manifest.compile_ms}
        stats |= {"launches": len(launches)} if (launches := build.manifest.launches) else {}
    return Trial(
        outcome,
        params=candidate.params,
        plan=candidate.plan.name,
        plan_stats=stats,
        generate_ms=generate_ms,
        candidate_key=candidate.key,
        build_key=candidate.build_key,
        dependencies_key=candidate.dependencies.key if candidate.dependencies else "",
    )
