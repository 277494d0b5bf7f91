"""Takes a sweep's points to their results, as many at once as the executor needs."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from orchestrator.backends.library.backend import Library
from orchestrator.engine.demand import PointCounts
from orchestrator.engine.executor import ClusterSettings
from orchestrator.engine.point import Point
from orchestrator.engine.profile import SweepProfile
from orchestrator.engine.result import Result
from orchestrator.engine.scheduler import Scheduler
from orchestrator.engine.solver import Solver, settled
from orchestrator.measure import harness
from orchestrator.store.store import Store
from orchestrator.sweeps.points import SweepPoints
from orchestrator.sweeps.progress import SweepProgress
from orchestrator.sweeps.recorder import Recorder
from orchestrator.sweeps.terminal import Terminal
from orchestrator.tracking import contents
from orchestrator.util.devices import Device
from orchestrator.util.errors import Failure, Status

# Points in flight for each job that the cluster can run: enough to keep it busy, and few enough
# that results come steadily and the driver's memory stays flat.
_POINTS_PER_SLOT = 3
_POINTS_PER_GPU = 16  # Its queue, and the points whose jobs wait to travel in a batch.
# Once so many points wait, planning the others would only delay the first result.
_ENOUGH_TO_START = 32
_HEAD_START_S = 30
_PLANNING_S = 0.002  # Then the points in flight get their turn.


class SweepLoop:
    """Plans the points, answers those that the cache has, and keeps the rest in flight."""

    def __init__(
        self,
        points: SweepPoints,
        settings: ClusterSettings,
        store: Store,
        recorder: Recorder,
        terminal: Terminal,
        profile: SweepProfile,
        progress: SweepProgress,
    ) -> None:
        self._progress = progress
        self._points, self._settings, self._store = points, settings, store
        self._recorder, self._terminal, self._profile = recorder, terminal, profile
        self.shared: dict[str, Any] | None = None  # The params that all points have.
        self.unfinished = 0
        self._expected: dict[int, tuple[str, str | None]] = {}
        self._waiting: dict[Device, deque[Point]] = defaultdict(deque)
        self._in_flight: dict[Point, asyncio.Task[None]] = {}
        self._counts: Counter[Device] = Counter()
        self._done: Counter[Device] = Counter()
        self._scheduler: Scheduler | None = None
        self._measured = False  # A point has been through the cluster.
        self._to_run = 0
        self._late: Failure | None = None

    async def run(self, seconds: float | None) -> None:
        """`seconds` count from the start of the command."""
        self._quiet, self._changed = asyncio.Lock(), asyncio.Event()
        self._main = asyncio.current_task()
        try:
            async with asyncio.TaskGroup() as self._tasks:
                if seconds:
                    self._tasks.create_task(self._stop_after(seconds))
                await self._all()
                self._cancel_others()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _cancel_others(self) -> None:
        """The points' work, wherever it is, and the scheduler's."""
        for task in asyncio.all_tasks() - {self._main, asyncio.current_task()}:
            task.cancel()

    async def _all(self) -> None:
        points, sampler, progress = self._points, self._points.sampler, self._progress
        with self._profile.timing("planning"):
            known = [self._look_up(point) for point in points.head]
            if not sampler.adapts:  # What an earlier command has finished is looked up last.
                points.skip_to(progress.resumes_at)
        to_run = self._to_run if points.is_whole else None
        self._terminal.start(sampler.most, points.devices, to_run)
        progress.total, progress.is_planned = sampler.most, points.is_whole
        if sampler.adapts or points.is_whole:
            self._recorder.writer.planned(dict(self._expected))
        for result in filter(None, known):
            self._finish(result)
        await self._plan(points.more(), until=0 if sampler.adapts else _ENOUGH_TO_START)
        if sampler.adapts:
            while not (sampler.exhausted or self._late):
                await self._next_change()
                async with self._quiet:
                    await self._plan(points.more())
        elif not points.is_whole:
            await self._plan_the_rest()
        progress.total, progress.is_planned = sampler.taken, True
        while self._in_flight or any(self._waiting.values()):
            await self._next_change()
        progress.is_measured = True

    async def _plan_the_rest(self) -> None:
        points, sampler = self._points, self._points.sampler
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_START_S):
                while self._to_run and not (self._measured or self._late):
                    await self._next_change()
        async with self._quiet:
            await self._plan(itertools.chain(points.more(), points.skipped()))
        self._recorder.writer.planned(self._expected)
        self._terminal.planned(sampler.taken, self._to_run, sampler.factory.left_out)

    async def _plan(self, points: Iterator[Point | None], until: int = 0) -> None:
        """All of them, or `until` so many are to run."""
        due = 0.0
        while not (until and self._to_run >= until):
            with self._profile.timing("planning"):
                if (point := next(points, False)) is False:
                    break
                result = self._look_up(point) if isinstance(point, Point) else None
            if result:
                self._finish(result)
                await self._recorder.room()
            if time.monotonic() > due:
                if not until:
                    self._launch()
                await asyncio.sleep(0)
                due = time.monotonic() + _PLANNING_S
        self._launch()

    def _look_up(self, point: Point) -> Result | None:
        """Its result, or else it now waits for its turn."""
        result, identity = settled(point, self._store), contents.identity(point)
        # A point that lost only its build is built again, and keeps its measurement.
        verdict = result.verdict if result else self._store.verdict(point.key)
        mark = contents.point_mark(point.key, identity)
        self._expected[point.index] = mark, verdict.id if verdict else None
        self.shared = contents.shared_params([identity], self.shared)
        self._progress.planned(point.index, is_to_run=not result)
        if not result:
            self._to_run += 1
            self._waiting[point.device].append(point)
        return result

    def _launch(self) -> None:
        for device, waiting in self._waiting.items():
            while waiting and self._late:
                self._abandon(waiting.popleft(), self._late)
            most = self._most_in_flight(device) if waiting else 0
            while waiting and self._counts[device] < most:
                point = waiting.popleft()
                self._counts[device] += 1
                self._in_flight[point] = self._tasks.create_task(self._solve(point))

    def _most_in_flight(self, device: Device) -> int:
        scheduler = self._scheduler or self._start()
        if not self._measured:  # A CPU builds for all points in flight before it times one.
            return max(_POINTS_PER_SLOT, scheduler.builders, scheduler.devices(device))
        per_device = _POINTS_PER_GPU if device.kind == "cuda" else 2 * _POINTS_PER_SLOT
        return _POINTS_PER_SLOT * scheduler.builders + per_device * scheduler.devices(device)

    def _point_counts(self) -> dict[Device, PointCounts]:
        return {
            device: PointCounts(self._done[device], self._counts[device], len(waiting))
            for device, waiting in self._waiting.items()
        }

    def _start(self) -> Scheduler:
        executor, warn = self._points.executor, self._terminal.warn
        with self._profile.timing("cluster_start"):
            self._scheduler = scheduler = Scheduler(
                self._settings, executor, self._tasks, self._pause, self._profile, warn
            )
        self._solver = Solver(scheduler, self._store, self._terminal.trial)
        self._tasks.create_task(scheduler.watch(self._launch, self._point_counts))
        return scheduler

    async def _solve(self, point: Point) -> None:
        assert self._scheduler
        problem = point.problem  # Held, so that its masks aren't made again for the row.
        has_library = isinstance(point.baseline, Library)
        imports = partial(harness.preload, point.request.backend, point.device, has_library)
        self._scheduler.expect(point.device, imports)
        result = await self._solver.solve(point)
        del self._in_flight[point]
        self._measured = True
        self._finish(result)
        del problem, result
        await self._recorder.room()
        self._counts[point.device] -= 1
        self._done[point.device] += 1
        self._launch()

    def _finish(self, result: Result, logged: bool = True) -> None:
        row = result.row()
        self._profile.result()
        if logged:
            self._terminal.result(row)
            self._progress.result(row)
        self._recorder.record(result, row, logged)
        self._points.sampler.tell(row)
        self._changed.set()

    async def _stop_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds - self._profile.elapsed)
        message = f"the sweep's {seconds:g} s ran out (sweep.seconds); the same command goes on"
        self._late = Failure(Status.TIMEOUT, message, transient=True)
        self._cancel_others()
        for point in list(self._in_flight):
            del self._in_flight[point]
            self._abandon(point, self._late)
        self._launch()
        self._changed.set()

    def _abandon(self, point: Point, failure: Failure) -> None:
        """A search has no points that it must get to."""
        if not self._points.sampler.adapts:
            self.unfinished += 1
            self._finish(Result.failed(point, failure), logged=False)

    @contextlib.asynccontextmanager
    async def _pause(self) -> AsyncIterator[None]:
        async with self._quiet, self._recorder.pause():
            yield

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
