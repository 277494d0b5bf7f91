"""How much a search may spend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.search.base import distinct
from orchestrator.search.steps import Attempt, Proposal


@dataclass(frozen=True)
class Budget:
    """A limit in trials, in seconds, or in both."""

    trials: int | None
    seconds: float | None

    def affordable(self, earlier: Sequence[Attempt]) -> list[Proposal]:
        """As much of an earlier search as this budget would have paid for."""
        seen: set[str] = set()
        spent = 0.0
        for count, (_, trial) in enumerate(earlier):
            if len(seen) >= (self.trials or math.inf) or spent >= (self.seconds or math.inf):
                earlier = earlier[:count]
                break
            seen.add(trial.identity)
            spent += trial.seconds
        return [attempt.proposal for attempt in earlier]

    def room(self, attempts: Sequence[Attempt], builders: int, overhead_s: float = 0.0) -> int:
        """How many more a search may propose by now."""
        trials = [attempt.trial for attempt in attempts]
        room = self.trials - distinct(trials) if self.trials else 2**31
        if self.seconds:
            spent = overhead_s + sum(trial.seconds for trial in trials)
            # Half of what the rest would pay for, since trials differ in their cost.
            likely = (self.seconds - spent) * len(trials) / spent / 2 if spent else builders
            room = min(room, math.ceil(likely))
        return max(0, room)
