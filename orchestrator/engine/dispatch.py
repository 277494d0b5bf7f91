"""Decides which waiting job goes to which slot.

Builds overlap with each other and with timing on GPUs. Timing on a CPU takes its whole node, so
such a node alternates: it builds while there is something to build, and then times all that is
ready in an exclusive phase.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from orchestrator.engine.executor import QUEUE_DEPTH
from orchestrator.engine.placement import Toolset, choose_toolset, toolset
from orchestrator.engine.slots import Need, NodeSlots, PendingJob, Slot


class JobQueues:
    """The waiting jobs by what they need, and the slots of all nodes."""

    def __init__(
        self,
        start: Callable[[Slot, Need, PendingJob | None], None],
        reserve: Callable[[NodeSlots], None],
    ) -> None:
        """`start` gives a slot a job, or without one lets it claim its device.

        `reserve` begins a node's exclusive phase.
        """
        self._start, self._reserve = start, reserve
        self.nodes: dict[str, NodeSlots] = {}
        self.waiting: dict[Need, deque[PendingJob]] = defaultdict(deque)
        self._toolsets: dict[Need, Toolset] = {}
        self._slots: dict[Need, list[Slot]] = {}

    def slots(self, need: Need) -> list[Slot]:
        if need not in self._slots:
            self._slots[need] = list(self._fitting(need))
        return self._slots[need]

    def changed(self) -> None:
        """A node has come or gone, or a slot has learnt or lost its GPU."""
        self._slots.clear()

    def dispatch(self) -> None:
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
            for slot in self.slots(need) if queue and need.tools is not None else ():
                if slot.is_free and _is_open(slot):
                    self._assign(slot, need)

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
            if depth > 1 and len(queue) <= 2 * (len(slots) - 1):
                return
            if slot.claimed and len(slot.runs) == depth and _is_open(slot):
                self._assign(slot, need)

    def _time_cpus(self, need: Need) -> None:
        slots = [slot for slot in self.slots(need) if slot.claimed and slot.is_free]
        asked = 0
        for slot in sorted(slots, key=lambda slot: not slot.node.exclusive):
            node = slot.node
            is_wanted = len(self.waiting[need]) > asked and self._next(slot, need)
            if not node.exclusive and is_wanted and _are_idle(node.builders):
                self._reserve(node)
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
        """By arrival, but a device keeps to jobs of one affinity."""
        first = None
        for pending in self.waiting[need]:
            if slot.node.info.id not in pending.avoids:
                if pending.affinity == slot.affinity:
                    return pending
                first = first or pending
        return first

    def _fitting(self, need: Need) -> Iterator[Slot]:
        nodes, (device, tools) = self.nodes.values(), need
        if tools is None:
            for node in nodes:
                yield from node.devices(device)
            return
        found = {node: toolset(node.info, tools) for node in nodes if node.builders}
        if self._toolsets.get(need) not in found.values():  # It stays while any node has it.
            self._toolsets[need] = choose_toolset(device, tools, (node.info for node in nodes))
        # The nodes that don't time this device come first, which leaves the others more calm.
        for node in sorted(found, key=lambda node: node.info.count(device)):
            if found[node] == self._toolsets[need]:
                yield from node.builders


def _are_idle(slots: list[Slot]) -> bool:
    return not any(slot.runs and not slot.stalled for slot in slots)


def _is_open(slot: Slot) -> bool:
    return not slot.backoff_s and (not slot.node.exclusive or slot.node.is_denied)
