"""The interface of a strategy."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

from orchestrator.backends.base import Backend
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner
from orchestrator.search.base import Search, Tuner
from orchestrator.util.component import Component
from orchestrator.util.devices import Device
from orchestrator.util.keys import PACKAGE


@dataclass(frozen=True)
class SearchContext:
    problem: Problem
    device: Device
    backend: Backend
    tuner: Tuner

    def tune(self, *planners: Planner) -> Search:
        """Those that the back end can't follow stay out."""
        return self.tuner.search(
            self.problem, self.device, self.backend, *filter(self.admits, planners)
        )

    def admits(self, planner: Planner) -> bool:
        return not self.backend.unsupported_plan(self.problem, self.device, planner)


class Strategy(Component):
    @abstractmethod
    def planners(self, problem: Problem) -> list[Planner]:
        """One of each kind that it starts with. A back end must follow at least one."""

    @abstractmethod
    def search(self, context: SearchContext) -> Search:
        """This runs on the driver, so heavy work goes out as an errand."""

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).parent, PACKAGE / "planning"]
