"""MetaSchedule as a source of candidates. The driver holds this, and so it imports TVM late."""

from dataclasses import dataclass
from typing import Any

from orchestrator.backends.base import Breeder, Params, Specimen
from orchestrator.backends.tvm.kernels import expr
from orchestrator.devices import Device
from orchestrator.imports import with_tvm
from orchestrator.ops.base import Problem


@dataclass(frozen=True)
class MetaSchedule(Breeder):
    problem: Problem
    device: Device

    def opener(self) -> Params:
        return expr.completed({}, self.device)

    def describe(self, configs: list[Params]) -> list[Specimen | None]:
        return list(map(self._island(0).described, configs))

    def breed(self, timed: list[tuple[Specimen, float]], count: int, seed: int) -> list[Specimen]:
        return list(self._island(seed).breed(timed, count))

    def _island(self, seed: int) -> Any:
        return with_tvm(f"{__package__}.meta.island").Island(self.problem, self.device, seed)
