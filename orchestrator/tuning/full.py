"""`tuning=full`."""

import math
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field

from orchestrator.backends.base import Backend, Params
from orchestrator.devices import Device
from orchestrator.errors import Failure
from orchestrator.keys import digest
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner
from orchestrator.tuning.base import (
    Attempt,
    Errand,
    Memory,
    Proposal,
    Recall,
    Screening,
    Search,
    Step,
    Tuner,
    comparable,
)
from orchestrator.tuning.budget import Budget
from orchestrator.tuning.evolution import Evolution
from orchestrator.tuning.final import final
from orchestrator.tuning.heuristic import Heuristic
from orchestrator.tuning.model import suggested
from orchestrator.tuning.pool import Place, Pool

# A plan whose heuristic kernel takes this much longer than another's is not searched.
_HOPELESS = 1.5
_SMALLEST_ROUND = 4


class Full(Tuner):
    """Searches the back end's space until that or a budget ends, then holds a final."""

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

    def unsupported(self, problem: Problem, device: Device, backend: Backend) -> str | None:
        if self.strategy == "metaschedule" and not backend.breeder(problem, device):
            return "MetaSchedule takes backend=tvm, and a dense op or op=expr"
        return None

    def search(
        self, problem: Problem, device: Device, backend: Backend, *planners: Planner
    ) -> Search:
        bred = self.strategy == "auto" and problem.op.name == "expr"
        if (bred or self.strategy == "metaschedule") and (
            breeder := backend.breeder(problem, device)
        ):
            evolution = Evolution(breeder, planners[0], self._budget, self.seed)
            offspring = yield from evolution.attempts()
            return (yield from final(offspring, planners, self.finalists))
        seed = None if self._strategy == "exhaustive" else self.seed
        pools = {p: Pool(backend.space(problem, device, p), seed) for p in planners}
        if not any(pools.values()):
            return (yield from Heuristic().search(problem, device, backend, *planners))
        # The budget is no part of the name, so a larger one goes on in the same logbook.
        logbook = digest(self._strategy, seed, planners)
        memory: Memory = yield Recall(logbook, planners)
        openers = [Proposal(planner, {}) for planner in planners]
        if not memory.earlier and (hint := memory.nearest) and (pool := pools[hint.planner]):
            openers.insert(0, Proposal(hint.planner, pool.take_at(pool.place(hint.params))))

        leads = {planner: backend.shortlist(problem, device, planner) for planner in planners}
        attempts: list[Attempt] = []
        proposals = self._budget.affordable(memory.earlier)
        while True:
            if proposals:
                attempts += (batch := (yield Screening(proposals, logbook)))
                for proposal, trial in batch:
                    pools[proposal.planner].discard(proposal.params or trial.params)
            room = self._room(attempts, memory.builders)
            asked = [attempt.proposal for attempt in attempts]
            proposals = [opener for opener in openers if opener not in asked][:room]
            # Among several plans, the heuristic's kernels first show which are worth a search.
            if not proposals or len(planners) == 1:
                open_ = [p for p in planners if pools[p] and not _is_hopeless(p, attempts)]
                for index, planner in enumerate(open_):
                    share = -(-(room - len(proposals)) // (len(open_) - index))
                    own = [attempt for attempt in attempts if attempt.proposal.planner == planner]
                    found = yield from self._propose(pools[planner], own, leads[planner], share)
                    proposals += [Proposal(planner, params) for params in found]
            if not proposals:
                return (yield from final(attempts, planners, self.finalists))

    def _room(self, attempts: Sequence[Attempt], builders: int) -> int:
        room = self._budget.room(attempts, builders)
        if self._strategy == "optuna":  # The model learns between rounds only.
            room = min(room, max(_SMALLEST_ROUND, min(builders, (self.trials or room) // 4)))
        return room

    def _propose(
        self, pool: Pool, attempts: Sequence[Attempt], leads: list[Params], count: int
    ) -> Generator[Step, Any, list[Params]]:
        if not (count := min(count, len(pool))):
            return []
        places: list[Place] = []
        if self._strategy == "optuna" and len(attempts) < _SMALLEST_ROUND:
            # The short list beats a blind start.
            places = [pool.place(params) for params in leads[:: max(1, len(leads) // count)]]
        elif self._strategy == "optuna":  # On the driver, it could disturb the timing of a CPU.
            times = [(pool.place(trial.params), trial.us) for _, trial in comparable(attempts)]
            reply = yield Errand(partial(suggested, pool.axes, times, count, self.seed))
            places = [] if isinstance(reply, Failure) else reply[0]
        found = [pool.take_at(place) for place in places[:count]]
        return found + [pool.take() for _ in range(count - len(found))]


def _is_hopeless(planner: Planner, attempts: Sequence[Attempt]) -> bool:
    """A heuristic's kernel that failed says nothing about the others of its plan.

    The first plan is the likely one, and one stalled timing must not cost it its search.
    """
    times = {a.proposal.planner: a.trial.us for a in comparable(attempts) if not a.proposal.params}
    rivals = list(times)[1:]
    return planner in rivals and _HOPELESS * min(times.values()) < times[planner] < math.inf
