"""The interface of a back end, and the records that pass between its steps."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from orchestrator.backends import scalars
from orchestrator.backends.dependencies import Dependencies
from orchestrator.component import Component
from orchestrator.devices import Device
from orchestrator.errors import StageError, Status
from orchestrator.keys import digest
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Plan, Planner

Value = bool | int | float | str
Params = dict[str, Value]
Call = Callable[[], object]
SUMMARY_FILE = "summary.json"  # Every handover has one.


def in_order(calls: Sequence[Call]) -> Call:
    def call() -> None:
        for one in calls:
            one()

    return calls[0] if len(calls) == 1 else call


@dataclass(frozen=True)
class Returning:
    """A library's call that allocates its own output. Copying that to "O" is not its work."""

    call: Callable[[], Any]  # Returns an array, or a list of its matrices.

    def __call__(self) -> object:
        return self.call()

    def copied_into(self, output: Array) -> Call:
        def call() -> None:
            value = self.call()
            for at, part in enumerate(value) if isinstance(value, list) else [(..., value)]:
                output[at] = part.reshape(output[at].shape)

        return call


@dataclass(frozen=True)
class OwnWorkspace:
    """A call whose back end has allocated its workspace, because only the kernel knows the size."""

    call: Call
    verify_guards: Callable[[], None]  # Raises if the kernel has written outside of it.

    def __call__(self) -> object:
        return self.call()


