"""A sweep's points, one by one, so that a large sweep starts as soon as a small one.

A sampler gives requests, and each gets its number and its device.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Protocol

from orchestrator.backends.template.backend import Template
from orchestrator.engine.executor import ClusterSettings, Executor
from orchestrator.engine.placement import choose_device, most_memory
from orchestrator.engine.point import Options, Point, Request
from orchestrator.engine.result import Row
from orchestrator.executors.local import LocalExecutor
from orchestrator.executors.ray.executor import RayExecutor
from orchestrator.sweeps.axes import Job, Space
from orchestrator.sweeps.settings import SpaceSettings, SweepSettings
from orchestrator.tracking import contents
from orchestrator.util import working_dir
from orchestrator.util.component import Component
from orchestrator.util.devices import Device
from orchestrator.util.keys import digest
from orchestrator.util.user_modules import UserModule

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

    def is_point(self, job: Job) -> bool:
        """As `request` would say, but without making the request."""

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

    def skip(self, count: int) -> Iterator[Job]:
        """The jobs of the next so many points, whose requests are left for later."""
        end = self.taken + count
        while self.taken < end and not self.exhausted and (job := self._next()) is not None:
            if self.factory.is_point(job):
                self.taken += 1
                yield job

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


class SweepPoints:
    """The points that are known so far, and the executor whose devices they are on."""

    def __init__(
        self,
        sampler: GridSampler,
        head: list[Request],
        settings: ClusterSettings,
        stack: ExitStack,
        warn: Callable[[str], None],
        environment: dict[str, str],
    ) -> None:
        """`head` are the requests that the sampler has given so far. `stack` ends the executor."""
        self.sampler, self._warn = sampler, warn
        self.is_whole = sampler.exhausted and not sampler.adapts  # The head is all there is.
        samples = sampler.samples()
        known = [*head, *(request for request, _ in samples)]
        wants_gpus = any(request.options.device in ("auto", "cuda") for request in known)
        self.executor: Executor
        if settings.kind == "none":
            code = {module.file for module in _user_modules(known) if module.file}
            self.executor = local = LocalExecutor(settings.cpus, wants_gpus, environment, code)
            stack.callback(local.release)
        else:
            pack = partial(_pack, known, warn)
            self.executor = RayExecutor(settings, pack, wants_gpus, stack, warn, environment)
        self._nodes = self.executor.nodes  # Later ones would make the choice depend on the moment.
        self._devices: dict[object, tuple[Device, int | None]] = {}
        self._count = 0
        self._skipped: deque[tuple[int, Job]] = deque()  # With their numbers.
        self.head = list(map(self._point, head))
        for request in (request for request, wanted in samples if wanted):
            self._placed(request.options)

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(device for device, _ in self._devices.values()))

    @functools.cached_property
    def key(self) -> str:
        """The same for the same sweep. A large one's later points are left to MLflow's runs."""
        marks = [contents.point_mark(point.key, contents.identity(point)) for point in self.head]
        return digest(marks, None if self.is_whole else (self.axes, self.sampler.rules))

    @functools.cached_property
    def axes(self) -> dict[str, list[str]]:
        return contents.axes_of(self.head) if self.is_whole else self.sampler.space.swept_values()

    def more(self) -> Iterator[Point | None]:
        """As `GridSampler.more`, after the head."""
        return (self._point(request) if request else None for request in self.sampler.more())

    def skip_to(self, index: int) -> None:
        """`more` goes on at this point, and `skipped` has those before it."""
        for job in self.sampler.skip(index - self._count):
            self._skipped.append((self._count, job))
            self._count += 1

    def skipped(self) -> Iterator[Point]:
        while self._skipped:
            index, job = self._skipped.popleft()
            request = self.sampler.factory.request(job)
            assert request
            yield Point(index, request, *self._placed(request.options))

    def _point(self, request: Request) -> Point:
        self._count += 1
        return Point(self._count - 1, request, *self._placed(request.options))

    def _placed(self, options: Options) -> tuple[Device, int | None]:
        asked = options.device, options.device_model, options.rocm_arch, options.measure.threads
        if asked not in self._devices:
            device = choose_device(options, self._nodes, self._warn)
            self._devices[asked] = device, most_memory(device, self._nodes)
        return self._devices[asked]


def _pack(requests: list[Request], warn: Callable[[str], None], into: Path) -> None:
    templates = dict.fromkeys(r.backend for r in requests if isinstance(r.backend, Template))
    paths = {path: needed for backend in templates for path, needed in backend.paths().items()}
    working_dir.pack(into, {module.name for module in _user_modules(requests)}, paths, warn)


def _user_modules(requests: list[Request]) -> set[UserModule]:
    components = (
        c for r in requests for c in (r.op, r.backend, r.plan, r.tuning, *r.masks.values())
    )
    return {module for c in components for part in _parts(c) for module in part.user_modules()}


def _parts(component: Component) -> Iterator[Component]:
    yield component
    for _, value in component:
        if isinstance(value, Component):
            yield from _parts(value)
