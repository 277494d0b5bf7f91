"""Gives a sweep's requests one by one, so that a large sweep starts as soon as a small one."""

import itertools
from collections.abc import Iterator
from typing import Protocol

from orchestrator.engine.point import Request
from orchestrator.engine.result import Row
from orchestrator.sweeps.axes import Job, Space
from orchestrator.sweeps.settings import SpaceSettings, SweepSettings

# So many are checked before anything runs. They also stand for the sweep in its key.
HEAD = 128


class RequestFactory(Protocol):
    """Turns jobs into validated requests."""

    left_out: int  # By constraints, so far.

    @property
    def settings(self) -> SweepSettings:
        """Known once there has been a request."""

    def request(self, job: Job) -> Request | None:
        """None for a job that is no point of the sweep."""

    def sample(self, job: Job) -> Request | None:
        """The same, for a look ahead."""

    def is_wanted(self, job: Job) -> bool:
        """By the constraints."""

    def report(self) -> None:
        """Say what was passed over."""


class GridSampler:
    """Every job of the space in turn."""

    adapts = False  # Whether later points depend on the results of earlier ones.

    def __init__(self, space: Space, factory: RequestFactory, settings: SpaceSettings) -> None:
        self.space, self.factory, self.settings = space, factory, settings
        self._jobs = iter(space)
        self.taken = 0
        self.exhausted = False

    @property
    def most(self) -> int:
        """A bound on the number of points."""
        return self.taken if self.exhausted else self.space.size

    @property
    def rules(self) -> object:
        """What decides its points, beside the axes' values."""
        return self.settings.model_dump(include={"zip", "where"})

    def more(self) -> Iterator[Request | None]:
        """All that can be known by now, with a None for each job that is passed over."""
        while not self.exhausted and (job := self._next()) is not None:
            request = self.factory.request(job)
            self._made(request)
            self.taken += request is not None
            yield request
        if self.exhausted:
            self.factory.report()

    def head(self) -> list[Request]:
        return list(itertools.islice(filter(None, self.more()), HEAD + 1))

    def samples(self) -> list[tuple[Request, bool]]:
        """They show most bad input at once, and what code the sweep will need.

        Each comes with whether the constraints want it.
        """
        jobs, factory = () if self.exhausted else self.space.samples(), self.factory
        return [
            (request, factory.is_wanted(job)) for job in jobs if (request := factory.sample(job))
        ]

    def tell(self, row: Row) -> None:
        """A point's result."""

    def best(self) -> Row | None:
        return None

    def _next(self) -> Job | None:
        job = next(self._jobs, None)
        self.exhausted = job is None
        return job

    def _made(self, request: Request | None) -> None:
        """What has become of the last job."""
