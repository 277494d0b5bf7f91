"""What searches leave for later ones: the study of their trials, and their winners."""

from collections.abc import Sequence

from orchestrator.engine.point import Point
from orchestrator.measure.harness import conditions_key, version
from orchestrator.measure.records import is_disturbed
from orchestrator.planning.planners import Planner
from orchestrator.search.steps import Attempt, Proposal, Trial
from orchestrator.store.store import Store, TrialRecord
from orchestrator.store.winners import Winner, family_key
from orchestrator.util.keys import digest


class History:
    """Reads and writes studies and winners in the cache."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._winners: dict[str, list[Winner]] = {}

    def attempts(self, point: Point, study: str, planners: Sequence[Planner]) -> list[Attempt]:
        by_key = {planner.key: planner for planner in planners}
        records = self._store.study(_key(point, study))
        return [Attempt(Proposal(by_key[r.planner], r.params), r.trial) for r in records]

    def known(self, point: Point, study: str, proposals: list[Proposal]) -> list[Trial | None]:
        """What need not be tried again."""
        trials = {
            digest(record.planner, record.params): record.trial
            for record in self._store.study(_key(point, study))
            if record.trial.is_lasting
        }
        return [trials.get(digest(p.planner.key, p.params)) for p in proposals]

    def write(self, point: Point, study: str, attempts: Sequence[Attempt]) -> None:
        key = _key(point, study)
        kept = (attempt for attempt in attempts if not is_disturbed(attempt.trial.outcome))
        new = (TrialRecord(proposal.planner.key, proposal.params, t) for proposal, t in kept)
        old = self._store.study(key)
        records = {digest(record.planner, record.params): record for record in (*old, *new)}
        self._store.put_study(key, list(records.values()))

    def nearest(self, point: Point, planners: Sequence[Planner]) -> Proposal | None:
        """The winner of the most similar problem and device."""
        by_name = {planner.name: planner for planner in planners}
        own = Winner.place_of(point.problem, point.device)
        winners = [winner for winner in self._family(point) if winner.plan in by_name]
        found = min(winners, key=own.distance, default=None)
        return Proposal(by_name[found.plan], found.params) if found else None

    def record_winner(self, point: Point, trial: Trial) -> None:
        """It replaces an earlier winner of that problem and device, unless that was faster."""
        place, family = Winner.place_of(point.problem, point.device), self._family(point)
        found = trial.plan, trial.params, trial.us
        winner = Winner(place.labels, place.sizes, *found, version(), trial.dependencies_key)
        for earlier in [w for w in family if w.labels == winner.labels]:
            is_faster = earlier.harness == winner.harness and earlier.time_us < winner.time_us
            if is_faster and self._store.epoch.mode != "refresh":
                return
            family.remove(earlier)
        family.append(winner)
        self._store.put_winner(_family_key(point), digest(winner.labels), winner)

    def _family(self, point: Point) -> list[Winner]:
        if (key := _family_key(point)) not in self._winners:
            self._winners[key] = self._store.winners(key)
        return self._winners[key]


def _key(point: Point, study: str) -> str:
    conditions = conditions_key(point.problem, point.device, point.request.options.measure)
    return digest(conditions, point.request.backend, study)


def _family_key(point: Point) -> str:
    return family_key(point.request.op.kind, point.request.backend, point.device)
