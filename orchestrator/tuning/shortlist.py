import math

from pydantic import Field

from orchestrator.backends.base import Backend
from orchestrator.devices import Device
from orchestrator.measure.records import Timing
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Planner
from orchestrator.tuning.base import Proposal, Search, Trial, Tuner


class Shortlist(Tuner):
    """The heuristic's kernel and the back end's short list, then a final among the fastest.

    The fastest of many is partly the luckiest, so the time that is reported is the final's.
    """

    finalists: int = Field(ge=2)

    def search(
        self, problem: Problem, device: Device, backend: Backend, planner: Planner
    ) -> Search:
        options = [{}, *backend.shortlist(problem, device)]
        trials = yield [[Proposal(planner, params)] for params in options]
        passed = {t.candidate_key: t for t in trials if isinstance(t.outcome, Timing)}
        finalists = sorted(passed.values(), key=_time)[: self.finalists]
        if len(finalists) < 2:
            return (finalists or trials)[0]
        final = yield [[Proposal(planner, trial.params) for trial in finalists]]
        return min(final, key=_time)


def _time(trial: Trial) -> float:
    return trial.outcome.median_us if isinstance(trial.outcome, Timing) else math.inf
