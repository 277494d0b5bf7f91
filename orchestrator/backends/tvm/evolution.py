"""MetaSchedule as a source of candidates. The driver holds this, and so it imports TVM late."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.backends.tvm import expr
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Problem
from orchestrator.util.devices import Device
from orchestrator.util.imports import with_tvm


@dataclass(frozen=True)
class Individual:
    """A schedule as the cost model sees it."""

    params: Params
    features: NDArray[np.float32]
    score: float = 0.0  # The model's guess. Higher is faster.


@dataclass(frozen=True)
class MetaSchedule:
    """Proposes schedules that resemble the fastest so far. It travels to the builders."""

    problem: Problem
    device: Device

    def initial(self) -> Params:
        """The schedule to start with."""
        return expr.completed({}, self.device)

    def describe(self, configs: list[Params]) -> list[Individual | None]:
        """Their parameters may come back in another spelling. None for one that it can't vary."""
        return list(map(self._population(0).described, configs))

    def evolve(
        self, timed: list[tuple[Individual, float]], count: int, seed: int
    ) -> list[Individual]:
        """Up to `count` new ones, from those with their microseconds, infinite for a failure."""
        return list(self._population(seed).evolve(timed, count))

    def _population(self, seed: int) -> Any:
        return with_tvm(f"{__package__}.meta.population").Population(
            self.problem, self.device, seed
        )
