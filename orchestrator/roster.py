"""A sweep's points: each request gets its number and its device."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from orchestrator import parcel
from orchestrator.cluster.cluster import Cluster, ClusterSettings
from orchestrator.cluster.placement import choose_device, most_memory
from orchestrator.component import Component
from orchestrator.devices import Device
from orchestrator.keys import digest
from orchestrator.point import Options, Point, Request
from orchestrator.space.agenda import Agenda
from orchestrator.tracking import contents


class Roster:
    def __init__(
        self,
        agenda: Agenda,
        head: list[Request],
        settings: ClusterSettings,
        stack: ExitStack,
        warn: Callable[[str], None],
        environment: dict[str, str],
    ) -> None:
        """`head` are the requests that the agenda has given so far. `stack` gets Ray."""
        self.agenda, self._warn = agenda, warn
        self.is_whole = agenda.exhausted and not agenda.adapts  # The head is all there is.
        samples = agenda.samples()
        known = [*head, *(request for request, _ in samples)]
        wants_gpus = any(request.options.device in ("auto", "cuda") for request in known)
        pack = partial(_pack, known, warn)
        self.cluster = Cluster(settings, pack, wants_gpus, stack, warn, environment)
        self._nodes = self.cluster.nodes  # Later ones would make the choice depend on the moment.
        self._devices: dict[object, tuple[Device, int | None]] = {}
        self._count = 0
        self.head = list(map(self._point, head))
        for request in (request for request, wanted in samples if wanted):
            self._placed(request.options)

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(device for device, _ in self._devices.values()))

    @functools.cached_property
    def key(self) -> str:
        """The same for the same sweep. A large one's later points are left to MLflow's runs."""
        marks = list(map(contents.point_mark, self.head))
        return digest(marks, None if self.is_whole else (self.axes, self.agenda.rules))

    @functools.cached_property
    def axes(self) -> dict[str, list[str]]:
        return contents.axes_of(self.head) if self.is_whole else self.agenda.space.swept_values()

    def more(self) -> Iterator[Point | None]:
        """As `Agenda.more`, after the head."""
        return (self._point(request) if request else None for request in self.agenda.more())

    def _point(self, request: Request) -> Point:
        self._count += 1
        return Point(self._count - 1, request, *self._placed(request.options))

    def _placed(self, options: Options) -> tuple[Device, int | None]:
        wish = options.device, options.device_model, options.rocm_arch, options.measure.threads
        if wish not in self._devices:
            device = choose_device(options, self._nodes, self._warn)
            self._devices[wish] = device, most_memory(device, self._nodes)
        return self._devices[wish]


def _pack(requests: list[Request], warn: Callable[[str], None], into: Path) -> None:
    components = [
        part
        for r in requests
        for component in (r.op, r.backend, r.plan, r.tuning, *r.masks.values())
        for part in _parts(component)
    ]
    backends = dict.fromkeys(r.backend for r in requests)  # Each walks its headers for its paths.
    paths = {path: needed for backend in backends for path, needed in backend.paths().items()}
    modules = {module.name for part in components for module in part.user_modules()}
    parcel.pack(into, modules, paths, warn)


def _parts(component: Component) -> Iterator[Component]:
    yield component
    for _, value in component:
        if isinstance(value, Component):
            yield from _parts(value)
