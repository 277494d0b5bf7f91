"""A node's slots, each of which runs one job at a time, and which waiting job goes to which.

Builds overlap with each other and with timing on GPUs. Timing on a CPU takes its whole node, so
such a node alternates: it builds while there is something to build, and then times all that is
ready in an exclusive phase.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from orchestrator.engine.executor import QUEUE_DEPTH, Role, Worker
from orchestrator.engine.job_queue import JobQueue, Need, PendingJob
from orchestrator.engine.nodes import Node
from orchestrator.engine.placement import Toolset, choose_toolset, toolset
from orchestrator.engine.profile import DeviceTime
from orchestrator.util.devices import Device

_MOST_FAILURES = 3  # In a row, after which a slot no longer counts as being there.
_LONGEST_BACKOFF_S = 60
_PATIENCE_FOR_CPUS_S = 5
_QUEUED_BUILDS_S, _JOB_OVERHEAD_S = 0.05, 0.005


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

    task: "asyncio.Task[None]"  # It holds the reservation.
    granted: bool = False  # The executor has reserved all of the node's CPUs.
    waited: int = 0  # Seconds.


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
        if self.exclusive:
            self.exclusive.task.cancel()
        self.exclusive = None


class JobQueues:
    """The waiting jobs by what they need, and the slots of all nodes."""

    def __init__(
        self,
        start: Callable[[Slot, Need, PendingJob | None], None],
        reserve: Callable[[NodeSlots], "asyncio.Task[None]"],
    ) -> None:
        """`start` gives a slot a job, or without one lets it claim its device.

        `reserve` starts the task that reserves a node's CPUs.
        """
        self._start, self._reserve = start, reserve
        self.nodes: dict[str, NodeSlots] = {}
        self.waiting: dict[Need, JobQueue] = defaultdict(JobQueue)
        self._toolsets: dict[Need, Toolset] = {}
        self._slots: dict[Need, list[Slot]] = {}

    def slots(self, need: Need) -> list[Slot]:
        if need not in self._slots:
            self._slots[need] = list(self._fitting(need))
        return self._slots[need]

    def changed(self) -> None:
        """A node has come or gone, or a slot has learnt or lost its GPU."""
        self._slots.clear()

    def dispatch(self, delay_s: float) -> None:
        """Jobs and replies take so long to travel."""
        timings = [need for need, queue in self.waiting.items() if queue and need.tools is None]
        for need in timings:
            self._claim(need)
            if need.device.kind == "cpu":
                self._time_cpus(need)
        for node in self.nodes.values():
            if node.exclusive and not node.cpu.runs:
                awaited = (d for d in timings if self.waiting[d] and node.cpu in self.slots(d))
                if not (node.cpu.claimed and any(self._next(node.cpu, d) for d in awaited)):
                    node.end_exclusive()
        for depth in range(QUEUE_DEPTH):
            for need in timings:
                if need.device.kind == "cuda":
                    self._time_gpus(need, depth)
        for need, queue in self.waiting.items():
            if queue and need.tools is not None:
                self._build(need, delay_s)

    @property
    def reserve_s(self) -> float:
        """For so long every device that is in use has work at its node."""
        timings = ((need, queue) for need, queue in self.waiting.items() if need.tools is None)
        reserves = (
            (len(slot.runs) - 1) * queue.job_s
            for need, queue in timings
            for slot in self.slots(need)
            if slot.claimed
        )
        return max(0, min(reserves, default=0))

    def claim_one(self, need: Need) -> bool:
        for slot in self.slots(need):
            if not slot.worker and slot.is_free and _is_open(slot):
                self._start(slot, need, None)
                return True
        return False

    def _claim(self, need: Need) -> None:
        """Devices are claimed as jobs wait for them."""
        slots = self.slots(need)
        coming = sum(bool(s.worker) and not s.stalled and not (s.claimed and s.runs) for s in slots)
        coming -= sum(
            bool(s.node.exclusive and s.node.exclusive.waited) for s in slots if s.role == "cpu"
        )
        for _ in range(len(self.waiting[need]) - coming):
            if not self.claim_one(need):
                return

    def _time_gpus(self, need: Need, depth: int) -> None:
        """A long queue forms only while there are jobs enough for the other GPUs too."""
        slots, queue = self.slots(need), self.waiting[need]
        for slot in slots:
            if not queue or (depth > 1 and len(queue) <= 2 * (len(slots) - 1)):
                return
            if slot.claimed and len(slot.runs) == depth and _is_open(slot):
                self._assign(slot, need)

    def _build(self, need: Need, delay_s: float) -> None:
        """A long job queues at a builder only while there are enough for the others too."""
        queue, queued_s = self.waiting[need], _QUEUED_BUILDS_S + 2 * delay_s
        depth = int(queued_s / (queue.job_s + _JOB_OVERHEAD_S)) if queue.total_s else 0
        slots = [slot for slot in self.slots(need) if not slot.stalled and _is_open(slot)]
        depth = max(depth, delay_s > 0 and len(queue) > 2 * len(slots))
        for most in range(min((len(slot.runs) for slot in slots), default=0), depth + 1):
            for slot in slots:
                if not queue:
                    return
                if len(slot.runs) == most:
                    self._assign(slot, need)

    def _time_cpus(self, need: Need) -> None:
        slots = [slot for slot in self.slots(need) if slot.claimed and slot.is_free]
        asked = 0
        for slot in sorted(slots, key=lambda slot: not slot.node.exclusive):
            node = slot.node
            is_wanted = len(self.waiting[need]) > asked and self._next(slot, need)
            if not node.exclusive and is_wanted and _are_idle(node.builders):
                node.exclusive = ExclusivePhase(self._reserve(node))
            if not node.exclusive:
                continue
            if node.exclusive.granted and _are_idle(node.gpus):
                self._assign(slot, need)
            else:
                asked += not node.exclusive.waited

    def _assign(self, slot: Slot, need: Need) -> None:
        if pending := self._next(slot, need):
            self.waiting[need].remove(pending)
            slot.affinity = pending.affinity
            self._start(slot, need, pending)

    def _next(self, slot: Slot, need: Need) -> PendingJob | None:
        """In their order, but a device keeps to jobs of one affinity."""
        return self.waiting[need].next_for(slot.node.info.id, slot.affinity)

    def _fitting(self, need: Need) -> Iterator[Slot]:
        nodes, (device, tools) = self.nodes.values(), need
        if tools is None:
            for node in nodes:
                yield from node.devices(device)
            return
        found = {node: toolset(node.info, tools) for node in nodes if node.builders}
        if self._toolsets.get(need) not in found.values():  # It stays while any node has it.
            self._toolsets[need] = choose_toolset(device, tools, (node.info for node in nodes))
        # The nodes that don't time this device come first, which leaves the others free to time.
        for node in sorted(found, key=lambda node: node.info.count(device)):
            if found[node] == self._toolsets[need]:
                yield from node.builders


def _are_idle(slots: list[Slot]) -> bool:
    return not any(slot.runs and not slot.stalled for slot in slots)


def _is_open(slot: Slot) -> bool:
    return not slot.backoff_s and (not slot.node.exclusive or slot.node.is_denied)
