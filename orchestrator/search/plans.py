"""The values of the key `plan` that take a search: `cubes`, `merged` and `auto`."""

import dataclasses
import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.measure.records import Timing
from orchestrator.ops.base import ITEM_BYTES, Problem, Size
from orchestrator.planning import boxes
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.copies import box_problem
from orchestrator.planning.finer import finer_block
from orchestrator.planning.planners import (
    Bitmap,
    Boxes,
    Compressed,
    Csr,
    Dense,
    FinerTiles,
    Planner,
    Tiles,
)
from orchestrator.planning.tiles import Work
from orchestrator.search.base import SearchContext, Strategy, preferred
from orchestrator.search.steps import CostQuery, CpuJobs, Proposal, Search, Step, Trial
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
            (reply,) = yield CpuJobs([partial(boxes.tree, before)])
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

    def _merge(self, problem: Problem, root: boxes.Node) -> Generator[Step, Any, BoxArray]:
        """Costs on different numbers of threads don't compare, so only the first number counts."""
        merger, threads = boxes.Merger(root, self.margin), list[int | None]()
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


# A second dense output of more than this could leave no room for the baseline's.
_MOST_DENSE_BYTES = 2**31
# Boxes run the same kernel as tiles, and pay for copies on top. They have something to gain only
# where tiles are mostly padding, or where blocks are too narrow for whole vectors.
_MUCH_PADDING = 0.5
_NARROW = 8
# A format by element has nothing to gain on larger blocks that are fuller than this.
_SMALL_BLOCK, _FILLED = 16, 0.7
_FEW_TOKENS = 128  # With more, a GPU's time goes to arithmetic, of which bitmaps save none.
VERY_SPARSE = 0.05  # From this density down, a GPU may do better without its tensor cores.


class Auto(Strategy):
    """Times the plans that could win side by side. Tiles stay unless one is clearly faster."""

    boxes: Literal["auto", "always", "never"]
    max_boxes: MostBoxes

    def planners(self, problem: Problem) -> list[Planner]:
        if problem.by_entry:
            return [Csr()]
        has_dense = problem.masks and problem.op.family != "custom" and _fits(problem)
        usual: list[Planner] = [Tiles(), Dense()] if has_dense else [Tiles()]
        return [*usual, *(plan for plan in (Csr(), Bitmap()) if not plan.unsuited(problem))]

    def search(self, context: SearchContext) -> Search:
        problem, planners = context.problem, self._worth_timing(context)
        winner = yield from context.tune(*planners)
        merged = Merged(granularity="auto", max_boxes=self.max_boxes, margin=0.1, database=True)
        if all(map(context.admits, merged.planners(problem))) and (
            self.boxes == "always"
            or (self.boxes == "auto" and _fits(problem) and _wasteful(problem, winner))
        ):
            box_plans = yield from merged.box_plans(context)
            if not isinstance(box_plans, Failure):
                winner = yield from context.tune(*planners, *box_plans.planners)
                if "boxes" in winner.plan_stats:
                    return box_plans.noted_in(winner)
        return winner

    def _worth_timing(self, context: SearchContext) -> list[Planner]:
        """The formats by element are left out where they couldn't win, unless there is no other."""
        problem = context.problem
        planners = list(filter(context.admits, self.planners(problem)))
        usual = [planner for planner in planners if not isinstance(planner, Compressed)]
        if usual and problem.op.family == "masked_matmul" and (mask := problem.masks.get("weight")):
            usual += [FinerTiles(block=block)] if (block := finer_block(mask)) else []
        promising = [p for p in planners if p not in usual and _may_win(context, p, bool(usual))]
        return usual + promising or planners[-1:]


def _may_win(context: SearchContext, planner: Planner, has_tiles: bool) -> bool:
    problem, is_gpu = context.problem, context.device.kind != "cpu"
    ((role, mask),) = problem.masks.items()
    if has_tiles:
        if role == "output":  # With other blocks, the output's shape would depend on the winner.
            return mask.block == (1, 1)
        if math.prod(mask.block) > _SMALL_BLOCK and mask.density > _FILLED * mask.block_density:
            return False
    if isinstance(planner, Bitmap):
        return not has_tiles or problem.sizes["n"] <= _FEW_TOKENS
    return mask.density <= (VERY_SPARSE if is_gpu else _FILLED)


def _fits(problem: Problem) -> bool:
    sizes = problem.op.output_shape()[0], problem.sizes["m"], problem.sizes["n"]
    return math.prod(sizes) * ITEM_BYTES[problem.dtype] <= _MOST_DENSE_BYTES


def _wasteful(problem: Problem, winner: Trial) -> bool:
    narrow = problem.block["n"] < min(_NARROW, problem.sizes["n"]) and problem.density > 0
    return narrow or winner.plan_stats.get("padding", 0) > _MUCH_PADDING
