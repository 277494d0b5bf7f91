"""The tuner of a portfolio's callable, which needs a checked kernel and no search."""

from pydantic import Field

from orchestrator.kernels.common.space import Params
from orchestrator.planning.planners import Planner
from orchestrator.search.base import SearchContext, Tuner
from orchestrator.search.steps import Proposal, Search, Trial


class Listed(Tuner):
    """The first of these configurations that the problem allows, and that passes the check."""

    configs: list[Params] = Field(min_length=1)

    def search(self, context: SearchContext, *planners: Planner) -> Search:
        space = context.backend.space(context.problem, context.device, planners[0])
        allowed = [params for params in self.configs if params in space]
        trials: list[Trial] = []
        for params in allowed or [{}]:
            trials += yield [[Proposal(planners[0], params)]]
            if trials[-1].passed:
                return trials[-1]
        return trials[0]
