"""What a search is: it proposes, observes trials, and proposes again or gives its verdict."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.backends.base import Backend
from orchestrator.backends.compiler import Compiler
from orchestrator.kernels.common.space import Params
from orchestrator.measure.records import Timing, Untimed, is_lasting
from orchestrator.measure.roofline import Roofline
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Planner
from orchestrator.search.steps import Attempt, Search, Trial
from orchestrator.util.component import Component
from orchestrator.util.devices import Device
from orchestrator.util.errors import Failure, Status
from orchestrator.util.keys import digest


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
        return not self.backend.refusal(self.problem, self.device, planner)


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


def usual_threads(trials: Iterable[Trial]) -> int | None:
    """The commonest `fewer_threads` among those that have a time."""
    counts = Counter(trial.fewer_threads for trial in trials if trial.us < math.inf)
    return max(counts, key=counts.__getitem__, default=None)


def comparable(attempts: Sequence[Attempt]) -> list[Attempt]:
    """What a model may learn from: the failures, and the times on the commonest thread count."""
    threads = usual_threads(attempt.trial for attempt in attempts)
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
    stand_in: Params | None = None  # The configuration that stood in for a reference.
    baseline_name: str | None = None  # Of the fastest, where there were several.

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
