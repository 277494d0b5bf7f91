"""The one loop: propose, observe, and propose again or name the winner."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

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
    # Further plans to show, as candidates' keys by name. An empty key stands for its own.
    pictures: dict[str, str] = field(default_factory=dict)


# Proposals that are timed side by side, together with the baseline.
Heat = list[Proposal]


@dataclass(frozen=True)
class Pricing:
    """Heats on any problems and without a baseline, whose times only inform a decision."""

    heats: list[tuple[Problem, Heat]]
    database: bool  # Whether the times are looked up in the database of costs, and kept there.
    brief: bool  # They are parts of a plan, of which there are many.


@dataclass(frozen=True)
class Errand:
    """Work for the cluster's CPUs. The reply is its value and milliseconds, or a failure."""

    work: Callable[[], Any]


Step = list[Heat] | Pricing | Errand
# Yields steps, is sent a trial for each of their proposals, and returns the winner.
# Where nothing ran, the winner is the trial whose failure stands for the point.
Search = Generator[Step, Any, Trial]


class Tuner(Component):
    @abstractmethod
    def search(
        self, problem: Problem, device: Device, backend: Backend, *planners: Planner
    ) -> Search:
        """Of several planners, the winner is the `preferred` of their best, timed side by side.

        This runs on the driver, so it should do no heavy work.
        """


def preferred(trials: Sequence[Trial]) -> Trial:
    """The first that ran, unless a later one is faster beyond the noise."""
    best = trials[0]
    for trial in trials[1:]:
        held, challenge = best.outcome, trial.outcome
        if isinstance(challenge, Timing) and (
            isinstance(held, Failure) or challenge.interval_us[1] < held.interval_us[0]
        ):
            best = trial
    return best
