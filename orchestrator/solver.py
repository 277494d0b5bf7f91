"""Drives a point's search through generate, compile and measure, and skips what is stored."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from orchestrator.backends.base import Backend, Build, Candidate
from orchestrator.devices import Device
from orchestrator.errors import Failure, Status
from orchestrator.measure import harness
from orchestrator.measure.records import Contender, Measurement, Timing
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Dense
from orchestrator.point import Point
from orchestrator.result import Result, Verdict
from orchestrator.store.store import Store
from orchestrator.tuning.base import Heat, Proposal, Trial

T = TypeVar("T")


class Workers(Protocol):
    """Runs a function somewhere else. Whatever goes wrong there comes back as a failure."""

    async def build(self, stage: str, work: Callable[[], T], timeout: float) -> T | Failure: ...

    async def measure(
        self, device: Device, work: Callable[[], Measurement], timeout: float
    ) -> Measurement | Failure: ...


@dataclass(frozen=True)
class _Entry:
    """A proposal that has got as far as the device."""

    candidate: Candidate
    build: Build
    generate_ms: float

    def trial(self, outcome: Timing | Failure) -> Trial:
        return _trial(self.candidate, self.generate_ms, outcome)


def settled(point: Point, store: Store, refresh: bool) -> Result | None:
    """The point's result, if it takes no work."""
    for backend in (point.request.backend, point.baseline):
        if reason := backend.unsupported(point.problem, point.device):
            return Result(point, Verdict(Trial(Failure(Status.UNSUPPORTED, reason))), cached=False)
    verdict = None if refresh else store.verdict(point.key)
    if verdict and (not verdict.winner.build_key or store.build(verdict.winner.build_key)):
        return Result(point, verdict, cached=True)
    return None


