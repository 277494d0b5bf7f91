"""Runs jobs on the cluster, and moves them when a worker, a node or a link is lost."""

import asyncio
import pickle
import platform
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

import ray

from orchestrator.blame import Crash
from orchestrator.cluster import nodes
from orchestrator.cluster.cluster import ClusterSettings
from orchestrator.cluster.dispatch import Dispatcher
from orchestrator.cluster.nodes import Node
from orchestrator.cluster.sandbox import Job, Reply, error_status
from orchestrator.cluster.session import last_line
from orchestrator.cluster.sites import Demand, Run, Seat, Site, Ticket, Wave
from orchestrator.cluster.survey import Survey
from orchestrator.devices import Device
from orchestrator.errors import Failure, Status
from orchestrator.measure import cpu
from orchestrator.measure.records import Measurement
from orchestrator.tasks import Tasks
from orchestrator.threads import aside
from orchestrator.timesheet import DeviceTime, Timesheet

T = TypeVar("T")
Hush = Callable[[], AbstractAsyncContextManager[None]]

_ATTEMPTS = 3  # For a job whose Ray worker is lost. A job that fails by itself runs once.
_CLAIM_S = 300
_IDLE_GPU_S = 120  # A GPU that has had no job for so long goes back to a shared cluster.
_BUILD_ENVIRONMENT = cpu.environment(threads=1)


