from orchestrator.backends.base import Backend
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner
from orchestrator.search.base import Proposal, Search, Tuner, preferred
from orchestrator.util.devices import Device


class Heuristic(Tuner):
    """No tuning: the one kernel that the back end would choose."""

    def search(
        self, problem: Problem, device: Device, backend: Backend, *planners: Planner
    ) -> Search:
        return preferred((yield [[Proposal(planner, {}) for planner in planners]]))
