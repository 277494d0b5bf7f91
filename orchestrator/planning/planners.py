"""The ways of covering the work that a back end can be asked for."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from orchestrator.ops.base import Problem
from orchestrator.planning import projections
from orchestrator.planning.base import Layout, Plan, Planner, Tables
from orchestrator.planning.boxes import BoxArray, volumes
from orchestrator.planning.tiles import Tiling
from orchestrator.planning.work import Work

TileSide = Annotated[int, Field(gt=0, le=4096)]


class Tiles(Planner):
    """One launch over gathered tiles, whose shape the back end chooses unless it is given here."""

    name: ClassVar[str] = "tiles"

    rows: TileSide | None = None
    columns: TileSide | None = None

    def work(self, problem: Problem) -> Work:
        return Work.of(problem)

    def shape(self, work: Work, rows: int, columns: int) -> tuple[int, int]:
        """As many blocks as fit in rows x columns elements. A larger block is a tile."""
        height = (self.rows or rows) // work.block[0]
        return max(1, height), max(1, (self.columns or columns) // work.block[1])

    def plan(
        self,
        problem: Problem,
        tiling: Tiling,
        tables: Tables,
        split_ms: float,
        layout: Layout | None = None,
        computed: float | None = None,
    ) -> Plan:
        """`computed` counts blocks of M x N x K, for a kernel that skips some inside its tiles."""
        work, covered = Work.of(problem), int(tiling.widths.sum()) * tiling.height
        if computed is None:  # A back end may visit K in steps of several blocks.
            computed = tiling.computed * (tiling.work.block[2] // work.block[2])
        stats = {
            "tiles": len(tiling),
            "tile_fill": int(np.count_nonzero(tiling.work.output)) / covered if covered else 1.0,
            "padding": _padding(work, computed),
            "split_ms": split_ms,
        }
        layout = layout or self.layout(problem)
        return Plan(self.name, layout, tables, stats, projections.of_tiles(problem, tiling))


class Dense(Tiles):
    """Computes and stores every block, whatever the masks say."""

    name: ClassVar[str] = "dense"

    def work(self, problem: Problem) -> Work:
        return Work.of(problem).dense()

    def layout(self, problem: Problem) -> Layout:
        return Layout.ALL_BLOCKS if "output" in problem.masks else Layout.MATRIX


class Boxes(Planner):
    """A dense batched matmul for each of the given boxes."""

    name: str
    corners: tuple[int, ...]

    @classmethod
    def of(cls, name: str, boxes: BoxArray) -> "Boxes":
        return cls(name=name, corners=tuple(boxes.ravel().tolist()))

    @property
    def boxes(self) -> BoxArray:
        return np.array(self.corners, dtype=np.int64).reshape(-1, 2, 4)

    def plan(self, problem: Problem, tables: Tables) -> Plan:
        boxes = self.boxes
        stats = {"boxes": len(boxes), "padding": _padding(Work.of(problem), volumes(boxes).sum())}
        return Plan(
            self.name, self.layout(problem), tables, stats, projections.of_boxes(problem, boxes)
        )


def _padding(work: Work, computed: float) -> float:
    """The share of the computed blocks that the masks would let a kernel skip."""
    return float(1 - work.needed / computed) if computed else 0.0
