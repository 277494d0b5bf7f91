"""The end of a search. The fastest of many is partly the luckiest, so the best are timed again."""

from collections.abc import Sequence

from orchestrator.measure.records import Timing
from orchestrator.planning.base import Planner
from orchestrator.tuning.base import Attempt, Proposal, Search, Trial, preferred


def final(attempts: Sequence[Attempt], planners: Sequence[Planner], places: int) -> Search:
    """The fastest few and each planner's best take turns with the baseline."""
    passed = {a.trial.candidate_key: a for a in attempts if isinstance(a.trial.outcome, Timing)}
    finalists: list[Proposal] = []
    for place, (proposal, trial) in enumerate(sorted(passed.values(), key=lambda a: a.trial.us)):
        if place < places or all(proposal.planner != f.planner for f in finalists):
            finalists.append(Proposal(proposal.planner, trial.params))
    if not finalists:
        return attempts[0].trial
    trials: list[Trial] = yield [finalists]
    by_planner = (
        [trial for f, trial in zip(finalists, trials, strict=True) if f.planner == planner]
        for planner in planners
    )
    return preferred([min(own, key=lambda trial: trial.us) for own in by_planner if own])
