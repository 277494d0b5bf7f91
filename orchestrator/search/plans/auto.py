"""`plan=auto`."""

import math
from typing import Literal

from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning.planners import Dense, Planner, Tiles
from orchestrator.search.base import Search, SearchContext, Strategy, Trial
from orchestrator.search.plans.boxes import Merged, MostBoxes
from orchestrator.util.errors import Failure

# A second dense output of more than this could leave no room for the baseline's.
_MOST_DENSE_BYTES = 2**31
# Boxes run the same kernel as tiles, and pay for copies on top. They have something to gain only
# where tiles are mostly padding, or where blocks are too narrow for whole vectors.
_MUCH_PADDING = 0.5
_NARROW = 8


class Auto(Strategy):
    """Times the plans that could win side by side. Tiles stay unless one is clearly faster."""

    boxes: Literal["auto", "always", "never"]
    max_boxes: MostBoxes

    def planners(self, problem: Problem) -> list[Planner]:
        return [Tiles(), Dense()] if _fits(problem) and problem.masks else [Tiles()]

    def search(self, context: SearchContext) -> Search:
        problem, planners = context.problem, self.planners(context.problem)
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


def _fits(problem: Problem) -> bool:
    sizes = problem.op.output_shape()[0], problem.sizes["m"], problem.sizes["n"]
    return math.prod(sizes) * ITEM_BYTES[problem.dtype] <= _MOST_DENSE_BYTES


def _wasteful(problem: Problem, winner: Trial) -> bool:
    narrow = problem.block["n"] < min(_NARROW, problem.sizes["n"]) and problem.density > 0
    return narrow or winner.plan_stats.get("padding", 0) > _MUCH_PADDING
