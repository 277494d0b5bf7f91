"""Streams a search's candidates from the builders to the devices, one short timing each."""

import asyncio
import dataclasses
import math
from collections.abc import Callable

from orchestrator.engine.history import History
from orchestrator.engine.point import Point
from orchestrator.engine.runner import Compiled, Runner
from orchestrator.search.base import Attempt, Proposal, Screening, Trial

# Candidates between generate and measure, for each builder. They cover the start of a measuring
# process, and bound the driver's memory.
_IN_FLIGHT = 8


class Screener:
    def __init__(
        self, runner: Runner, history: History, on_trial: Callable[[Point, Trial], None]
    ) -> None:
        self._runner, self._history, self._on_trial = runner, history, on_trial
        self._room, self._places = asyncio.Semaphore(0), 0
        self._under_way: dict[Point, list[asyncio.Task[Attempt]]] = {}

    async def screen(self, point: Point, step: Screening, earlier: list[Trial]) -> list[Attempt]:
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
                    trial = await self._try(point, proposal, lambda: best_us)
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

    async def _try(self, point: Point, proposal: Proposal, best_us: Callable[[], float]) -> Trial:
        runner, backend = self._runner, point.request.backend
        entry = await runner.compile(point, point.problem, backend, proposal)
        if isinstance(entry, Compiled):
            measurement = await runner.screen(point, entry, best_us)
            trial, seconds = entry.timed(measurement, 0), measurement.seconds
        else:
            trial, seconds = entry, 0.0
        seconds += (trial.generate_ms + trial.plan_stats.get("build_ms", 0)) / 1e3 / runner.builders
        trial = dataclasses.replace(trial, screened=True, seconds=seconds)
        self._on_trial(point, trial)
        return trial
