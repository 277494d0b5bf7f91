"""The end of a point's search, as the cache keeps it."""

from dataclasses import dataclass

from orchestrator.backends.base import Backend
from orchestrator.backends.compiler import Compiler
from orchestrator.measure.records import Timing, is_lasting
from orchestrator.measure.roofline import Roofline
from orchestrator.search.base import Trial
from orchestrator.util.errors import Failure, Status
from orchestrator.util.keys import digest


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
