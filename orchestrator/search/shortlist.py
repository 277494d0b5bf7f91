"""`tuning=none` and `tuning=partial`: the kernels that a back end itself proposes."""

from pydantic import Field

from orchestrator.planning.planners import Planner
from orchestrator.search.base import SearchContext, Tuner, preferred
from orchestrator.search.final import final
from orchestrator.search.steps import Proposal, Screening, Search


class Heuristic(Tuner):
    """No tuning: the one kernel that the back end would choose."""

    def search(self, context: SearchContext, *planners: Planner) -> Search:
        return preferred((yield [[Proposal(planner, {}) for planner in planners]]))


class Shortlist(Heuristic):
    """The heuristic's kernel and the back end's short list, then a final among the fastest."""

    finalists: int = Field(ge=2)

    def search(self, context: SearchContext, *planners: Planner) -> Search:
        proposals = [
            Proposal(planner, params)
            for planner in planners
            for params in ({}, *context.backend.shortlist(context.problem, context.device, planner))
        ]
        if len(proposals) == len(planners):
            return (yield from super().search(context, *planners))
        return (yield from final((yield Screening(proposals)), planners, self.finalists))
