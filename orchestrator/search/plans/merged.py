"""`plan=merged`."""

import time
from collections.abc import Generator
from functools import partial
from typing import Any

from pydantic import Field

from orchestrator.measure.records import Timing
from orchestrator.ops.base import Problem
from orchestrator.planning import merging
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.copies import box_problem
from orchestrator.planning.planners import Boxes, Dense
from orchestrator.search.base import CostQuery, Errand, Proposal, Step, Trial, preferred
from orchestrator.search.plans.base import SearchContext
from orchestrator.search.plans.cubes import BoxPlans, Cubes
from orchestrator.util.errors import Failure

_PICTURES = "plan_before_merging", "plan_after_merging"


class Merged(Cubes):
    """Cubes, merged where that is measurably cheaper, if the whole plan then is too.

    Every time that decides anything is an entry of the database of costs. So the same mask and
    database give the same plan.
    """

    margin: float = Field(ge=0)
    database: bool

    def box_plans(self, context: SearchContext) -> Generator[Step, Any, BoxPlans | Failure]:
        cubes = yield from super().box_plans(context)
        if isinstance(cubes, Failure):
            return cubes
        before = after = cubes.planners[0].boxes
        stats = cubes.stats | {"merge_ms": 0.0}
        started = time.perf_counter()
        if len(before) > 1:
            reply = yield Errand(partial(merging.tree, before))
            if isinstance(reply, Failure):
                return reply
            root, stats["merge_ms"] = reply
            after = yield from self._merge(context.problem, root)
        stats |= {"boxes_before_merging": len(before), "boxes_after_merging": len(after)}
        merged = [Boxes.of("merged", after)] if len(after) < len(before) else []
        rivals = [*cubes.planners, *merged]
        choice, pictures = rivals[0], dict.fromkeys(_PICTURES, "")
        if len(rivals) > 1:
            comparison = [Proposal(planner, {}) for planner in rivals]
            trials = yield CostQuery([(context.problem, comparison)], self.database, brief=False)
            choice = rivals[trials.index(preferred(trials))]
            ends = trials[0], trials[-1 if merged else 0]
            pictures = {n: t.candidate_key for n, t in zip(_PICTURES, ends, strict=True)}
        stats["pricing_ms"] = (time.perf_counter() - started) * 1e3 - stats["merge_ms"]
        return BoxPlans([choice], stats, pictures)

    def _merge(self, problem: Problem, root: merging.Node) -> Generator[Step, Any, BoxArray]:
        """Costs on different numbers of threads don't compare, so only the first number counts."""
        merger, threads = merging.Merger(root, self.margin), list[int | None]()
        while wanted := merger.wanted():
            parts = [box_problem(problem, box) for box in wanted]
            distinct = {part.op: part for part in parts}
            comparisons = [(part, [Proposal(Dense(), {})]) for part in distinct.values()]
            trials: list[Trial] = yield CostQuery(comparisons, self.database, brief=True)
            outcomes = zip(distinct, (trial.outcome for trial in trials), strict=True)
            timed = {op: outcome for op, outcome in outcomes if isinstance(outcome, Timing)}
            threads += [timing.fewer_threads for timing in timed.values()]
            costs = {op: t.interval_us for op, t in timed.items() if t.fewer_threads == threads[0]}
            merger.tell([costs.get(part.op) for part in parts])
        return merger.boxes()
