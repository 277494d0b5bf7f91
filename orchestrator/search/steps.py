"""What a search asks the engine for, and the trials that it gets back."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.kernels.common.space import Params
from orchestrator.measure.records import Outcome, Timing, is_lasting
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Planner
from orchestrator.util.errors import Failure
from orchestrator.util.keys import digest


@dataclass(frozen=True)
class Proposal:
    """A plan and parameters that a search wants tried."""

    planner: Planner
    params: Params  # The back end's heuristic fills in the rest.


@dataclass(frozen=True)
class Trial:
    """What became of a proposal. Fields of the stages that it didn't reach stay empty."""

    outcome: Outcome
    baseline: Outcome | None = None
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
    screened: bool = False  # Its time is a short one, taken alone, that only guides a search.
    seconds: float = 0.0  # Its share of a search's time.
    dependencies_key: str = ""  # Of the files that its compiler read, where they are known.
    updates: tuple[str, ...] = ()  # The outputs that a user's kernel has been found to read.

    @property
    def us(self) -> float:
        """Infinite without a time."""
        return self.outcome.median_us if isinstance(self.outcome, Timing) else math.inf

    @property
    def passed(self) -> bool:
        """Whether it has passed the check, with or without a time."""
        return not isinstance(self.outcome, Failure)

    @property
    def fewer_threads(self) -> int | None:
        """That it was timed on, if its CPU was busy."""
        return self.outcome.fewer_threads if isinstance(self.outcome, Timing) else None

    @property
    def is_lasting(self) -> bool:
        """False if trying again might end differently."""
        return all(map(is_lasting, (self.outcome, self.baseline)))

    @property
    def identity(self) -> str:
        """The same for all trials of one candidate."""
        return self.candidate_key or digest(self.plan, self.params, self.outcome)


class Attempt(NamedTuple):
    """A proposal with its trial."""

    proposal: Proposal
    trial: Trial


# Proposals that are timed side by side, together with the baseline.
Comparison = list[Proposal]


@dataclass(frozen=True)
class CostQuery:
    """Comparisons on any problems and without a baseline, whose times only inform a decision."""

    comparisons: list[tuple[Problem, Comparison]]
    database: bool  # Whether the times are looked up in the database of costs, and kept there.
    brief: bool  # They are parts of a plan, of which there are many.


@dataclass(frozen=True)
class CpuJobs:
    """Work for the builders. The reply has each one's value and milliseconds, or its failure."""

    works: Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class Screening:
    """Proposals that are checked, then timed briefly and alone. The reply is their attempts."""

    proposals: list[Proposal]
    study: str = ""  # Where they are looked up first, and then written down.
    # So many may still be under way at the reply. They come with a later screening's.
    lag: int = 0


@dataclass(frozen=True)
class HistoryQuery:
    """Asks what earlier searches have left. The reply is `PastSearches`."""

    study: str
    planners: Sequence[Planner]


@dataclass(frozen=True)
class PastSearches:
    """What a search can start from."""

    earlier: list[Attempt]  # The study, in order.
    nearest: Proposal | None  # The winner on the most similar problem and device.
    builders: int  # So many candidates can compile at once.


Step = list[Comparison] | Screening | HistoryQuery | CostQuery | CpuJobs
# Yields steps, is sent their replies (of comparisons, a trial for each proposal), and
# returns the winner.
# Where nothing ran, the winner is the trial whose failure stands for the point.
Search = Generator[Step, Any, Trial]
