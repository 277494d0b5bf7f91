"""What a search is: it proposes, observes trials, and proposes again or gives its verdict."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.backends.base import Backend
from orchestrator.backends.compiler import Compiler
from orchestrator.kernels.common.space import Params
from orchestrator.measure.records import Outcome, Timing, Untimed, is_lasting
from orchestrator.measure.roofline import Roofline
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Planner
from orchestrator.util.component import Component
from orchestrator.util.devices import Device
from orchestrator.util.errors import Failure, Status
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


@dataclass(frozen=True)
class SearchContext:
    """What a search is for, and the tuner that it runs on each plan."""

    problem: Problem
    device: Device
    backend: Backend
    tuner: "Tuner"

    def tune(self, *planners: Planner) -> Search:
        """Those that the back end can't follow stay out."""
        return self.tuner.search(self, *filter(self.admits, planners))

    def admits(self, planner: Planner) -> bool:
        return not self.backend.unsupported_plan(self.problem, self.device, planner)


class Tuner(Component):
    """A value of the key `tuning`: a search over a kernel's parameters."""

    def unsupported(self, context: SearchContext) -> str | None:
        return None

    @abstractmethod
    def search(self, context: SearchContext, *planners: Planner) -> Search:
        """Of several planners, the winner is the `preferred` of their best, timed side by side.

        This runs on the driver, so heavy work goes out as `CpuJobs`.
        """


class Strategy(Component):
    """A value of the key `plan` that takes a search: it decides which planners compete."""

    reads = ("planning",)

    @abstractmethod
    def planners(self, problem: Problem) -> list[Planner]:
        """One of each kind that it starts with. A back end must follow at least one."""

    @abstractmethod
    def search(self, context: SearchContext) -> Search: ...


def distinct(trials: Sequence[Trial]) -> int:
    """How many candidates they are."""
    return len({trial.identity for trial in trials})


def comparable(attempts: Sequence[Attempt]) -> list[Attempt]:
    """What a model may learn from: the failures, and the times on the commonest thread count."""
    counts = Counter(trial.fewer_threads for _, trial in attempts if trial.us < math.inf)
    threads = max(counts, key=counts.__getitem__, default=None)
    return [
        attempt
        for attempt in attempts
        if not isinstance(attempt.trial.outcome, Untimed)
        if not attempt.trial.passed or attempt.trial.fewer_threads == threads
    ]


def preferred(trials: Sequence[Trial]) -> Trial:
    """The first that passed, unless a later one is faster beyond the noise."""
    best = next((trial for trial in trials if trial.passed), trials[0])
    for trial in trials[1:]:
        held, other = best.outcome, trial.outcome
        if isinstance(other, Timing) and (
            not isinstance(held, Timing) or other.interval_us[1] < held.interval_us[0]
        ):
            best = trial
    return best


@dataclass(frozen=True)
class Verdict:
    """The end of a point's search."""

    winner: Trial
    trials: tuple[Trial, ...] = ()
    roofline: Roofline | Failure | None = None
    disturbed: bool = False  # A busy device left one of its timings fewer threads, or no time.

    @property
    def id(self) -> str:
        """Differs between two measurements of one point."""
        return self.winner.measurement_id or digest(self.winner.outcome)

    @property
    def lasting(self) -> bool:
        """False if trying again might end differently."""
        trials_last = all(trial.is_lasting for trial in (self.winner, *self.trials))
        return trials_last and is_lasting(self.roofline) and not self.disturbed

    @property
    def is_noisy(self) -> bool:
        sides = self.winner.outcome, self.winner.baseline
        return any(isinstance(side, Timing) and side.noisy for side in sides)

    @property
    def failure(self) -> Failure | None:
        kernel, baseline = self.winner.outcome, self.winner.baseline
        if isinstance(kernel, Failure):
            return kernel
        # A sparse problem can fit where its dense twin doesn't. Its time is still worth having.
        if isinstance(baseline, Failure) and baseline.status is not Status.OUT_OF_MEMORY:
            return baseline
        return None

    def is_portable(self, backend: Backend) -> bool:
        """Whether it has a checked kernel that can be loaded and exported."""
        return isinstance(backend, Compiler) and self.winner.passed
