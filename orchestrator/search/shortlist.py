from pydantic import Field

from orchestrator.backends.base import Backend
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner
from orchestrator.search.base import Proposal, Screening, Search, Tuner
from orchestrator.search.final import final
from orchestrator.search.heuristic import Heuristic
from orchestrator.util.devices import Device


class Shortlist(Tuner):
    """The heuristic's kernel and the back end's short list, then a final among the fastest."""

    finalists: int = Field(ge=2)

    def search(
        self, problem: Problem, device: Device, backend: Backend, *planners: Planner
    ) -> Search:
        proposals = [
            Proposal(planner, params)
            for planner in planners
            for params in ({}, *backend.shortlist(problem, device, planner))
        ]
        if len(proposals) == len(planners):
            return (yield from Heuristic().search(problem, device, backend, *planners))
        return (yield from final((yield Screening(proposals)), planners, self.finalists))
