"""`tuning.strategy=metaschedule`: in each round all CPUs breed, and the offspring are screened."""

import itertools
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from orchestrator.backends.base import Breeder, Specimen
from orchestrator.errors import Failure
from orchestrator.keys import digest
from orchestrator.planning.base import Planner
from orchestrator.tuning.base import (
    Attempt,
    Errands,
    Memory,
    Proposal,
    Recall,
    Screening,
    Step,
    comparable,
)
from orchestrator.tuning.budget import Budget

_USUAL_TRIALS = 256  # The space has no end.
_ROUNDS = 16, 64  # The fewest and the most candidates of a round.


class Evolution:
    def __init__(self, breeder: Breeder, planner: Planner, budget: Budget, seed: int) -> None:
        self._breeder, self._planner, self._seed = breeder, planner, seed
        self._budget = budget if budget.trials or budget.seconds else Budget(_USUAL_TRIALS, None)
        self._specimens: dict[str, Specimen | None] = {}  # By their proposals' parameters.
        self._builders, self._overhead_s = 1, 0.0

    def attempts(self) -> Generator[Step, Any, list[Attempt]]:
        logbook = digest("metaschedule", self._seed, self._planner)
        memory: Memory = yield Recall(logbook, [self._planner])
        self._builders = memory.builders
        attempts: list[Attempt] = []
        if earlier := self._budget.affordable(memory.earlier):
            attempts += yield Screening(earlier, logbook)
        proposals = [] if earlier else [Proposal(self._planner, self._breeder.opener())]
        under_way = 0
        while True:
            room = self._budget.room(attempts, self._builders, self._overhead_s) - under_way
            count = min(room, self._round(len(attempts))) - len(proposals)
            proposals += yield from self._offspring(attempts, count)
            if not proposals and not under_way:
                return attempts
            # The next round is bred beside the slowest builds, so that no CPU waits for them.
            lag = min(self._builders - 1, len(proposals) // 2)
            attempts += (batch := (yield Screening(proposals, logbook, lag)))
            under_way += len(proposals) - len(batch)
            proposals = []

    def _round(self, done: int) -> int:
        """The model learns between rounds only, and a round should fill all CPUs."""
        fewest, most = _ROUNDS
        return max(fewest, min(most, max(2 * self._builders, done // 8)))

    def _offspring(
        self, attempts: Sequence[Attempt], count: int
    ) -> Generator[Step, Any, list[Proposal]]:
        if count <= 0:
            return []
        timed = yield from self._timed(attempts)
        islands = max(1, min(self._builders, count // 2))
        seeds = (int(digest(self._seed, len(attempts), i)[:15], 16) for i in range(islands))
        share = -(-count // islands) + bool(timed)  # Some will be another island's too.
        broods = yield from self._run(
            [partial(self._breeder.breed, timed, share, s) for s in seeds]
        )
        # Each island's best comes first: they differ more than the best of all would.
        ranked = [s for rank in itertools.zip_longest(*broods) for s in _by_score(rank)]
        new = {key: s for s in ranked if (key := digest(s.params)) not in self._specimens}
        chosen = dict(itertools.islice(new.items(), count))
        self._specimens |= chosen
        return [Proposal(self._planner, specimen.params) for specimen in chosen.values()]

    def _timed(
        self, attempts: Sequence[Attempt]
    ) -> Generator[Step, Any, list[tuple[Specimen, float]]]:
        configs = {digest(attempt.proposal.params): attempt.proposal.params for attempt in attempts}
        unknown = [params for key, params in configs.items() if key not in self._specimens]
        parts = [part for i in range(self._builders) if (part := unknown[i :: self._builders])]
        if parts:
            found = yield from self._run([partial(self._breeder.describe, part) for part in parts])
            for part, specimens in zip(parts, found, strict=True):
                self._specimens |= dict(itertools.zip_longest(map(digest, part), specimens))
        pairs = (
            (self._specimens[digest(a.proposal.params)], a.trial.us) for a in comparable(attempts)
        )
        return [(specimen, us) for specimen, us in pairs if specimen]

    def _run(self, works: list[Callable[[], Any]]) -> Generator[Step, Any, list[list[Any]]]:
        replies = yield Errands(works)
        done: list[tuple[list[Any], float]]
        done = [([], 0.0) if isinstance(reply, Failure) else reply for reply in replies]
        self._overhead_s += sum(ms for _, ms in done) / 1e3 / self._builders
        return [value for value, _ in done]


def _by_score(specimens: Sequence[Specimen | None]) -> list[Specimen]:
    return sorted(filter(None, specimens), key=lambda specimen: -specimen.score)
