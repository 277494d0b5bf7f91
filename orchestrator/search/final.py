"""The end of a search. The fastest of many is partly the luckiest, so the best are timed again."""

import math
from collections.abc import Sequence

from orchestrator.measure.records import Untimed
from orchestrator.planning.planners import Planner
from orchestrator.search.base import preferred
from orchestrator.search.steps import Attempt, Proposal, Search, Trial

# Only finalists get the hard inputs. Where all of them fail, the next fastest get their turn.
_MOST_FINALS = 4


def final(attempts: Sequence[Attempt], planners: Sequence[Planner], places: int) -> Search:
    """The fastest few and each planner's best take turns with the baseline."""
    passed = {a.trial.candidate_key: a for a in attempts if a.trial.passed}
    left, winner = sorted(passed.values(), key=lambda a: a.trial.us), attempts[0].trial
    for _ in range(_MOST_FINALS):
        if not left:
            break
        chosen = _finalists(left, places)
        left = [attempt for attempt in left if attempt not in chosen]
        finalists = [Proposal(proposal.planner, trial.params) for proposal, trial in chosen]
        trials: list[Trial] = yield [finalists]
        by_planner = (
            [trial for f, trial in zip(finalists, trials, strict=True) if f.planner == planner]
            for planner in planners
        )
        bests = (min(own, key=lambda t: (t.us, not t.passed)) for own in by_planner if own)
        if (winner := preferred(list(bests))).passed:
            break
    if isinstance(winner.outcome, Untimed):  # Nothing then says that it beats the default kernel.
        return preferred([*(yield [[Proposal(planners[0], {})]]), winner])
    return winner


def _finalists(ranked: Sequence[Attempt], places: int) -> list[Attempt]:
    """Times on different numbers of threads don't compare, so each number has its own places."""
    chosen: list[Attempt] = []
    for attempt in ranked:
        planner, trial = attempt.proposal.planner, attempt.trial
        alike = [a for a in chosen if a.trial.fewer_threads == trial.fewer_threads]
        has_place = trial.us < math.inf and len(alike) < places
        if has_place or all(planner != other.proposal.planner for other in chosen):
            chosen.append(attempt)
    return chosen
