"""`tuning=full`."""

import math
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.backends.tvm.expr import MetaSchedule
from orchestrator.kernels.common.space import Params
from orchestrator.planning.planners import Planner
from orchestrator.search import steps
from orchestrator.search.base import SearchContext, Tuner, comparable
from orchestrator.search.budget import Budget
from orchestrator.search.evolution import Evolution
from orchestrator.search.final import final
from orchestrator.search.pool import Place, Pool, suggested
from orchestrator.search.shortlist import Heuristic
from orchestrator.search.steps import Attempt, Proposal, Search, Step
from orchestrator.util.errors import Failure
from orchestrator.util.keys import digest

# A plan whose heuristic kernel takes this much longer than another's is not searched.
_FAR_SLOWER = 1.5
_SMALLEST_ROUND = 4
# The next candidates are proposed while this share of a round still builds or waits for a GPU.
_OVERLAP = 0.75


class Full(Tuner):
    """Searches the back end's space until that or a budget ends, then times the best again."""

    strategy: Literal["auto", "exhaustive", "random", "optuna", "metaschedule"]
    trials: int | None = Field(gt=0)
    seconds: float | None = Field(gt=0)
    seed: int = Field(ge=0)
    finalists: int = Field(ge=2)

    @property
    def _strategy(self) -> str:
        limited = self.trials or self.seconds
        return {"auto": "optuna" if limited else "exhaustive"}.get(self.strategy, self.strategy)

    @property
    def _budget(self) -> Budget:
        return Budget(self.trials, self.seconds)

    def unsupported(self, context: SearchContext) -> str | None:
        if self.strategy == "metaschedule" and not _can_evolve(context):
            return "MetaSchedule takes backend=tvm, and a dense op with one output or op=expr"
        return None

    def search(self, context: SearchContext, *planners: Planner) -> Search:
        problem, device, backend = context.problem, context.device, context.backend
        by_default = self.strategy == "auto" and problem.op.name == "expr"
        if (by_default or self.strategy == "metaschedule") and _can_evolve(context):
            evolver = MetaSchedule(problem, device)
            evolution = Evolution(evolver, planners[0], self._budget, self.seed)
            return (yield from final((yield from evolution.attempts()), planners, self.finalists))
        seed = None if self._strategy == "exhaustive" else self.seed
        pools = {p: Pool(backend.space(problem, device, p), seed) for p in planners}
        if not any(pools.values()):
            return (yield from Heuristic().search(context, *planners))
        # The budget is no part of the name, so a larger one goes on in the same study.
        study = digest(self._strategy, seed, planners)
        past = yield steps.HistoryQuery(study, planners)
        initial = [Proposal(planner, {}) for planner in planners]
        if not past.earlier and (hint := past.nearest) and (pool := pools[hint.planner]):
            initial.insert(0, Proposal(hint.planner, pool.take_at(pool.place(hint.params))))

        listed = {planner: backend.shortlist(problem, device, planner) for planner in planners}
        attempts: list[Attempt] = []
        proposals = self._budget.affordable(past.earlier)
        asked: list[Proposal] = []
        lag = 0
        while True:
            asked += proposals
            if len(asked) > len(attempts):
                attempts += (batch := (yield steps.Screening(proposals, study, lag)))
                for proposal, trial in batch:
                    pools[proposal.planner].discard(proposal.params or trial.params)
            under_way = len(asked) - len(attempts)
            room = max(0, self._room(attempts, past.builders) - under_way)
            proposals = [proposal for proposal in initial if proposal not in asked][:room]
            # Among several plans, the heuristic's kernels first show which are worth a search.
            if not proposals or len(planners) == 1:
                open_ = [p for p in planners if pools[p] and not _is_far_slower(p, attempts)]
                for index, planner in enumerate(open_):
                    share = -(-(room - len(proposals)) // (len(open_) - index))
                    own = [attempt for attempt in attempts if attempt.proposal.planner == planner]
                    found = yield from self._propose(pools[planner], own, listed[planner], share)
                    proposals += [Proposal(planner, params) for params in found]
            if not proposals and not under_way:
                return (yield from final(attempts, planners, self.finalists))
            # The first rounds run to their end, since the model has nothing else. A CPU is timed
            # only while it doesn't build, so it gains nothing from an overlap.
            overlaps = proposals and len(attempts) >= _SMALLEST_ROUND and device.kind != "cpu"
            lag = int(_OVERLAP * (under_way + len(proposals))) if overlaps else 0

    def _room(self, attempts: Sequence[Attempt], builders: int) -> int:
        room = self._budget.room(attempts, builders)
        if self._strategy == "optuna":  # The model knows nothing of those that are under way.
            room = min(room, max(_SMALLEST_ROUND, min(builders, (self.trials or room) // 4)))
        return room

    def _propose(
        self, pool: Pool, attempts: Sequence[Attempt], shortlist: list[Params], count: int
    ) -> Generator[Step, Any, list[Params]]:
        if not (count := min(count, len(pool))):
            return []
        places: list[Place] = []
        if self._strategy == "optuna" and len(attempts) < _SMALLEST_ROUND:
            # The short list beats a blind start.
            places = list(map(pool.place, shortlist[:: max(1, len(shortlist) // count)]))
        elif self._strategy == "optuna":  # On the driver, it could disturb the timing of a CPU.
            times = [(pool.place(trial.params), trial.us) for _, trial in comparable(attempts)]
            (reply,) = yield steps.CpuJobs([partial(suggested, pool.axes, times, count, self.seed)])
            places = [] if isinstance(reply, Failure) else reply[0]
        found = [pool.take_at(place) for place in places[:count]]
        return found + [pool.take() for _ in range(count - len(found))]


def _can_evolve(context: SearchContext) -> bool:
    problem = context.problem
    return isinstance(context.backend, Tvm) and not problem.op.roles and len(problem.outputs) == 1


def _is_far_slower(planner: Planner, attempts: Sequence[Attempt]) -> bool:
    """A heuristic's kernel that failed says nothing about the others of its plan.

    The first plan is the likely one, and one stalled timing must not cost it its search.
    """
    times = {a.proposal.planner: a.trial.us for a in comparable(attempts) if not a.proposal.params}
    others = list(times)[1:]
    return planner in others and _FAR_SLOWER * min(times.values()) < times[planner] < math.inf
