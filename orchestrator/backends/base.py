"""The interface of a back end, and the records that pass between its steps."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator.component import Component
from orchestrator.devices import Device
from orchestrator.keys import digest
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Plan, Planner

Params = dict[str, int | float | str]
Call = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way of solving a problem, as source."""

    backend: "Backend"
    plan: Plan
    source: str
    params: Params
    arch: str
    toolchain: dict[str, str]  # Compilers' versions and flags.

    @functools.cached_property
    def build_key(self) -> str:
        return digest(self.backend, self.source, self.params, self.arch, self.toolchain)

    @property
    def key(self) -> str:
        return digest(self.build_key, self.plan)


@dataclass(frozen=True)
class Launch:
    kernel: str
    args: tuple[str, ...]  # Names of buffers.
    grid: tuple[int, int, int] | None = None  # A CPU kernel has no grid and no block.
    block: tuple[int, int, int] | None = None
    dynamic_shared_bytes: int = 0


@dataclass(frozen=True)
class Manifest:
    binary: str = ""  # The file to load.
    launches: tuple[Launch, ...] = ()  # One call runs these in order.
    # For each kernel: registers, spills and shared memory.
    resources: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Build:
    """All that passes from compile to measure."""

    manifest: Manifest = Manifest()
    files: dict[str, bytes] = field(default_factory=dict)


class Backend(Component):
    """Its steps run in processes of their own, which may be on different nodes.

    A step reports a failure by raising; `StageError` sets the status. Import compilers and
    runtimes inside the steps, because the driver loads this class too.
    """

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        """Why this problem can't run on this device, if it can't."""
        return None

    def shortlist(self, problem: Problem, device: Device) -> list[Params]:
        """Changes to the heuristic's parameters that are worth trying."""
        return []

    @abstractmethod
    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        """Plan and write a kernel. A heuristic chooses whatever `params` leaves open."""

    @abstractmethod
    def compile(self, candidate: Candidate) -> Build:
        """Needs no device."""

    def import_runtime(self, device: Device) -> None:
        """Do the slow imports of `prepare`, so that they don't count as a kernel's set-up."""

    @abstractmethod
    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        """Load the build on the device, untimed, and return what is timed.

        `buffers` holds the op's inputs, the plan's tables and the output "O", all aligned to 64
        bytes. Nothing may be computed here from an input that the op doesn't declare static.
        """
