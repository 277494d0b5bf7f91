"""Replays `tuning=full` on a table of all configurations' times, in the place of a device.

    .venv/bin/python benchmarks/replay.py TABLE.json...

benchmarks/own_kernels.py writes such tables. This exits with 1 if a target is missed.
"""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sweeps import finish, table

from orchestrator.kernels.common.space import Params, Space
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Tiles
from orchestrator.search import steps
from orchestrator.search.full import Full
from orchestrator.util.errors import Failure, Status
from orchestrator.util.keys import digest

Times = list[tuple[Params, float | None]]  # In the space's order, with None for a failure.
_SHARE, _WITHIN, _BUILDERS = 0.15, 0.05, 16


def loss(times: Times, strategy: Any, seed: int, builders: int = _BUILDERS) -> float:
    """Of the search's winner, against the table's best."""
    space, known = Space.of_list([p for p, _ in times]), {digest(p): us for p, us in times}
    backend = SimpleNamespace(space=lambda *_: space, shortlist=lambda *_: space.spread())
    problem = SimpleNamespace(op=SimpleNamespace(name="custom"))
    context: Any = SimpleNamespace(
        problem=problem, device=SimpleNamespace(kind="cuda"), backend=backend
    )
    budget = int(_SHARE * len(times))
    tuner = Full(strategy=strategy, trials=budget, seconds=None, seed=seed, finalists=5)

    def trial(proposal: steps.Proposal) -> steps.Trial:
        params = proposal.params or times[0][0]
        us, failure = known[digest(params)], Failure(Status.UNSUPPORTED, "")
        outcome = Timing((us,), (us, us), "table", False, 0) if us else failure
        return steps.Trial(outcome, params=params, candidate_key=digest(params))

    search = tuner.search(context, Tiles())
    reply: object = None
    late: list[steps.Attempt] = []
    try:
        while True:
            step, reply = search.send(reply), None
            if isinstance(step, steps.HistoryQuery):
                reply = steps.PastSearches([], None, builders)
            elif isinstance(step, steps.Screening):
                new = late + [steps.Attempt(one, trial(one)) for one in step.proposals]
                reply, late = new[: len(new) - step.lag], new[len(new) - step.lag :]
            elif isinstance(step, steps.CpuJobs):
                reply = [(work(), 0.0) for work in step.works]
            elif isinstance(step, list):
                reply = [trial(one) for comparison in step for one in comparison]
    except StopIteration as end:
        return float(end.value.us / min(us or math.inf for _, us in times) - 1)


def replayed(tables: dict[str, Times]) -> dict[str, bool]:
    lines, targets = [], {}
    for name, times in tables.items():
        best = min(us or math.inf for _, us in times)
        good = sum((us or math.inf) <= (1 + _WITHIN) * best for _, us in times)
        found = {
            strategy: [loss(times, strategy, seed) <= _WITHIN for seed in range(100)]
            for strategy in ("auto", "random")
        }
        counts = sum(found["auto"][:10]), sum(found["auto"]), sum(found["random"])
        lines.append([name, len(times), good, int(_SHARE * len(times)), *counts])
        targets[f"{name}: within 5% of the best in nine of ten seeds"] = counts[0] >= 9
    seeds = "of seeds 0 to 9", "of 100 seeds", "of 100, at random"
    table(["kernel", "configurations", "within 5%", "trials", *seeds], lines)
    return targets


if __name__ == "__main__":
    finish(replayed({Path(path).stem: json.loads(Path(path).read_text()) for path in sys.argv[1:]}))
