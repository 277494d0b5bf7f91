"""`plan=cubes`."""

import dataclasses
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.ops.base import Problem, Size
from orchestrator.planning import boxes
from orchestrator.planning.base import Planner
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.planners import Boxes
from orchestrator.planning.work import Work
from orchestrator.search.base import Errand, Search, Step, Trial
from orchestrator.search.plans.base import SearchContext, Strategy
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
        reply = yield Errand(partial(self.splits, context.problem))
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
