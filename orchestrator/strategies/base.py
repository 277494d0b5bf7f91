"""The interface of a strategy."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.base import Backend
from orchestrator.component import Component
from orchestrator.devices import Device
from orchestrator.keys import PACKAGE
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner
from orchestrator.tuning.base import Search, Tuner


@dataclass(frozen=True)
class Contest:
    problem: Problem
    device: Device
    backend: Backend
    tuner: Tuner

    def among(self, *planners: Planner) -> Search:
        return self.tuner.search(self.problem, self.device, self.backend, *planners)


class Strategy(Component):
    @abstractmethod
    def search(self, contest: Contest) -> Search:
        """This runs on the driver, so heavy work goes out as an errand."""

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).parent, PACKAGE / "planning"]