class Solver:
    def __init__(
        self,
        workers: Workers,
        store: Store,
        refresh: bool,
        on_failure: Callable[[Point, Trial], None],
    ) -> None:
        self._workers, self._store, self._refresh = workers, store, refresh
        self._on_failure = on_failure
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._fresh: set[str] = set()  # Keys and measurement ids that this sweep made.

    async def solve(self, point: Point) -> Result:
        request, problem = point.request, point.problem
        search = request.tuning.search(problem, point.device, request.backend, request.plan)
        baseline = asyncio.create_task(
            self._enter(point, problem, point.baseline, Proposal(Dense(), {}))
        )
        trials: list[Trial] = []
        try:
            heats = next(search)
            while True:
                runs = (self._heat(point, problem, heat, baseline) for heat in heats)
                batch = [trial for run in await asyncio.gather(*runs) for trial in run]
                trials += batch
                heats = search.send(batch)
        except StopIteration as end:
            verdict = Verdict(end.value, tuple(trials))
        await baseline
        if verdict.lasting:
            self._store.put_verdict(point.key, verdict)
        else:
            self._store.drop_verdict(point.key)  # Its measurements may just have been replaced.
        origin = verdict.winner.measurement_id or verdict.winner.build_key
        return Result(point, verdict, cached=bool(origin) and origin not in self._fresh)

    async def _heat(
        self, point: Point, problem: Problem, heat: Heat, baseline: Awaitable[_Entry | Trial]
    ) -> list[Trial]:
        async def enter(proposal: Proposal) -> _Entry | Trial:
            entry = await self._enter(point, problem, point.request.backend, proposal)
            if isinstance(entry, Trial):
                self._on_failure(point, entry)
            return entry

        entries = await asyncio.gather(*map(enter, heat))
        built = [entry for entry in entries if isinstance(entry, _Entry)]
        timed = await self._time(point, problem, built, await baseline) if built else []
        for trial in timed:
            if isinstance(trial.outcome, Failure):
                self._on_failure(point, trial)
        return [timed.pop(0) if isinstance(entry, _Entry) else entry for entry in entries]

    async def _enter(
        self, point: Point, problem: Problem, backend: Backend, proposal: Proposal
    ) -> _Entry | Trial:
        timeout = point.request.options.timeout
        work = partial(_generate, backend, problem, point.device, proposal)
        generated = await self._workers.build("generate", work, timeout.generate)
        if isinstance(generated, Failure):
            return Trial(generated, params=proposal.params)
        candidate, generate_ms = generated
        build = await self._once(
            candidate.build_key, partial(self._compile, candidate, timeout.compile)
        )
        if isinstance(build, Failure):
            return _trial(candidate, generate_ms, build)
        return _Entry(candidate, build, generate_ms)

    async def _compile(self, candidate: Candidate, timeout: float) -> Build | Failure:
        key = candidate.build_key
        stored = self._store.build(key)
        if isinstance(stored, Build) or (stored and self._trusts(key)):
            return stored
        work = partial(candidate.backend.compile, candidate)
        build = await self._workers.build("compile", work, timeout)
        self._fresh.add(key)
        if isinstance(build, Build) or not build.transient:
            self._store.put_build(key, build)
        return build

    async def _time(
        self, point: Point, problem: Problem, entries: list[_Entry], baseline: _Entry | Trial
    ) -> list[Trial]:
        if isinstance(baseline, Trial):
            return [entry.trial(_of_baseline(baseline.outcome)) for entry in entries]
        everyone = [*entries, baseline]
        candidates = [entry.candidate for entry in everyone]
        settings = point.request.options.measure
        key = harness.measurement_key(problem, point.device, settings, candidates)
        measurement = await self._once(key, partial(self._measure, key, point, problem, everyone))
        *outcomes, dense = measurement.outcomes
        return [
            dataclasses.replace(
                entry.trial(outcome),
                baseline=_of_baseline(dense),
                measurement_id=measurement.id,
                host=measurement.host,
                taken_at=measurement.taken_at,
            )
            for entry, outcome in zip(entries, outcomes, strict=True)
        ]

    async def _measure(
        self, key: str, point: Point, problem: Problem, entries: list[_Entry]
    ) -> Measurement:
        if self._trusts(key) and (stored := self._store.measurement(key)):
            return stored
        options = point.request.options
        contenders = [Contender(e.candidate.backend, e.candidate.plan, e.build) for e in entries]
        work = partial(harness.measure, problem, point.device, options.measure, contenders)
        # The time that the user grants for sampling doesn't count against the limit.
        timeout = options.timeout.measure + options.measure.max_time
        measurement = await self._workers.measure(point.device, work, timeout)
        if isinstance(measurement, Failure):
            measurement = Measurement(uuid.uuid4().hex, "", "", (measurement,) * len(entries))
        self._fresh.add(measurement.id)
        if not any(isinstance(o, Failure) and o.transient for o in measurement.outcomes):
            self._store.put_measurement(key, measurement)
            self._fresh.add(key)
        return measurement

    def _trusts(self, key: str) -> bool:
        return not self._refresh or key in self._fresh

    async def _once(self, key: str, make: Callable[[], Awaitable[T]]) -> T:
        """Points that need the same thing at the same time share one making of it."""

        async def run() -> T:
            try:
                return await make()
            finally:
                del self._running[key]

        if key not in self._running:
            self._running[key] = asyncio.create_task(run())
        value: T = await self._running[key]
        return value


def _generate(
    backend: Backend, problem: Problem, device: Device, proposal: Proposal
) -> tuple[Candidate, float]:
    started = time.perf_counter()
    candidate = backend.generate(problem, device, proposal.planner, proposal.params)
    return candidate, (time.perf_counter() - started) * 1e3


def _trial(candidate: Candidate, generate_ms: float, outcome: Timing | Failure) -> Trial:
    return Trial(
        outcome,
        params=candidate.params,
        plan=candidate.plan.name,
        plan_stats=candidate.plan.stats,
        generate_ms=generate_ms,
        candidate_key=candidate.key,
        build_key=candidate.build_key,
    )


def _of_baseline(outcome: Timing | Failure) -> Timing | Failure:
    if isinstance(outcome, Timing):
        return outcome
    return dataclasses.replace(outcome, message=f"baseline: {outcome.message}")
