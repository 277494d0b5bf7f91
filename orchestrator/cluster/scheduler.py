"""Decides what runs where and when.

Builds overlap with each other and with timing on GPUs. Timing on a CPU takes its whole node, so
such a node works in waves: it builds while there is something to build, then times all that is
ready.
"""

import asyncio
import pickle
import platform
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray

from orchestrator.cluster import workers
from orchestrator.cluster.cluster import Node
from orchestrator.cluster.sandbox import Job
from orchestrator.devices import Device
from orchestrator.errors import Failure, Status
from orchestrator.measure import cpu
from orchestrator.measure.records import Measurement

T = TypeVar("T")
Hush = Callable[[], AbstractAsyncContextManager[None]]

_ATTEMPTS = 3  # For a job whose Ray worker is lost. A job that fails by itself runs once.
_NEVER_RAN = Status.UNSUPPORTED, Status.COMPILE_ERROR
_BUILD_ENVIRONMENT = cpu.environment(threads=1)


@dataclass(eq=False)
class _Seat:
    """Room for one job on a node: a CPU to build on, a GPU, or the whole CPU to time on."""

    node: Node
    role: str  # "build", or a kind of device.
    busy: bool = False
    owner: Any = None  # The device's actor, once there is one.
    reservation: workers.Reservation | None = None  # Kept through a wave of timing.
    tainted: bool = False  # A kernel misbehaved in the owner's sandbox.
    topic: str = ""  # Of its last job, whose inputs may still be on the device.

    def own(self) -> Any:
        if self.owner is None:
            self.owner = workers.device_owner(self.node.id, gpus=int(self.role == "cuda"))
        return self.owner

    def fits(self, device: Device | None) -> bool:
        if device is None:
            return self.role == "build"
        return self.role == device.kind and self.node.offers(device)


@dataclass(eq=False)
class _Ticket:
    device: Device | None
    topic: str
    seat: "asyncio.Future[_Seat | None]" = field(default_factory=asyncio.Future)


class Scheduler:
    def __init__(self, nodes: list[Node], hush: Hush) -> None:
        """`hush` keeps the driver's own work off its CPU while that is being timed."""
        self._hush = hush
        self._warming: object = None  # Ray reports the errors of results that nobody holds.
        self._waiting: list[_Ticket] = []
        self._seats = {
            node.id: [
                _Seat(node, role) for role in ["cpu", *["cuda"] * node.gpus, *["build"] * node.cpus]
            ]
            for node in nodes
        }

    @property
    def capacity(self) -> int:
        """How many jobs can run at once, roughly."""
        return sum(len(seats) for seats in self._seats.values())

    @property
    def builders(self) -> int:
        return sum(seat.role == "build" for seats in self._seats.values() for seat in seats)

    async def build(self, stage: str, work: Callable[[], T], timeout: float) -> T | Failure:
        value: T | Failure = await self._run(
            lambda: Job(stage, pickle.dumps(work), timeout, _BUILD_ENVIRONMENT), None, ""
        )
        return value

    async def measure(
        self,
        device: Device,
        order: Callable[[], Callable[[], Measurement]],
        timeout: float,
        topic: str,
    ) -> Measurement | Failure:
        value: Measurement | Failure = await self._run(
            lambda: _on_device(device, order(), timeout), device, topic
        )
        return value

    def warm_up(self, device: Device, work: Callable[[], object], timeout: float) -> None:
        """Start one measuring process and do its imports now, beside the first builds."""
        seats = (seat for seats in self._seats.values() for seat in seats if seat.fits(device))
        if seat := next(seats, None):
            self._warming = seat.own().measure.remote(_on_device(device, work, timeout), False)

    async def _run(self, make: Callable[[], Job], device: Device | None, topic: str) -> Any:
        cause = "no node is left that can run it"
        for _ in range(_ATTEMPTS):
            async with self._seated(device, topic) as seat:
                job = make()
                if seat is None:
                    break
                try:
                    return await (self._measure(seat, job) if device else self._build(seat, job))
                except ray.exceptions.RayError as error:
                    cause = str(error).strip().splitlines()[0]
                    seat.owner = None
                    living = workers.living_node_ids()
                    self._seats = {id_: s for id_, s in self._seats.items() if id_ in living}
        status = job.error_status
        return Failure(status, f"{job.stage} lost its worker: {cause}", transient=True)

    async def _build(self, seat: _Seat, job: Job) -> Any:
        task = workers.build.options(name=job.stage, **workers.on(seat.node.id))
        return pickle.loads(await task.remote(job))

    async def _measure(self, seat: _Seat, job: Job) -> Measurement | Failure:
        node, on_cpu = seat.node, seat.role == "cpu"
        owner = seat.own()
        if on_cpu:
            seat.reservation = seat.reservation or workers.Reservation(node.id, node.cpus)
            await seat.reservation.granted()
        async with (
            self._hush() if on_cpu and node.machine.host == platform.node() else nullcontext()
        ):
            reply = await owner.measure.remote(job, seat.tainted)
        value: Measurement | Failure = pickle.loads(reply)
        # It may have corrupted memory, and a CUDA error sticks to the process.
        seat.tainted = isinstance(value, Measurement) and any(
            isinstance(outcome, Failure) and outcome.status not in _NEVER_RAN
            for outcome in value.outcomes
        )
        return value

    @asynccontextmanager
    async def _seated(self, device: Device | None, topic: str) -> AsyncIterator[_Seat | None]:
        ticket = _Ticket(device, topic)
        self._waiting.append(ticket)
        self._dispatch()
        seat = await ticket.seat
        try:
            yield seat
        finally:
            if seat:
                seat.busy = False
            self._dispatch()

    def _dispatch(self) -> None:
        """Seat whoever can be seated: measurements first, then by topic and by arrival."""
        self._waiting = [ticket for ticket in self._waiting if not ticket.seat.done()]
        for seats in self._seats.values():
            for seat in seats:  # The whole CPU comes first.
                if seat.busy or (seat.role == "cpu" and any(other.busy for other in seats)):
                    continue
                if seats[0].busy:
                    break
                in_turn = sorted(self._waiting, key=lambda t: t.topic != seat.topic)
                if ticket := next((t for t in in_turn if seat.fits(t.device)), None):
                    self._waiting.remove(ticket)
                    seat.busy, seat.topic = True, ticket.topic
                    ticket.seat.set_result(seat)
            if seats[0].reservation and not seats[0].busy:
                seats[0].reservation.release()
                seats[0].reservation = None
        everywhere = [seat for seats in self._seats.values() for seat in seats]
        devices = {id(ticket.device): ticket.device for ticket in self._waiting}
        lost = {key for key, d in devices.items() if not any(seat.fits(d) for seat in everywhere)}
        for ticket in self._waiting:
            if id(ticket.device) in lost:
                ticket.seat.set_result(None)


def _on_device(device: Device, work: Callable[[], object], timeout: float) -> Job:
    environment = {}
    if device.kind == "cpu":  # Triton settles on its interpreter when it is first imported.
        environment = cpu.environment(device.units) | {"TRITON_INTERPRET": "1"}
    return Job("measure", pickle.dumps(work), timeout, environment)
