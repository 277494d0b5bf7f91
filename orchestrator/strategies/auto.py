"""`plan=auto`."""

import math
from typing import Literal

from orchestrator.errors import Failure
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning.base import Planner
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.strategies.base import Contest, Strategy
from orchestrator.strategies.cubes import MostBoxes
from orchestrator.strategies.merged import Merged
from orchestrator.tuning.base import Search, Trial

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

    def search(self, contest: Contest) -> Search:
        problem, planners = contest.problem, self.planners(contest.problem)
        winner = yield from contest.among(*planners)
        merged = Merged(granularity="auto", max_boxes=self.max_boxes, margin=0.1, database=True)
        if all(map(contest.admits, merged.planners(problem))) and (
            self.boxes == "always"
            or (self.boxes == "auto" and _fits(problem) and _wasteful(problem, winner))
        ):
            offer = yield from merged.offer(contest)
            if not isinstance(offer, Failure):
                winner = yield from contest.among(*planners, *offer.planners)
                if "boxes" in winner.plan_stats:
                    return offer.noted_in(winner)
        return winner


def _fits(problem: Problem) -> bool:
    sizes = problem.op.output_shape()[0], problem.sizes["m"], problem.sizes["n"]
    return math.prod(sizes) * ITEM_BYTES[problem.dtype] <= _MOST_DENSE_BYTES


def _wasteful(problem: Problem, winner: Trial) -> bool:
    narrow = problem.block["n"] < min(_NARROW, problem.sizes["n"]) and problem.density > 0
    return narrow or winner.plan_stats.get("padding", 0) > _MUCH_PADDING
