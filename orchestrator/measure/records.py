"""What goes into a measurement, and what comes out."""

import statistics
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from orchestrator.backends.base import Backend
from orchestrator.planning.planners import Plan
from orchestrator.runtime.build import Build
from orchestrator.util.component import Settings
from orchestrator.util.errors import Failure


class MeasureSettings(Settings):
    """The keys under `measure`."""

    precision: float = Field(gt=0, lt=1)
    min_samples: int = Field(default=9, ge=6)  # No fewer give a 95% interval for the median.
    min_time: float = Field(default=0.0, ge=0)
    max_time: float = Field(gt=0)
    l2: Literal["cold", "warm"] = "cold"
    timer: Literal["auto", "events"] = "auto"
    threads: int | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**63)


@dataclass(frozen=True)
class Runnable:
    """A build, with all that the harness needs to call it."""

    backend: Backend
    plan: Plan
    build: Build
    is_baseline: bool = False  # It is only compared with, so it is spared the hard inputs.


@dataclass(frozen=True)
class StandIn:
    """The configuration of a user's kernel that shows what a call of it does."""

    key: str  # The candidate's.
    runnable: Runnable | None  # None where there is a reference, once `updates` are known.
    updates: tuple[str, ...] | None = None  # The outputs that it has been found to read.


@dataclass(frozen=True)
class Timing:
    """The samples of a kernel that has passed the check."""

    samples_us: tuple[float, ...]
    interval_us: tuple[float, float]  # The median's 95% confidence interval.
    timer: str
    noisy: bool
    dropped: int  # Samples that were disturbed, or in which the launch showed.
    rel_error: float = 0.0
    prepare_ms: float = 0.0
    cut_short: bool = False  # It was a clear loser of a search, and got only a few samples.
    fewer_threads: int | None = None  # The CPU was busy, and only so many threads were free.

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def ci_us(self) -> float:
        """How far the interval reaches from the median, on its longer side."""
        return max(abs(end - self.median_us) for end in self.interval_us)


@dataclass(frozen=True)
class Untimed:
    """A kernel that has passed the check, and got too few undisturbed samples for a time."""

    cause: str
    rel_error: float = 0.0
    prepare_ms: float = 0.0


Outcome = Timing | Untimed | Failure


def is_disturbed(outcome: object) -> bool:
    """Whether an idle machine would have given another outcome."""
    return isinstance(outcome, Untimed) or bool(getattr(outcome, "fewer_threads", None))


def is_lasting(outcome: object) -> bool:
    """False if trying again might end differently. Only a lasting outcome is cached."""
    return not (is_disturbed(outcome) or (isinstance(outcome, Failure) and outcome.transient))


@dataclass(frozen=True)
class Measurement:
    """Kernels that took turns on one device, in the order in which they were given."""

    id: str
    host: str
    taken_at: str
    outcomes: tuple[Outcome, ...]
    seconds: float = 0.0  # That all of it took.
    updates: tuple[str, ...] = ()  # As in `StandIn`.
    # A kernel that misbehaved may have corrupted the memory of its process, which must now end.
    taints: Annotated[bool, Field(exclude=True)] = False
