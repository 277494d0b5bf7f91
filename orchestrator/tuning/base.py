"""The one loop: propose, observe, and propose again or name the winner."""

from abc import abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field

from orchestrator.backends.base import Backend, Params
from orchestrator.component import Component
from orchestrator.devices import Device
from orchestrator.errors import Failure
from orchestrator.measure.records import Timing
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner


@dataclass(frozen=True)
class Proposal:
    planner: Planner
    params: Params  # The back end's heuristic fills in the rest.


@dataclass(frozen=True)
class Trial:
    """What became of a proposal. Fields of the stages that it didn't reach stay empty."""

    outcome: Timing | Failure
    baseline: Timing | Failure | None = None
    params: Params = field(default_factory=dict)
    plan: str = ""
    plan_stats: dict[str, float] = field(default_factory=dict)
    generate_ms: float = 0.0
    candidate_key: str = ""
    build_key: str = ""
    measurement_id: str = ""
    host: str = ""
    taken_at: str = ""


# Proposals that are timed side by side, together with the baseline.
Heat = list[Proposal]
# Yields a batch of heats, is sent a trial for each of their proposals, and returns the winner.
# Where nothing ran, the winner is the trial whose failure stands for the point.
Search = Generator[list[Heat], list[Trial], Trial]


class Tuner(Component):
    @abstractmethod
    def search(
        self, problem: Problem, device: Device, backend: Backend, planner: Planner
    ) -> Search:
        """This runs on the driver, so it should do no heavy work."""
