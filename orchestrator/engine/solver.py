"""Drives a point's search: does what it asks for, until it names a winner."""

import asyncio
import dataclasses
import math
from collections.abc import Awaitable, Callable
from functools import partial

from orchestrator.engine.baselines import Baseline, Baselines
from orchestrator.engine.history import History
from orchestrator.engine.point import Point
from orchestrator.engine.result import Result
from orchestrator.engine.runner import CacheKind, Compiled, Conditions, Runner
from orchestrator.engine.scheduler import Scheduler
from orchestrator.engine.stand_in import Found, find_stand_in
from orchestrator.masks.patterns import Absent
from orchestrator.measure.buffers import least_bytes
from orchestrator.measure.records import Outcome, Timing, is_disturbed
from orchestrator.ops.custom.given import Given
from orchestrator.planning.planners import Csr, Dense, OnDevice, Plan
from orchestrator.search import steps
from orchestrator.search.base import SearchContext, Strategy, Verdict
from orchestrator.search.steps import Attempt, Comparison, Proposal, Trial
from orchestrator.store.store import Store
from orchestrator.util.errors import Failure, Status

# How the cost of a box is taken, whatever patience a sweep has, so that sweeps share the costs.
# Its operands have just been sliced, and so they are in L2.
_BRIEF = {"precision": 0.03, "min_samples": 9, "min_time": 0.0, "max_time": 0.25, "l2": "warm"}


def settled(point: Point, store: Store) -> Result | None:
    """The point's result, if it takes no work."""
    if reason := _unsupported(point):
        return Result.failed(point, Failure(Status.UNSUPPORTED, reason))
    verdict = store.verdict(point.key)
    if verdict and _is_whole(point, verdict, store):
        return Result(point, verdict, cached=True)
    if point.memory and (size := least_bytes(point.problem)) > point.memory:
        message = (
            f"its inputs, their float64 copies and its output would take {size / 2**30:,.1f} GiB, "
            f"and {point.device.model} has {point.memory / 2**30:.1f} GiB"
        )
        return Result.failed(point, Failure(Status.OUT_OF_MEMORY, message))
    return None


def _is_whole(point: Point, verdict: Verdict, store: Store) -> bool:
    """Whether the cache still has all that the point's run would hold."""
    winner = verdict.winner
    if winner.build_key and not store.build(winner.build_key):
        return False
    needs_tables = verdict.is_portable(point.request.backend)
    return not needs_tables or bool(store.tables(winner.candidate_key))


def _unsupported(point: Point) -> str | None:
    problem, device, backend = point.problem, point.device, point.request.backend
    for group, source in point.request.masks.items():
        if group not in problem.op.roles and not isinstance(source, Absent):
            return f"op={problem.op.name} takes no {group}: use {group}=none"
    if isinstance(problem.op, Given) and problem.masks and point.baseline is backend:
        return "baseline=own has no dense form of your kernel: define the function baseline"
    if problem.by_entry and Csr not in backend.further_plans:
        return f"backend {point.request.choices['backend']} takes no mask that is stored by entry"
    context = SearchContext(problem, device, backend, point.request.tuning)
    if reason := backend.unsupported(problem, device) or context.tuner.unsupported(context):
        return reason
    plan = point.request.plan
    if isinstance(plan, OnDevice) and not (
        backend.plans_on_device and problem.op.family == "attention"
    ):
        return "plan=device is for op=attention, with backend=tvm or backend=triton"
    planners = plan.planners(problem) if isinstance(plan, Strategy) else [plan]
    reasons = [backend.refusal(problem, device, planner) for planner in planners]
    if all(reasons):
        return reasons[0]
    if point.baseline is backend and (problem.by_entry or Csr() in planners):
        lack = backend.refusal(problem, device, Dense())
        return lack and f"baseline=own needs a dense plan, and {lack}"
    return point.baseline.unsupported(problem, device) if point.baseline else None


