"""What goes into a measurement, and what comes out."""

import statistics
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from orchestrator.backends.base import Backend, Build
from orchestrator.component import Settings
from orchestrator.errors import Failure, Status
from orchestrator.planning.base import Plan


class MeasureSettings(Settings):
    precision: float = Field(gt=0, lt=1)
    min_samples: int = Field(ge=6)  # No fewer give a 95% interval for the median.
    min_time: float = Field(ge=0)
    max_time: float = Field(gt=0)
    l2: Literal["cold", "warm"]
    timer: Literal["auto", "events"]
    threads: int | None = Field(gt=0)
    seed: int = Field(ge=0, lt=2**63)


@dataclass(frozen=True)
class Contender:
    backend: Backend
    plan: Plan
    build: Build


@dataclass(frozen=True)
class Timing:
    samples_us: tuple[float, ...]
    interval_us: tuple[float, float]  # The median's 95% confidence interval.
    timer: str
    noisy: bool
    dropped: int  # Samples taken while the device was throttled or the launch showed.
    rel_error: float
    prepare_ms: float
    cut_short: bool = False  # It was a clear loser of a search, and got only a few samples.

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def ci_us(self) -> float:
        """How far the interval reaches from the median, on its longer side."""
        return max(abs(end - self.median_us) for end in self.interval_us)


@dataclass(frozen=True)
class Measurement:
    """Contenders that took turns on one device, in the order in which they were given."""

    id: str
    host: str
    taken_at: str
    outcomes: tuple[Timing | Failure, ...]
    seconds: float = 0.0  # That all of it took.

    @property
    def taints(self) -> bool:
        """A kernel that misbehaved may have corrupted its process's memory."""
        never_ran = Status.UNSUPPORTED, Status.COMPILE_ERROR
        return any(isinstance(o, Failure) and o.status not in never_ran for o in self.outcomes)
