"""`plan=cubes` and `plan=merged`: plans of dense boxes."""

import dataclasses
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.measure.records import Timing
from orchestrator.ops.base import Problem, Size
from orchestrator.planning import boxes, merging
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.copies import box_problem
from orchestrator.planning.planners import Boxes, Dense, Planner
from orchestrator.planning.work import Work
from orchestrator.search.base import (
    CostQuery,
    CpuJobs,
    Proposal,
    Search,
    SearchContext,
    Step,
    Strategy,
    Trial,
    preferred,
)
from orchestrator.util.errors import Failure, StageError, Status

# A GPU's queue holds about 1024 launches, and a call is timed only if all of it is queued first.
MostBoxes = Annotated[int, Field(gt=0, le=1000)]


@dataclass(frozen=True)
class BoxPlans:
    """Plans of boxes, the preferred one first, and what is to be said of them."""

    planners: list[Boxes]
    stats: dict[str, float]
    pictures: dict[str, str] = field(default_factory=dict)

    def noted_in(self, trial: Trial) -> Trial:
        stats = trial.plan_stats | self.stats
        return dataclasses.replace(trial, plan_stats=stats, pictures=self.pictures)


class Cubes(Strategy):
    """Dense boxes. `auto` is the finest granularity within the cap, and `search` times them all."""

    granularity: (
        Literal["auto", "search"] | Size | Annotated[list[Size], Field(min_length=3, max_length=3)]
    )
    max_boxes: MostBoxes

    def planners(self, problem: Problem) -> list[Planner]:
        return [Boxes(name="cubes", corners=())]

    def search(self, context: SearchContext) -> Search:
        box_plans = yield from self.box_plans(context)
        if isinstance(box_plans, Failure):
            return Trial(box_plans)
        return box_plans.noted_in((yield from context.tune(*box_plans.planners)))

    def box_plans(self, context: SearchContext) -> Generator[Step, Any, BoxPlans | Failure]:
        (reply,) = yield CpuJobs([partial(self.splits, context.problem)])
        if isinstance(reply, Failure):
            return reply
        splits, split_ms = reply
        return BoxPlans([Boxes.of("cubes", split) for split in splits], {"split_ms": split_ms})

    def splits(self, problem: Problem) -> list[BoxArray]:
        """From fine to coarse."""
        work, asked = Work.of(problem), self.granularity
        if isinstance(asked, str):
            granularities = list(boxes.granularities(work))
        else:
            m, n, k = asked if isinstance(asked, list) else [asked] * 3
            granularities = [(m, n, k)]
        found: dict[bytes, BoxArray] = {}
        for granularity in granularities:
            if (split := boxes.split(work, granularity, self.max_boxes)) is not None:
                found[split.tobytes()] = split
                if asked != "search":
                    break
        if not found:
            message = f"plan.granularity={asked} takes more than plan.max_boxes={self.max_boxes}"
            raise StageError(Status.UNSUPPORTED, f"{message} boxes, or over 2^26 cells of work")
        return list(found.values())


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
            (reply,) = yield CpuJobs([partial(merging.tree, before)])
            if isinstance(reply, Failure):
                return reply
            root, stats["merge_ms"] = reply
            after = yield from self._merge(context.problem, root)
        stats |= {"boxes_before_merging": len(before), "boxes_after_merging": len(after)}
        merged = [Boxes.of("merged", after)] if len(after) < len(before) else []
        planners = [*cubes.planners, *merged]
        choice, pictures = planners[0], dict.fromkeys(_PICTURES, "")
        if len(planners) > 1:
            comparison = [Proposal(planner, {}) for planner in planners]
            trials = yield CostQuery([(context.problem, comparison)], self.database, brief=False)
            choice = planners[trials.index(preferred(trials))]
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
