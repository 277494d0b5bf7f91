"""A plan, and the planners: the ways of covering the work that a back end can be asked for."""

import functools
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.masks.entries import MOST_ENTRIES
from orchestrator.ops.base import Problem, Role, Shape
from orchestrator.planning import projections
from orchestrator.planning.boxes import BoxArray, volumes
from orchestrator.planning.projections import Projection
from orchestrator.planning.tiles import Tiling, Work
from orchestrator.util.component import Component
from orchestrator.util.keys import digest

Tables = dict[str, np.ndarray]
PRODUCTS = "masked_matmul", "linear"  # The families of ops with a W and an I.


class Layout(StrEnum):
    """How a kernel stores its output.

    Packed blocks are (matrices / layouts, blocks, block rows, block columns). The blocks are in
    row-major order, one layout after the other, with zeros at the elements that the mask drops
    and where a block sticks out of the matrix. A matrix has no output mask applied to it. Entries
    are kept blocks of 1 x 1, whatever the mask's block is.
    """

    KEPT_BLOCKS = "kept_blocks"
    ALL_BLOCKS = "all_blocks"
    ENTRIES = "entries"
    MATRIX = "matrix"

    def stored(self, problem: Problem) -> NDArray[np.bool_]:
        """The blocks of each layout that the output holds."""
        grid = problem.masks["output"].blocks if self is Layout.KEPT_BLOCKS else True
        return np.broadcast_to(grid, (problem.layouts, problem.grid("m"), problem.grid("n")))

    def shape(self, problem: Problem) -> Shape:
        if self is Layout.MATRIX:
            return problem.op.output_shape()
        if self is Layout.ENTRIES:
            return problem.repeats, round(problem.masks["output"].kept), 1, 1
        blocks = int(np.count_nonzero(self.stored(problem)))
        return problem.repeats, blocks, problem.block["m"], problem.block["n"]


@dataclass(frozen=True, eq=False)
class Plan:
    """The tables that tell a kernel its work, its output's layout, and figures about both."""

    name: str
    layout: Layout
    tables: Tables = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)
    projections: dict[Role, Projection] = field(default_factory=dict)
    parts: dict[str, Projection] = field(default_factory=dict)  # Reordered, by their captions.

    @functools.cached_property
    def key(self) -> str:
        return digest(self.layout, self.tables)


def needs_compression(problem: Problem) -> bool:
    """Whether no kernel takes it in blocks. A library's dense routine still may."""
    return problem.by_entry or problem.op.family == "linear"


class Planner(Component):
    """Tells a back end how to cover the work."""

    if TYPE_CHECKING:  # A class attribute of some, and a field of others.

        @property
        def name(self) -> str: ...

    def unsuited(self, problem: Problem) -> str | None:
        """Why no back end could cover this problem in this way."""
        if needs_compression(problem):
            what = "a mask that is stored by entry" if problem.by_entry else "op=linear"
            return f"{what} has no plan {self.name}: use plan=auto"
        return None

    def layout(self, problem: Problem) -> Layout:
        return Layout.KEPT_BLOCKS if "output" in problem.masks else Layout.MATRIX


When = Literal["auto", "always", "never"]
TileSide = Annotated[int, Field(gt=0, le=4096)]


class Tiles(Planner):
    """One launch over gathered tiles, whose shape the back end chooses unless it is given here."""

    name: ClassVar[str] = "tiles"

    rows: TileSide | None = None
    columns: TileSide | None = None
    reorder: When = "auto"  # Attention's tokens.
    split: When = "auto"  # Attention's rows, among several jobs.

    @property
    def reorders(self) -> bool:
        """A tile's size counts whole blocks."""
        return self.reorder != "never" and self.rows is None and self.columns is None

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

    @property
    def reorders(self) -> bool:
        return False

    def unsuited(self, problem: Problem) -> str | None:
        return None

    def work(self, problem: Problem) -> Work:
        return Work.of(problem).dense()

    def layout(self, problem: Problem) -> Layout:
        return Layout.ALL_BLOCKS if "output" in problem.masks else Layout.MATRIX


class FinerTiles(Tiles):
    """Tiles on a weight's mask that is cut into smaller blocks than the problem's."""

    block: tuple[int, int]

    @property
    def name(self) -> str:  # type: ignore[override]
        return "tiles {}x{}".format(*self.block)


class Compressed(Planner):
    """The masked matrix is stored by element, so a kernel skips all that the mask drops."""

    def layout(self, problem: Problem) -> Layout:
        return Layout.ENTRIES if "output" in problem.masks else Layout.MATRIX

    def plan(self, problem: Problem, tables: Tables, split_ms: float | None = None) -> Plan:
        stats = {"padding": 0.0, "skipped_work": 1 - problem.density}
        stats |= {} if split_ms is None else {"split_ms": split_ms}
        return Plan(self.name, self.layout(problem), tables, stats)


class Csr(Compressed):
    """As compressed rows. An SDDMM's output is then by entry too."""

    name: ClassVar[str] = "csr"

    def unsuited(self, problem: Problem) -> str | None:
        is_product = problem.op.family in PRODUCTS
        if not is_product or list(problem.masks) not in (["weight"], ["output"]):
            return "plan=csr is for a product with one mask, on its weight or on its output"
        if (entries := round(next(iter(problem.masks.values())).kept)) > MOST_ENTRIES:
            return f"the mask keeps {entries:,} entries, and plan=csr takes {MOST_ENTRIES:,}"
        return None


class Bitmap(Compressed):
    """As bitmaps and values, which a GPU expands for its tensor cores."""

    name: ClassVar[str] = "bitmap"

    def unsuited(self, problem: Problem) -> str | None:
        if problem.op.family not in PRODUCTS or list(problem.masks) != ["weight"]:
            return "plan=bitmap is for a product with one mask, on its weight"
        if problem.by_entry or "W" not in problem.op.static_operands:
            return "plan=bitmap needs op.static_w=true, and a weight that is not stored by entry"
        return "plan=bitmap takes float16 and bfloat16" if problem.dtype == "float32" else None


class OnDevice(Planner):
    """Attention's kernel gets the mask in a short form, and plans it in each call."""

    name: ClassVar[str] = "device"

    form: Literal["auto", "ranges", "documents", "blocks"] = "auto"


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
        shown = projections.of_boxes(problem, boxes)
        return Plan(self.name, self.layout(problem), tables, stats, shown)


def _padding(work: Work, computed: float) -> float:
    """The share of the computed blocks that the masks would let a kernel skip."""
    return float(1 - work.needed / computed) if computed else 0.0
