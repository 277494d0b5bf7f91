"""The jobs that wait for one kind of slot."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from orchestrator.engine.jobs import Job
from orchestrator.util.devices import Device
from orchestrator.util.errors import Crash

_MEMORY = 0.9  # The weight of the earlier jobs in the mean of their seconds.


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


class JobQueue:
    """In the order of arrival, and by affinity."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[PendingJob, None] = OrderedDict()
        self._by_affinity: dict[str, deque[PendingJob]] = {}
        self.job_s = 0.0  # What its recent jobs have taken.
        self.total_s = 0.0  # What all of them have.

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[PendingJob]:
        return iter(self._jobs)

    def add(self, pending: PendingJob, first: bool = False) -> None:
        alike = self._by_affinity.setdefault(pending.affinity, deque())
        alike.insert(0 if first else len(alike), pending)
        self._jobs[pending] = None
        self._jobs.move_to_end(pending, last=not first)

    def remove(self, pending: PendingJob) -> None:
        del self._jobs[pending]
        (alike := self._by_affinity[pending.affinity]).remove(pending)
        if not alike:
            del self._by_affinity[pending.affinity]

    def next_for(self, node: str, affinity: str) -> PendingJob | None:
        jobs = chain(self._by_affinity.get(affinity, ()), self._jobs)
        return next((pending for pending in jobs if node not in pending.avoids), None)

    def has_run(self, seconds: float) -> None:
        self.job_s = _MEMORY * self.job_s + (1 - _MEMORY) * seconds if self.total_s else seconds
        self.total_s += seconds
