"""The scheduler's view of a node: its slots, each of which runs one job at a time."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.engine.executor import Role, Worker
from orchestrator.engine.jobs import Job
from orchestrator.engine.nodes import Node
from orchestrator.engine.profile import DeviceTime
from orchestrator.util.crashes import Crash
from orchestrator.util.devices import Device

_MOST_FAILURES = 3  # In a row, after which a slot no longer counts as being there.
_LONGEST_BACKOFF_S = 60
_PATIENCE_FOR_CPUS_S = 5


class Need(NamedTuple):
    """A device to time on or, with the tools for that, to build for."""

    device: Device
    tools: tuple[str, ...] | None = None


@dataclass(eq=False)
class PendingJob:
    """A job from its submission until it has a value, through any number of runs."""

    need: Need
    stage: str
    make: Callable[[], Job]  # Called at the last moment.
    affinity: str  # Jobs that agree in it share their inputs, and so should run in a row.
    value: "asyncio.Future[Any | Crash]" = field(default_factory=asyncio.Future)
    losses: int = 0
    avoids: set[str] = field(default_factory=set)  # Nodes on which it met a fault of the machine.


@dataclass(eq=False)
class Run:
    """A job that a slot has been given."""

    need: Need
    pending: PendingJob | None  # None for a claim of the device, and once the job has moved.
    submitted: bool = False
    started: bool = False
    task: "asyncio.Task[None] | None" = None


@dataclass(eq=False)
class Slot:
    """A CPU to build on, a GPU, or the whole CPU to time on."""

    node: "NodeSlots"
    role: Role
    index: int  # Among the node's slots of this role.
    runs: list[Run] = field(default_factory=list)
    worker: Worker | None = None
    claimed: bool = False  # The device's worker has answered.
    gpu: tuple[str, Device] | None = None  # The executor chooses it, so the claim tells.
    affinity: str = ""  # Of its last job, whose inputs may still be on the device.
    silence: int = 0  # Seconds since its runs were heard of, or since it last had one.
    stalled: bool = False  # It holds a run that the cluster has no room for.
    failures: int = 0
    backoff_s: int = 0  # Until it gets work again.
    clock: DeviceTime | None = None

    @property
    def is_free(self) -> bool:
        return not self.runs and not self.backoff_s

    @property
    def is_healthy(self) -> bool:
        return self.failures < _MOST_FAILURES

    def vacate(self) -> list[Run]:
        """End what it runs, and give up its worker."""
        runs, worker, self.runs, self.worker = self.runs, self.worker, [], None
        self.claimed, self.gpu, self.stalled, self.silence = False, None, False, 0
        for run in runs:
            if run.task and run.task is not asyncio.current_task():
                run.task.cancel()
        if worker:
            worker.close()
        return runs

    def back_off(self) -> None:
        """A broken node fails fast, and would otherwise take every job."""
        self.backoff_s = min(2**self.failures // 2, _LONGEST_BACKOFF_S)
        self.failures += 1


@dataclass
class ExclusivePhase:
    """A time in which a node does nothing but time its CPU."""

    granted: bool = False  # The executor has reserved all of the node's CPUs.
    waited: int = 0  # Seconds.
    task: "asyncio.Task[None] | None" = None  # It holds the reservation.


class NodeSlots:
    """The slots of one node."""

    def __init__(self, info: Node) -> None:
        self.info = info
        self.cpu = Slot(self, "cpu", 0)
        self.gpus = [Slot(self, "cuda", index) for index in range(len(info.machine.gpus))]
        self.builders = [Slot(self, "build", index) for index in range(info.cpus)]
        self.slots = [self.cpu, *self.gpus, *self.builders]
        self.exclusive: ExclusivePhase | None = None

    @property
    def is_denied(self) -> bool:
        """Another user holds some of the CPUs that it has asked for. It builds meanwhile."""
        phase = self.exclusive
        return bool(phase and not phase.granted and phase.waited > _PATIENCE_FOR_CPUS_S)

    def devices(self, device: Device) -> list[Slot]:
        """The slots that are such a device, or may turn out to be."""
        if not (count := self.info.count(device)):
            return []
        if device.kind == "cpu":
            return [self.cpu]
        known = [slot for slot in self.gpus if slot.gpu and slot.gpu[1] == device]
        return known + [slot for slot in self.gpus if not slot.gpu][: count - len(known)]

    def end_exclusive(self) -> None:
        if self.exclusive and self.exclusive.task:
            self.exclusive.task.cancel()
        self.exclusive = None
