"""Takes a sweep's points from the roster to their results, as many at once as the cluster needs."""

import asyncio
import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.cluster.cluster import ClusterSettings
from orchestrator.devices import Device
from orchestrator.errors import Failure, Status
from orchestrator.measure import harness
from orchestrator.point import Point
from orchestrator.report.terminal import Terminal
from orchestrator.result import Result
from orchestrator.roster import Roster
from orchestrator.solver import Solver, settled
from orchestrator.store.store import Store
from orchestrator.tasks import Tasks
from orchestrator.timesheet import Timesheet
from orchestrator.tracking import contents
from orchestrator.tracking.recorder import Recorder

if TYPE_CHECKING:
    from orchestrator.cluster.scheduler import Scheduler

# Points in flight for each job that the cluster can run: enough to keep it busy, and few enough
# that results come steadily and the driver's memory stays flat.
_POINTS_PER_SEAT = 3
# Once so many points wait, planning the others would only delay the first result.
_ENOUGH_TO_START = 32
_HEAD_START_S = 30


class Conductor:
    def __init__(
        self,
        roster: Roster,
        settings: ClusterSettings,
        store: Store,
        recorder: Recorder,
        terminal: Terminal,
        timesheet: Timesheet,
    ) -> None:
        self._roster, self._settings, self._store = roster, settings, store
        self._recorder, self._terminal, self._timesheet = recorder, terminal, timesheet
        self.shared: dict[str, Any] | None = None  # The params that all points have.
        self.unfinished = 0
        self._expected: dict[int, tuple[str, str | None]] = {}
        self._waiting: dict[Device, deque[Point]] = defaultdict(deque)
        self._flying: dict[Point, asyncio.Task[None]] = {}
        self._crowd: Counter[Device] = Counter()
        self._scheduler: Scheduler | None = None
        self._measured = False  # A point has been through the cluster.
        self._to_run = 0
        self._late: Failure | None = None

    async def run(self, seconds: float | None) -> None:
        """`seconds` count from the start of the command."""
        self._quiet, self._news = asyncio.Lock(), asyncio.Event()
        self._tasks = Tasks()
        done = self._tasks.spawn(self._all())
        self._spared = {done, asyncio.current_task()}
        if seconds:
            self._spared.add(self._tasks.spawn(self._stop_after(seconds)))
        await asyncio.wait([done, self._tasks.broken], return_when=asyncio.FIRST_COMPLETED)
        if self._tasks.broken.done():
            self._tasks.broken.result()

    async def _all(self) -> None:
        roster, agenda = self._roster, self._roster.agenda
        with self._timesheet.timing("planning"):
            known = [self._admit(point) for point in roster.head]
        self._terminal.start(agenda.most, roster.devices, self._to_run if roster.is_whole else None)
        if agenda.adapts or roster.is_whole:
            self._recorder.planned(dict(self._expected))
        for result in filter(None, known):
            self._finish(result)
        await self._plan(until=0 if agenda.adapts else _ENOUGH_TO_START)
        self._launch()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_START_S):
                while not (agenda.exhausted or agenda.adapts or self._measured or self._late):
                    await self._next_news()
        while not agenda.exhausted and not (agenda.adapts and self._late):
            if agenda.adapts:
                await self._next_news()
            async with self._quiet:
                await self._plan()
        if not (agenda.adapts or roster.is_whole):
            self._recorder.planned(self._expected)
            self._terminal.planned(agenda.taken, self._to_run, agenda.maker.left_out)
        while self._flying or any(self._waiting.values()):
            await self._next_news()

    async def _plan(self, until: int = 0) -> None:
        """As far as can be known, or `until` so many points are to run."""
        points = self._roster.more()
        while not (until and self._to_run >= until):
            with self._timesheet.timing("planning"):
                if (point := next(points, False)) is False:
                    return
                result = self._admit(point) if isinstance(point, Point) else None
            if result:
                self._finish(result)
                await self._recorder.room()
            elif not until:
                self._launch()
            await asyncio.sleep(0)

    def _admit(self, point: Point) -> Result | None:
        """Its result, or else it now waits for its turn."""
        result = settled(point, self._store)
        # A point that lost only its build is built again, and keeps its measurement.
        verdict = result.verdict if result else self._store.verdict(point.key)
        self._expected[point.index] = contents.point_mark(point), verdict.id if verdict else None
        self.shared = contents.shared_params([point], self.shared)
        if not result:
            self._to_run += 1
            self._waiting[point.device].append(point)
        return result

    def _launch(self) -> None:
        for device, waiting in self._waiting.items():
            while waiting and self._late:
                self._abandon(waiting.popleft(), self._late)
            while waiting and self._crowd[device] < self._lanes(device):
                point = waiting.popleft()
                self._crowd[device] += 1
                self._flying[point] = self._tasks.spawn(self._solve(point))

    def _lanes(self, device: Device) -> int:
        scheduler = self._scheduler or self._start()
        if not self._measured:  # A CPU builds for all points in flight before it times one.
            return max(_POINTS_PER_SEAT, scheduler.builders, scheduler.devices(device))
        return _POINTS_PER_SEAT * (scheduler.builders + 2 * scheduler.devices(device))

    def _start(self) -> "Scheduler":
        cluster, warn = self._roster.cluster, self._terminal.warn
        with self._timesheet.timing("cluster_start"):
            survey = cluster.started()
            from orchestrator.cluster.scheduler import Scheduler

        self._scheduler = scheduler = Scheduler(
            self._settings, survey, cluster.nodes, self._hush, self._timesheet, warn
        )
        self._solver = Solver(scheduler, self._store, self._terminal.trial)
        self._tasks.spawn(scheduler.watch(on_growth=self._launch))
        return scheduler

    async def _solve(self, point: Point) -> None:
        assert self._scheduler
        imports = partial(harness.import_runtime, point.request.backend, point.device)
        self._scheduler.expect(point.device, imports)
        problem = point.problem  # Held, so that its masks aren't made again for the row.
        result = await self._solver.solve(point)
        del self._flying[point]
        self._crowd[point.device] -= 1
        self._measured = True
        self._finish(result)
        del problem
        self._launch()

    def _finish(self, result: Result, logged: bool = True) -> None:
        row = result.row()
        self._timesheet.result()
        if logged:
            self._terminal.result(row)
        self._recorder.record(result, row, logged)
        self._roster.agenda.tell(row)
        self._news.set()

    async def _stop_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds - self._timesheet.elapsed)
        message = f"the sweep's {seconds:g} s ran out (sweep.seconds); the same command goes on"
        self._late = Failure(Status.TIMEOUT, message, transient=True)
        for task in asyncio.all_tasks() - self._spared:  # The points' work, wherever it is.
            task.cancel()
        for point in list(self._flying):
            del self._flying[point]
            self._abandon(point, self._late)
        self._launch()
        self._news.set()

    def _abandon(self, point: Point, failure: Failure) -> None:
        """A search has no points that it must get to."""
        if not self._roster.agenda.adapts:
            self.unfinished += 1
            self._finish(Result.failed(point, failure), logged=False)

    @contextlib.asynccontextmanager
    async def _hush(self) -> AsyncIterator[None]:
        async with self._quiet, self._recorder.hush():
            yield

    async def _next_news(self) -> None:
        await self._news.wait()
        self._news.clear()