@dataclass(frozen=True)
class Space:
    """Each parameter's values in order, and which of their combinations make sense."""

    axes: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    allows: Callable[[Any], bool] = lambda params: True

    def __iter__(self) -> Iterator[Params]:
        combinations = itertools.product(*self.axes.values()) if self.axes else ()
        configs = (dict(zip(self.axes, values, strict=True)) for values in combinations)
        return filter(self.allows, configs)

    def spread(self) -> list[Params]:
        """A dozen from all over it but its first, where nothing says which are good."""
        configs = list(self)[1:]
        count = min(12, len(configs))
        return [configs[(2 * index + 1) * len(configs) // (2 * count)] for index in range(count)]


@dataclass(frozen=True)
class Span:
    """A buffer inside the workspace, in bytes. Spans may lie inside each other."""

    start: int
    size: int


@dataclass(frozen=True)
class Step:
    part: str
    args: dict[str, str]  # Buffers, where their names differ from the kernel's for them.
    once: bool = False  # It prepares a static operand, and is not part of a call.


@dataclass(frozen=True)
class Assembly:
    """Kernels that are compiled one by one, so that other candidates can share them."""

    parts: dict[str, "Candidate"]
    steps: tuple[Step, ...]
    workspace: dict[str, Span]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way of solving a problem, as source or as an assembly."""

    backend: "Backend"
    plan: Plan
    source: str
    params: Params
    arch: str
    toolchain: dict[str, str]  # Compilers' versions and flags.
    assembly: Assembly | None = None
    recipe: Any = None  # Whatever else the back end needs to compile the source.
    dependencies: Dependencies | None = None

    @functools.cached_property
    def build_key(self) -> str:
        code = self.assembly or self.source
        how = self.params, self.arch, self.toolchain, self.recipe
        return digest(self.backend, code, *how, self.dependencies)

    @property
    def key(self) -> str:
        return digest(self.build_key, self.plan)

    def require_toolchain(self, here: dict[str, str]) -> None:
        """Its key names the compilers of the node that generated it."""
        if here != self.toolchain:
            message = f"the nodes' compilers differ: {self.toolchain} and {here}"
            raise StageError(Status.COMPILE_ERROR, message, transient=True)


@dataclass(frozen=True)
class Launch:
    kernel: str
    args: tuple[str, ...]  # Names of buffers and of scalars.
    grid: tuple[int, int, int] | None = None  # A CPU kernel has no grid and no block.
    block: tuple[int, int, int] | None = None
    dynamic_shared_bytes: int = 0
    binary: str = ""  # The file that has the kernel, if not the manifest's.
    # One of `scalars.TYPES` and a value, as text because JSON has no infinity.
    scalars: dict[str, tuple[str, str]] = field(default_factory=dict)
    shapes: tuple[tuple[int, ...], ...] = ()  # Of the arguments, where the kernel checks them.

    def slot(self, name: str) -> int:
        """A scalar as 64 bits, of which a narrow one takes the lowest."""
        kind, text = self.scalars[name]
        return scalars.bits(kind, scalars.parsed(kind, text))


@dataclass(frozen=True)
class Manifest:
    binary: str = ""  # The file to load.
    launches: tuple[Launch, ...] = ()  # One call runs these in order.
    # For each kernel: registers, spills and shared memory.
    resources: dict[str, dict[str, int]] = field(default_factory=dict)
    setup: tuple[Launch, ...] = ()  # These run once, before the first call.
    workspace: dict[str, Span] = field(default_factory=dict)
    compile_ms: float = 0.0


@dataclass(frozen=True)
class Build:
    """All that passes from compile to measure."""

    manifest: Manifest = Manifest()
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Runtime:
    """How a build is called without its back end, by `orchestrator.load` and in an export."""

    kind: Literal["cubin", "tvm", "template", "interpreter"]
    command: tuple[str, ...] = ()  # A template's compiler and arguments.
    includes: tuple[str, ...] = ()  # The folders of its headers.


# The builds of a point's candidates, each with its microseconds, which are infinite for a failure.
Tried = Iterable[tuple[Build, float]]


@dataclass(frozen=True)
class Specimen:
    """A schedule as a cost model sees it."""

    params: Params
    features: NDArray[np.float32]
    score: float = 0.0  # The model's guess. Higher is faster.


class Breeder(ABC):
    """Proposes schedules that resemble the fastest so far. It travels to the cluster's CPUs."""

    @abstractmethod
    def opener(self) -> Params:
        """The schedule to start with."""

    @abstractmethod
    def describe(self, configs: list[Params]) -> list[Specimen | None]:
        """Their parameters may come back in another spelling. None for one that it can't vary."""

    @abstractmethod
    def breed(self, timed: list[tuple[Specimen, float]], count: int, seed: int) -> list[Specimen]:
        """Up to `count` new ones, from those with their microseconds, infinite for a failure."""


class Backend(Component):
    """Its steps run in processes of their own, which may be on different nodes.

    A step reports a failure by raising; `StageError` sets the status. Import compilers and
    runtimes inside the steps, because the driver loads this class too.
    """

    def files(self) -> list[Path]:
        return [*super().files(), *sorted(Path(__file__).parent.glob("*.py"))]

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        """Why this problem can't run on this device, if it can't."""
        return None

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        """The same for one way of covering a problem that it supports."""
        return None

    def solves(self, problem: Problem, device: Device) -> Problem:
        """What its output is checked against. A dense baseline may ignore the mask."""
        return problem

    def note(self, problem: Problem, device: Device) -> str | None:
        """What a reader of its times must know."""
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        """All that a search may try. Like the short list, it is asked for on the driver."""
        return Space()

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        """Changes to the heuristic's parameters that are worth trying."""
        return []

    def breeder(self, problem: Problem, device: Device) -> "Breeder | None":
        """Its way to schedules that no list could hold, if it has one for this problem."""
        return None

    @abstractmethod
    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        """Plan and write a kernel. A heuristic chooses whatever `params` leaves open."""

    def tools(self, device: Device) -> tuple[str, ...]:
        """The keys of `Machine.tools` that it builds with. Its builders all agree in these."""
        return ()

    def paths(self) -> dict[Path, bool]:
        """The files and folders of the driver that its steps read, and whether each must travel.

        Nodes may have the others themselves. On a node, `parcel.located` finds each.
        """
        return {}

    def import_compiler(self, arch: str) -> None:
        """Do the slow imports of `compile`, so that they don't count as a kernel's build."""

    @abstractmethod
    def compile(self, candidate: Candidate) -> Build:
        """Needs no device. Of an assembly, it is given each part."""

    def handover(
        self, problem: Problem, build: Build, time_us: float | None, tried: Tried
    ) -> dict[str, bytes]:
        """Files for taking a point's kernel elsewhere, which its results' folder gets too.

        They replace the build's of the same name. This runs on the driver.
        """
        return {}

    def runtime(self, device: Device) -> Runtime | None:
        """None where its builds can't be taken along, as with a call of a library."""
        return None

    def import_runtime(self, device: Device) -> None:
        """Do the slow imports of `prepare`, so that they don't count as a kernel's set-up."""

    @abstractmethod
    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        """Load the build on the device, untimed, and return what is timed.

        `buffers` holds the op's inputs, the plan's tables, the workspace's spans and the output
        "O", all aligned to 64 bytes. Nothing may be computed here from an input that the op
        doesn't declare static.
        """