class Scheduler:
    def __init__(
        self,
        settings: ClusterSettings,
        survey: Survey,
        first: list[Node],
        hush: Hush,
        timesheet: Timesheet,
        warn: Callable[[str], None],
    ) -> None:
        """`hush` keeps the driver's own work off its CPU while that is being timed."""
        self._settings, self._survey, self._hush = settings, survey, hush
        self._timesheet, self._warn = timesheet, warn
        self._shared = settings.kind == "ray"
        self._board = Dispatcher(self._start, lambda node: Wave(node, self._shared, self._soon))
        self._preludes: dict[Device, bytes] = {}
        self._clocks: dict[tuple[str, str], DeviceTime] = {}
        self._lacking: Counter[Demand] = Counter()  # Seconds for which no seat has been there.
        self._last_loss = ""
        self._due = False
        self._tasks = Tasks()
        self._meet(first)

    @property
    def builders(self) -> int:
        return max(1, sum(len(site.builders) for site in self._board.sites.values()))

    def devices(self, device: Device) -> int:
        return len(self._board.seats(Demand(device)))

    async def build(
        self, stage: str, work: Callable[[], T], timeout: float, device: Device, *tools: str
    ) -> T | Failure:
        def job() -> Job:
            return self._job(stage, work, timeout, None)

        value: T | Crash = await self._run(Ticket(Demand(device, tools), stage, job, ""))
        return value.failure if isinstance(value, Crash) else value

    async def measure(
        self,
        device: Device,
        order: Callable[[], Callable[[], Measurement]],
        timeout: float,
        topic: str,
    ) -> Measurement | Crash:
        def job() -> Job:
            return self._job("measure", order(), timeout, device)

        value: Measurement | Crash = await self._run(Ticket(Demand(device), "measure", job, topic))
        return value

    def expect(self, device: Device, imports: Callable[[], object]) -> None:
        """Start one more measuring process and do its imports now, beside the builds."""
        self._preludes[device] = pickle.dumps(imports)
        self._board.claim_one(Demand(device))

    async def watch(self, on_growth: Callable[[], None]) -> None:
        """Run this beside the jobs. It counts its own ticks, so a paused driver blames nobody."""
        look: Future[list[Node]] | None = None
        unanswered = 0
        try:
            while not (await asyncio.wait([self._tasks.broken], timeout=1))[0]:
                unanswered += 1
                if look and look.done() and not look.exception():
                    unanswered = 0
                    self._meet(look.result())
                    on_growth()
                elif unanswered > self._settings.silence:
                    self._warn("Ray's head does not answer")
                    self._meet([])
                if not look or look.done():
                    look = aside(self._survey.look)
                for site in self._board.sites.values():
                    self._tick(site)
                for demand in self._board.queues:
                    self._mind(demand)
                self._dispatch()
            self._tasks.broken.result()
        finally:
            for clock in self._clocks.values():
                clock.want(False)

    def _job(
        self, stage: str, work: Callable[[], object], timeout: float, device: Device | None
    ) -> Job:
        environment = {} if device else _BUILD_ENVIRONMENT
        if device and device.kind == "cpu":  # Triton settles on its interpreter at its import.
            environment = cpu.environment(device.units) | {"TRITON_INTERPRET": "1"}
        environment = self._survey.environment | environment  # Ours win over the user's.
        prelude = self._preludes.get(device, b"") if device else b""
        most_bytes = int((self._settings.job_memory or 0) * 2**30) or None
        return Job(stage, pickle.dumps(work), timeout, environment, prelude, most_bytes)

    async def _run(self, ticket: Ticket) -> Any:
        self._board.queues[ticket.demand].append(ticket)
        self._soon()
        return await ticket.value

    def _soon(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._due, board = False, self._board
        board.dispatch()
        wanted: set[Seat] = set()
        for demand, queue in board.queues.items():
            if queue and self._lacking[demand] > self._settings.wait:
                self._give_up(demand)
            if queue and demand.tools is None:
                wanted.update(board.seats(demand))
        for site in board.sites.values():
            for seat in (site.cpu, *site.gpus):
                if seat.clock:
                    has_work = seat in wanted or any(run.ticket for run in seat.runs)
                    seat.clock.want(has_work, is_up=seat.claimed)

    def _start(self, seat: Seat, demand: Demand, ticket: Ticket | None) -> None:
        run = Run(demand, ticket)
        if not seat.runs:
            seat.silence = 0
        seat.runs.append(run)
        if not ticket:
            place = seat.site.node.id, str(seat.site.seats.index(seat))
            if place not in self._clocks:
                self._clocks[place] = DeviceTime(seat.site.node.machine.host, demand.device.model)
                self._timesheet.devices.append(self._clocks[place])
            seat.clock = self._clocks[place]
        run.task = self._tasks.spawn(self._follow(seat, run))
        run.task.add_done_callback(lambda _: self._soon())

    async def _follow(self, seat: Seat, run: Run) -> None:
        claims, reply = not run.ticket, None
        here = seat.role == "cpu" and seat.site.node.machine.host == platform.node()
        try:
            async with self._hush() if here and not claims else nullcontext():
                if run.ticket:
                    job = run.ticket.make()
                else:
                    job = self._job("measure", nodes.given_gpu, _CLAIM_S, run.demand.device)
                run.stream, seat.silence = seat.submit(job, times=not claims), 0
                async for message in run.stream:
                    reply = await message
                    run.started, seat.silence, seat.stalled = True, 0, False
        except ray.exceptions.RayError as error:
            return self._lose(seat, last_line(error))
        assert isinstance(reply, Reply)
        value: Any = pickle.loads(reply.value) if isinstance(reply.value, bytes) else reply.value
        if claims and (isinstance(value, Crash) or (seat.role == "cuda" and not value)):
            return self._lose(seat, value.failure.message if value else "it sees no GPU")
        seat.runs.remove(run)
        if claims:
            seat.claimed, seat.gpu = True, value
            if seat.clock and seat.gpu:
                seat.clock.model = seat.gpu[1].model
            self._board.changed()
        elif run.ticket:
            seat.setbacks = 0
            self._timesheet.add(job.stage, reply.seconds)
            self._timesheet.events["jobs"] += 1
            if seat.clock:
                seat.clock.jobs += 1
                seat.clock.busy_s += reply.seconds
            self._answer(seat, run.ticket, value)

    def _answer(self, seat: Seat, ticket: Ticket, value: Any) -> None:
        """A full disk or a missing package is one node's fault, so the job tries another."""
        limits = Status.TIMEOUT, Status.OUT_OF_MEMORY
        if isinstance(value, Crash) and value.failure.transient:
            ticket.avoids.add(seat.site.node.id)
            elsewhere = self._has_elsewhere(ticket) and len(ticket.avoids) < _ATTEMPTS
            if elsewhere and value.failure.status not in limits:
                return self._requeue(ticket)
        if not ticket.value.done():
            ticket.value.set_result(value)

    def _has_elsewhere(self, ticket: Ticket) -> bool:
        seats = self._board.seats(ticket.demand)
        return any(s.is_healthy and s.site.node.id not in ticket.avoids for s in seats)

    def _requeue(self, ticket: Ticket) -> None:
        self._timesheet.events["jobs_moved"] += 1
        self._board.queues[ticket.demand].appendleft(ticket)

    def _lose(self, seat: Seat, cause: str) -> None:
        self._last_loss = f"{seat.site.node.machine.host}: {cause}"
        runs = seat.vacate()
        seat.set_back()
        self._board.changed()
        for run in reversed(runs):
            if ticket := run.ticket:
                ticket.losses += run.started  # It may have been the cause.
                if ticket.losses < _ATTEMPTS:
                    self._requeue(ticket)
                else:
                    _fail(ticket, f"lost its worker {_ATTEMPTS} times, last on {self._last_loss}")

    def _meet(self, living: list[Node]) -> None:
        sites, ids = self._board.sites, {node.id for node in living}
        for site in [site for id_, site in sites.items() if id_ not in ids]:
            self._warn(f"node {site.node.machine.host} is gone; its work runs elsewhere")
            del sites[site.node.id]
            site.end_wave()
            for seat in site.seats:
                self._lose(seat, "the node is gone")
                if seat.clock:
                    seat.clock.want(False)
        for node in living:
            if node.id not in sites:
                sites[node.id] = Site(node)
                self._board.changed()

    def _tick(self, site: Site) -> None:
        if site.wave and not site.wave.granted:
            site.wave.waited += 1
        for seat in site.seats:
            seat.rest, seat.silence = max(0, seat.rest - 1), seat.silence + 1
            run = max(seat.runs, key=lambda run: run.started, default=None)
            if not run and self._shared and seat.gpu and seat.silence > _IDLE_GPU_S:
                seat.vacate()
                self._board.changed()
            if run and run.stream and seat.silence > self._settings.silence:
                self._on_silence(seat, run)

    def _on_silence(self, seat: Seat, run: Run) -> None:
        host = seat.site.node.machine.host
        if run.started or seat.claimed:
            self._warn(f"node {host} is silent; its work runs elsewhere")
            return self._lose(seat, f"silent for {self._settings.silence:g} s")
        # Ray has no room for it there. It stays, and its end will show when there is.
        seat.stalled = True
        if all(other.stalled for other in self._board.seats(run.demand)):
            self._warn(_waiting(f"a node to {_wish(run.demand)}"))
        elif run.ticket:
            self._requeue(run.ticket)
            run.ticket = None

    def _mind(self, demand: Demand) -> None:
        """Once a second, for a demand that may have nowhere to go."""
        queue = self._board.queues[demand]
        seats = [seat for seat in self._board.seats(demand) if seat.is_healthy]
        for ticket in queue:
            if ticket.avoids and not self._has_elsewhere(ticket):
                ticket.avoids.clear()
        if seats:
            self._lacking[demand] = 0
            if queue and all(seat.role == "cpu" and seat.site.is_denied for seat in seats):
                self._warn(_waiting(f"all CPUs of a node with {demand.device.model}"))
        elif queue:
            self._lacking[demand] += 1
            wait = f"{self._settings.wait:g} s (cluster.wait)"
            self._warn(f"no node can {_wish(demand)} now; waiting for one for up to {wait}")

    def _give_up(self, demand: Demand) -> None:
        waited = f"{self._settings.wait:g} s (cluster.wait)"
        for ticket in self._board.queues[demand]:
            _fail(ticket, f"found no node to {_wish(demand)} in {waited}; {self._last_loss}")
        self._board.queues[demand].clear()


def _waiting(what: str) -> str:
    return f"waiting for {what}: other jobs on the cluster hold what it takes"


def _wish(demand: Demand) -> str:
    return f"{'time on' if demand.tools is None else 'build for'} {demand.device.model}"


def _fail(ticket: Ticket, what: str) -> None:
    failure = Failure(error_status(ticket.stage), f"{ticket.stage} {what}", transient=True)
    if not ticket.value.done():
        ticket.value.set_result(Crash(failure))
