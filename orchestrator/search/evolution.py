"""`tuning.strategy=metaschedule`: each round evolves schedules on all CPUs, and screens them."""

import itertools
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from orchestrator.backends.tvm.expr import Individual, MetaSchedule
from orchestrator.planning.planners import Planner
from orchestrator.search.base import comparable
from orchestrator.search.budget import Budget
from orchestrator.search.steps import Attempt, CpuJobs, HistoryQuery, Proposal, Screening, Step
from orchestrator.util.errors import Failure
from orchestrator.util.keys import digest

_USUAL_TRIALS = 256  # The space has no end.
_ROUNDS = 16, 64  # The fewest and the most candidates of a round.


class Evolution:
    """Alternates between evolving schedules and screening them, until the budget is spent."""

    def __init__(self, evolver: MetaSchedule, planner: Planner, budget: Budget, seed: int) -> None:
        self._evolver, self._planner, self._seed = evolver, planner, seed
        self._budget = budget if budget.trials or budget.seconds else Budget(_USUAL_TRIALS, None)
        self._individuals: dict[str, Individual | None] = {}  # By their proposals' parameters.
        self._builders, self._overhead_s = 1, 0.0

    def attempts(self) -> Generator[Step, Any, list[Attempt]]:
        study = digest("metaschedule", self._seed, self._planner)
        past = yield HistoryQuery(study, [self._planner])
        self._builders = past.builders
        attempts: list[Attempt] = []
        if earlier := self._budget.affordable(past.earlier):
            attempts += yield Screening(earlier, study)
        proposals = [] if earlier else [Proposal(self._planner, self._evolver.initial())]
        under_way = 0
        while True:
            room = self._budget.room(attempts, self._builders, self._overhead_s) - under_way
            count = min(room, self._round(len(attempts))) - len(proposals)
            proposals += yield from self._generation(attempts, count)
            if not proposals and not under_way:
                return attempts
            # The next round is evolved beside the slowest builds, so that no CPU waits for them.
            lag = min(self._builders - 1, len(proposals) // 2)
            attempts += (batch := (yield Screening(proposals, study, lag)))
            under_way += len(proposals) - len(batch)
            proposals = []

    def _round(self, done: int) -> int:
        """The model learns between rounds only, and a round should fill all CPUs."""
        fewest, most = _ROUNDS
        return max(fewest, min(most, max(2 * self._builders, done // 8)))

    def _generation(
        self, attempts: Sequence[Attempt], count: int
    ) -> Generator[Step, Any, list[Proposal]]:
        if count <= 0:
            return []
        timed = yield from self._timed(attempts)
        populations = max(1, min(self._builders, count // 2))
        seeds = (int(digest(self._seed, len(attempts), i)[:15], 16) for i in range(populations))
        share = -(-count // populations) + bool(timed)  # Some will be another population's too.
        evolve = partial(self._evolver.evolve, timed, share)
        batches = yield from self._run([partial(evolve, seed) for seed in seeds])
        # Each population's best comes first: they differ more than the best of all would.
        ranks = (filter(None, rank) for rank in itertools.zip_longest(*batches))
        ranked = [s for rank in ranks for s in sorted(rank, key=lambda s: -s.score)]
        new = {key: s for s in ranked if (key := digest(s.params)) not in self._individuals}
        chosen = dict(itertools.islice(new.items(), count))
        self._individuals |= chosen
        return [Proposal(self._planner, individual.params) for individual in chosen.values()]

    def _timed(
        self, attempts: Sequence[Attempt]
    ) -> Generator[Step, Any, list[tuple[Individual, float]]]:
        configs = {digest(attempt.proposal.params): attempt.proposal.params for attempt in attempts}
        unknown = [params for key, params in configs.items() if key not in self._individuals]
        parts = [part for i in range(self._builders) if (part := unknown[i :: self._builders])]
        if parts:
            found = yield from self._run([partial(self._evolver.describe, part) for part in parts])
            for part, individuals in zip(parts, found, strict=True):
                self._individuals |= dict(itertools.zip_longest(map(digest, part), individuals))
        times = ((digest(proposal.params), trial.us) for proposal, trial in comparable(attempts))
        return [(individual, us) for key, us in times if (individual := self._individuals[key])]

    def _run(self, works: list[Callable[[], Any]]) -> Generator[Step, Any, list[list[Any]]]:
        replies = yield CpuJobs(works)
        done: list[tuple[list[Any], float]]
        done = [([], 0.0) if isinstance(reply, Failure) else reply for reply in replies]
        self._overhead_s += sum(ms for _, ms in done) / 1e3 / self._builders
        return [value for value, _ in done]