class Solver:
    """Carries out the steps that a search yields."""

    def __init__(
        self, scheduler: Scheduler, store: Store, on_trial: Callable[[Point, Trial], None]
    ) -> None:
        self._runner = Runner(scheduler, store)
        self._store, self._on_trial = store, on_trial
        self._history, self._baselines = History(store), Baselines(self._runner)
        self._screener = Screener(self._runner, self._history, on_trial)

    async def solve(self, point: Point) -> Result:
        request, problem = point.request, point.problem
        context = SearchContext(problem, point.device, request.backend, request.tuning)
        plan = request.plan
        search = plan.search(context) if isinstance(plan, Strategy) else context.tune(plan)
        baseline = asyncio.create_task(self._baselines.of(point))
        found = asyncio.create_task(find_stand_in(self._runner, point))
        usual = Conditions(point, problem, request.options.measure)
        trials: list[Trial] = []
        plans: dict[str, Plan] = {}  # Of the candidates that may win.
        costs: list[Trial] = []
        reply: object = None
        try:
            while True:
                step = search.send(reply)
                if isinstance(step, steps.CpuJobs):
                    jobs = (self._runner.on_builder(point, work) for work in step.works)
                    reply = replies = await asyncio.gather(*jobs)
                    for failure in dict.fromkeys(r for r in replies if isinstance(r, Failure)):
                        trials.append(Trial(failure))
                        self._on_trial(point, trials[-1])
                elif isinstance(step, steps.HistoryQuery):
                    earlier = self._history.attempts(point, step.study, step.planners)
                    nearest = self._history.nearest(point, step.planners)
                    reply = steps.PastSearches(earlier, nearest, self._runner.builders)
                elif isinstance(step, steps.Screening):
                    reply = attempts = await self._screener.screen(point, step, trials, found)
                    trials += [attempt.trial for attempt in attempts]
                elif isinstance(step, steps.CostQuery):
                    reply = timed = await self._costs(point, step)
                    costs += timed
                    trials += [trial for trial in timed if not trial.passed]
                else:
                    runs = (self._compare(usual, one, baseline, plans, found) for one in step)
                    reply = batch = [trial for run in await asyncio.gather(*runs) for trial in run]
                    trials += batch
        except StopIteration as end:
            disturbed = any(is_disturbed(trial.outcome) for trial in (*trials, *costs))
            verdict = Verdict(end.value, tuple(trials), None, disturbed, (await found).params)
        chosen = await baseline
        verdict = dataclasses.replace(verdict, baseline_name=chosen.name)
        is_timed = not verdict.failure and isinstance(verdict.winner.outcome, Timing)
        if is_timed and point.has_roofline:
            roofline = await self._runner.roofline(point, verdict.winner.fewer_threads)
            verdict = dataclasses.replace(verdict, roofline=roofline)
        if is_timed and not verdict.disturbed and any(trial.screened for trial in trials):
            self._history.record_winner(point, verdict.winner)
        if verdict.is_portable(request.backend) and (key := verdict.winner.candidate_key) in plans:
            self._store.put_tables(key, plans[key])
        if verdict.lasting and chosen.is_settled:
            self._store.put_verdict(point.key, verdict)
        else:
            self._store.drop_verdict(point.key)  # Its measurements may just have been replaced.
        origin = verdict.winner.measurement_id or verdict.winner.build_key
        return Result(point, verdict, cached=bool(origin) and origin not in self._runner.fresh)

    async def _costs(self, point: Point, query: steps.CostQuery) -> list[Trial]:
        settings = point.request.options.measure.model_copy(update=_BRIEF if query.brief else {})
        kind: CacheKind = "costs" if query.database else None
        runs = (
            self._compare(
                Conditions(point, part, settings, kind), one, None, {}, None, not query.brief
            )
            for part, one in query.comparisons
        )
        return [trial for run in await asyncio.gather(*runs) for trial in run]

    async def _compare(
        self,
        conditions: Conditions,
        comparison: Comparison,
        baseline: Awaitable[Baseline] | None,
        plans: dict[str, Plan],
        found: Awaitable[Found] | None,
        draw: bool = True,
    ) -> list[Trial]:
        point, problem = conditions.point, conditions.problem
        build = partial(self._runner.compile, point, problem, point.request.backend, draw=draw)
        entries = await asyncio.gather(*map(build, comparison))
        built = [entry for entry in entries if isinstance(entry, Compiled)]
        plans |= {entry.candidate.key: entry.candidate.plan for entry in built}
        dense = (await baseline).entry if baseline and built else None
        basis = await found if found else Found()
        conditions = dataclasses.replace(conditions, stand_in=basis.stand_in)
        if basis.failure:
            timed = [entry.trial(basis.failure) for entry in built]
        else:
            timed = await self._time(conditions, built, dense) if built else []
        trials = [timed.pop(0) if isinstance(entry, Compiled) else entry for entry in entries]
        for trial in trials:
            self._on_trial(point, trial)
        return trials

    async def _time(
        self, conditions: Conditions, entries: list[Compiled], baseline: Compiled | Trial | None
    ) -> list[Trial]:
        if isinstance(baseline, Trial):
            return [entry.trial(_of_baseline(baseline.outcome)) for entry in entries]
        last = [dataclasses.replace(baseline, is_baseline=True)] if baseline else []
        measurement = await self._runner.measure(conditions, entries + last)
        dense = _of_baseline(measurement.outcomes[-1]) if baseline else None
        return [
            dataclasses.replace(entry.timed(measurement, place), baseline=dense)
            for place, entry in enumerate(entries)
        ]


