"""What the cache keeps of searches."""

from dataclasses import dataclass, field

from orchestrator.kernels.common.space import Params
from orchestrator.search.base import Trial


@dataclass(frozen=True)
class TrialRecord:
    """One entry of a search's study."""

    planner: str  # Its key.
    params: Params  # As they were proposed.
    trial: Trial


@dataclass(frozen=True)
class Winner:
    labels: dict[str, str]  # Its device model, dtype and problem.
    sizes: dict[str, float]
    plan: str = ""
    params: Params = field(default_factory=dict)
    time_us: float = 0.0
    harness: str = ""  # The version that took the time. Another one's time is not trusted.
    dependencies_key: str = ""
