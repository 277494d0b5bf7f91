"""The scheduler's view of a node: its seats, each with room for one job, and its waves."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import ray

from orchestrator.blame import Crash
from orchestrator.cluster import locks, workers
from orchestrator.cluster.nodes import Node
from orchestrator.cluster.sandbox import Job
from orchestrator.devices import Device
from orchestrator.threads import aside
from orchestrator.timesheet import DeviceTime

_MOST_SETBACKS = 3  # In a row, after which a seat no longer counts as being there.
_LONGEST_REST_S = 60
_PATIENCE_FOR_WAVE_S = 5


class Demand(NamedTuple):
    """A device to time on or, with the tools for that, to build for."""

    device: Device
    tools: tuple[str, ...] | None = None


@dataclass(eq=False)
class Ticket:
    demand: Demand
    stage: str
    make: Callable[[], Job]  # Called at the last moment.
    topic: str
    value: "asyncio.Future[Any | Crash]" = field(default_factory=asyncio.Future)
    losses: int = 0
    avoids: set[str] = field(default_factory=set)  # Nodes on which it met a fault of the machine.


@dataclass(eq=False)
class Run:
    """A job that a seat has been given."""

    demand: Demand
    ticket: Ticket | None  # None for a claim of the device, and once the job has gone elsewhere.
    stream: Any = None
    started: bool = False
    task: "asyncio.Task[None] | None" = None


@dataclass(eq=False)
class Seat:
    """A CPU to build on, a GPU, or the whole CPU to time on."""

    site: "Site"
    role: Literal["build", "cpu", "cuda"]
    runs: list[Run] = field(default_factory=list)
    owner: Any = None  # The device's actor.
    claimed: bool = False  # The owner has answered.
    gpu: tuple[str, Device] | None = None  # Ray chooses it, so it is known after the claim.
    topic: str = ""  # Of its last job, whose inputs may still be on the device.
    silence: int = 0  # Seconds since its runs were heard of, or since it last had one.
    stalled: bool = False  # It holds a run that Ray has found no room for.
    setbacks: int = 0
    rest: int = 0  # Seconds until it gets work again.
    clock: DeviceTime | None = None

    @property
    def is_free(self) -> bool:
        return not self.runs and not self.rest

    @property
    def is_healthy(self) -> bool:
        return self.setbacks < _MOST_SETBACKS

    def submit(self, job: Job, times: bool) -> Any:
        node = self.site.node
        if self.role == "build":
            return self.site.task.remote(job)
        self.owner = self.owner or workers.device_owner(node, int(self.role == "cuda"))
        lock = (self.gpu[0] if self.gpu else locks.CPU) if times else None
        return self.owner.stream.remote(job, lock)

    def vacate(self) -> list[Run]:
        """End what it runs, and give its device back to Ray."""
        runs, owner, self.runs = self.runs, self.owner, []
        self.owner, self.claimed, self.gpu, self.stalled, self.silence = None, False, None, False, 0
        for run in runs:
            if run.task and run.task is not asyncio.current_task():
                run.task.cancel()
        if owner:
            aside(lambda: ray.kill(owner))
        elif runs and runs[0].stream:
            aside(lambda: ray.cancel(runs[0].stream, force=True))
        return runs

    def set_back(self) -> None:
        """A broken node fails fast, and would otherwise swallow every job."""
        self.rest = min(2**self.setbacks // 2, _LONGEST_REST_S)
        self.setbacks += 1


class Site:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.cpu = Seat(self, "cpu")
        self.gpus = [Seat(self, "cuda") for _ in node.machine.gpus]
        self.builders = [Seat(self, "build") for _ in range(node.cpus)]
        self.seats = [self.cpu, *self.gpus, *self.builders]
        self.task = workers.build.options(**workers.on(node.id))
        self.wave: Wave | None = None

    @property
    def is_denied(self) -> bool:
        """Another job holds some of the CPUs that its wave asks for. It builds meanwhile."""
        wave = self.wave
        return bool(wave and not wave.granted and wave.waited > _PATIENCE_FOR_WAVE_S)

    def devices(self, device: Device) -> list[Seat]:
        """The seats that are such a device, or may turn out to be."""
        if not (count := self.node.count(device)):
            return []
        if device.kind == "cpu":
            return [self.cpu]
        known = [seat for seat in self.gpus if seat.gpu and seat.gpu[1] == device]
        return known + [seat for seat in self.gpus if not seat.gpu][: count - len(known)]

    def end_wave(self) -> None:
        if self.wave:
            self.wave.end()
            self.wave = None


class Wave:
    """A time in which a node does nothing but time its CPU."""

    def __init__(self, node: Node, shared: bool, on_grant: Callable[[], None]) -> None:
        """Where other jobs share the cluster, Ray must first grant all of the node's CPUs."""
        self.granted = not shared
        self.waited = 0  # Seconds.
        self._ended = asyncio.Event()
        self._task = asyncio.create_task(self._reserve(node, on_grant)) if shared else None

    def end(self) -> None:
        self._ended.set()

    async def _reserve(self, node: Node, on_grant: Callable[[], None]) -> None:
        reservation = None
        while not (self.granted or self._ended.is_set()):
            try:
                reservation = reservation or await _aside(workers.Reservation, node.id, node.cpus)
                self.granted = await _aside(reservation.granted, 1)
            except Exception:  # Ray has several for a head that doesn't answer.
                await asyncio.sleep(1)
        on_grant()
        await self._ended.wait()
        if reservation:
            with contextlib.suppress(Exception):
                await _aside(reservation.release)


async def _aside(function: Callable[..., Any], *arguments: object) -> Any:
    return await asyncio.wrap_future(aside(lambda: function(*arguments)))
