"""The interface of a back end, and the records that pass between its steps."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, final

from orchestrator.backends.dependencies import Dependencies
from orchestrator.kernels.common.program import Step
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Compressed, FinerTiles, Plan, Planner
from orchestrator.runtime.build import Build, Span
from orchestrator.runtime.launcher import Call
from orchestrator.util.component import Component
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status
from orchestrator.util.keys import digest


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

    @functools.cached_property
    def key(self) -> str:
        return digest(self.build_key, self.plan)

    def require_toolchain(self, here: dict[str, str]) -> None:
        """Its key names the compilers of the node that generated it."""
        if here != self.toolchain:
            message = f"the nodes' compilers differ: {self.toolchain} and {here}"
            raise StageError(Status.COMPILE_ERROR, message, transient=True)


class Backend(Component):
    """Turns a problem into source, source into a build, and a build into a call.

    These steps run in processes of their own, which may be on different nodes.
    A step reports a failure by raising; `StageError` sets the status. Import compilers and
    runtimes inside the steps, because the driver loads this class too.
    """

    imports: ClassVar[tuple[str, ...]] = ()  # Modules of `prepare` that are slow to import.
    plans_on_device: ClassVar[bool] = False  # Whether its attention takes `plan=device`.
    # Those that only some back ends know. It is never asked about the others of them.
    further_plans: ClassVar[tuple[type[Planner], ...]] = ()

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        """Why this problem can't run on this device, if it can't."""
        return None

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        """The same for one way of covering a problem that it supports."""
        return None

    @final
    def refusal(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        """Why it won't be given this plan: for a reason of the plan's, or one of its own."""
        if isinstance(planner, Compressed | FinerTiles) and type(planner) not in self.further_plans:
            return f"backend {type(self).__name__.lower()} has no plan {planner.name}"
        return planner.unsuited(problem) or self.unsupported_plan(problem, device, planner)

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        """All that a search may try. Like the short list, it is asked for on the driver."""
        return Space()

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        """Changes to the heuristic's parameters that are worth trying."""
        return []

    @abstractmethod
    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        """Plan and write a kernel. A heuristic chooses whatever `params` leaves open."""

    def generator(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Callable[[], Candidate]:
        """What a builder calls to generate it. It is made on the driver, with the user's data."""
        return functools.partial(self.generate, problem, device, planner, params)

    @abstractmethod
    def compile(self, candidate: Candidate) -> Build:
        """Needs no device. Of an assembly, it is given each part."""

    @abstractmethod
    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        """Load the build on the device, untimed, and return what is timed.

        `buffers` holds the op's operands, the plan's tables and the workspace's spans, all aligned
        to 64 bytes. Nothing may be computed here from an input that is not static.
        """