def _of_baseline(outcome: Outcome) -> Outcome:
    if not isinstance(outcome, Failure):
        return outcome
    return dataclasses.replace(outcome, message=f"baseline: {outcome.message}")


# Candidates between generate and measure, for each builder. They cover the start of a measuring
# process, and bound the driver's memory.
_IN_FLIGHT = 8


class Screener:
    """Streams a search's candidates from the builders to the devices, one short timing each."""

    def __init__(
        self, runner: Runner, history: History, on_trial: Callable[[Point, Trial], None]
    ) -> None:
        self._runner, self._history, self._on_trial = runner, history, on_trial
        self._room, self._places = asyncio.Semaphore(0), 0
        self._under_way: dict[Point, list[asyncio.Task[Attempt]]] = {}

    async def screen(
        self, point: Point, step: steps.Screening, earlier: list[Trial], found: asyncio.Task[Found]
    ) -> list[Attempt]:
        """`earlier` are the point's trials so far, whose best a candidate must come near."""
        proposals = step.proposals
        known: list[Trial | None] = [None] * len(proposals)
        if step.study:
            known = self._history.known(point, step.study, proposals)
        screened = (trial for trial in (*earlier, *known) if trial and trial.screened)
        best_us = min((trial.us for trial in screened), default=math.inf)

        async def attempt(proposal: Proposal, trial: Trial | None) -> Attempt:
            nonlocal best_us
            if trial is None:
                self._widen()
                async with self._room:
                    trial = await self._try(point, proposal, lambda: best_us, found)
                    self._widen()
                best_us = min(best_us, trial.us)
            return Attempt(proposal, trial)

        late = self._under_way.pop(point, [])
        tasks = [*late, *map(asyncio.create_task, map(attempt, proposals, known))]
        while len(waiting := [task for task in tasks if not task.done()]) > step.lag:
            until = asyncio.FIRST_COMPLETED if step.lag else asyncio.ALL_COMPLETED
            await asyncio.wait(waiting, return_when=until)
        if waiting:
            self._under_way[point] = waiting
        attempts = [task.result() for task in tasks if task.done()]
        if step.study and (late or None in known):
            self._history.write(point, step.study, attempts)
        return attempts

    def _widen(self) -> None:
        """Nodes may have joined."""
        while self._places < _IN_FLIGHT * self._runner.builders:
            self._places += 1
            self._room.release()

    async def _try(
        self,
        point: Point,
        proposal: Proposal,
        best_us: Callable[[], float],
        found: asyncio.Task[Found],
    ) -> Trial:
        runner, backend = self._runner, point.request.backend
        if found.done() and (failure := found.result().failure) and failure.is_usage:
            return Trial(failure, params=proposal.params, plan=proposal.planner.name, screened=True)
        entry, seconds = await runner.compile(point, point.problem, backend, proposal), 0.0
        if not isinstance(entry, Compiled):
            trial = entry
        elif failure := (await found).failure:
            trial = entry.trial(runner.remembered(point, entry.candidate) or failure)
        else:
            measurement = await runner.screen(point, entry, best_us, found.result().stand_in)
            trial, seconds = entry.timed(measurement, 0), measurement.seconds
        seconds += (trial.generate_ms + trial.plan_stats.get("build_ms", 0)) / 1e3 / runner.builders
        trial = dataclasses.replace(trial, screened=True, seconds=seconds)
        self._on_trial(point, trial)
        return trial
