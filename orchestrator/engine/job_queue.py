"""The jobs that wait for one kind of slot."""

import asyncio
import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter
from typing import Any, NamedTuple

from orchestrator.engine.jobs import Job
from orchestrator.util.devices import Device
from orchestrator.util.errors import Crash

_MEMORY = 0.9  # The weight of the earlier jobs in the mean of their seconds.
_ARRIVALS = count()
_ORDER = attrgetter("rank", "arrival")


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
    rank: int = 0  # A lower one goes first.
    arrival: int = field(default_factory=_ARRIVALS.__next__)
    value: "asyncio.Future[Any | Crash]" = field(default_factory=asyncio.Future)
    losses: int = 0
    avoids: set[str] = field(default_factory=set)  # Nodes on which it met a fault of the machine.


class JobQueue:
    """By rank and then by arrival, so a job that comes back has its old place."""

    def __init__(self) -> None:
        self._jobs: list[PendingJob] = []
        self._by_affinity: dict[str, list[PendingJob]] = {}
        self.job_s = 0.0  # What its recent jobs have taken.
        self.total_s = 0.0  # What all of them have.

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[PendingJob]:
        return iter(self._jobs)

    def add(self, pending: PendingJob) -> None:
        for jobs in (self._jobs, self._by_affinity.setdefault(pending.affinity, [])):
            bisect.insort(jobs, pending, key=_ORDER)

    def remove(self, pending: PendingJob) -> None:
        for jobs in (self._jobs, self._by_affinity[pending.affinity]):
            del jobs[bisect.bisect_left(jobs, _ORDER(pending), key=_ORDER)]
        if not self._by_affinity[pending.affinity]:
            del self._by_affinity[pending.affinity]

    def next_for(self, node: str, affinity: str) -> PendingJob | None:
        jobs = chain(self._by_affinity.get(affinity, ()), self._jobs)
        return next((pending for pending in jobs if node not in pending.avoids), None)

    def has_run(self, seconds: float) -> None:
        self.job_s = _MEMORY * self.job_s + (1 - _MEMORY) * seconds if self.total_s else seconds
        self.total_s += seconds
