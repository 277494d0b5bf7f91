import math

from pydantic import Field

from orchestrator.backends.base import Backend
from orchestrator.devices import Device
from orchestrator.measure.records import Timing
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner
from orchestrator.tuning.base import Proposal, Search, Trial, Tuner, preferred


class Shortlist(Tuner):
    """The heuristic's kernel and the back end's short list, then a final among the fastest.

    The fastest of many is partly the luckiest, so the time that is reported is the final's.
    """

    finalists: int = Field(ge=2)

    def search(
        self, problem: Problem, device: Device, backend: Backend, *planners: Planner
    ) -> Search:
        proposals = [
            Proposal(planner, params)
            for planner in planners
            for params in ({}, *backend.shortlist(problem, device, planner))
        ]
        trials: list[Trial] = yield [[proposal] for proposal in proposals]
        passed = {
            trial.candidate_key: (proposal.planner, trial)
            for proposal, trial in zip(proposals, trials, strict=True)
            if isinstance(trial.outcome, Timing)
        }
        ranked = sorted(passed.values(), key=lambda entry: _time(entry[1]))
        finalists: list[Proposal] = []
        for place, (planner, trial) in enumerate(ranked):  # Each planner's best is among them.
            if place < self.finalists or all(planner != f.planner for f in finalists):
                finalists.append(Proposal(planner, trial.params))
        if len(finalists) < 2:
            return ranked[0][1] if ranked else trials[0]
        final: list[Trial] = yield [finalists]
        by_planner = (
            [trial for f, trial in zip(finalists, final, strict=True) if f.planner == planner]
            for planner in planners
        )
        return preferred([min(own, key=_time) for own in by_planner if own])


def _time(trial: Trial) -> float:
    return trial.outcome.median_us if isinstance(trial.outcome, Timing) else math.inf
