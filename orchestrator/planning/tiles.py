"""The blocks of M x N x K that a product needs, and gathered tiles that cover them.

A tile is any few block rows crossed with any few block columns, which need not be neighbours. It
visits the blocks of K that one of its rows and one of its columns both keep.
"""

import functools
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.base import Indices
from orchestrator.masks.joint import joint_density
from orchestrator.masks.mask import Grid, Mask
from orchestrator.ops.base import Problem
from orchestrator.planning import similarity
from orchestrator.planning.reordering import reordered
from orchestrator.planning.similarity import Bits, Order, packed
from orchestrator.util.errors import StageError, Status


@dataclass(frozen=True, eq=False)
class Work:
    """Block (i, j, d) of a layout is needed where output[i, j], weight[i, d] and input[j, d].

    Each grid has the layouts as its first axis. An operand that keeps every block has none.
    """

    block: tuple[int, int, int]
    depth: int  # Blocks along K.
    output: Grid
    weight: Grid | None = None
    input: Grid | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Work":
        layouts, (rows, columns, depth) = problem.layouts, map(problem.grid, "mnk")
        grids = {r: mask.blocks for r, mask in problem.masks.items() if mask.block_density < 1}
        weight, input_ = grids.get("weight"), grids.get("input")
        return cls(
            (problem.block["m"], problem.block["n"], problem.block["k"]),
            depth,
            np.broadcast_to(grids.get("output", True), (layouts, rows, columns)),
            None if weight is None else np.broadcast_to(weight, (layouts, rows, depth)),
            None if input_ is None else np.broadcast_to(input_.mT, (layouts, columns, depth)),
        )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        layouts, rows, columns = self.output.shape
        return layouts, rows, columns, self.depth

    @property
    def skips_k(self) -> bool:
        return self.weight is not None or self.input is not None

    @functools.cached_property
    def packed_operands(self) -> tuple[Bits | None, ...]:
        return tuple(None if grid is None else packed(grid) for grid in (self.weight, self.input))

    @functools.cached_property
    def needed(self) -> int:
        """How many blocks."""
        if not self.skips_k:
            return int(np.count_nonzero(self.output)) * self.depth
        grids = {"mn": self.output, "mk": self.weight, "nk": self.input}
        masks = {
            axes: Mask((grid.shape[1], grid.shape[2]), (1, 1), grid)
            for axes, grid in grids.items()
            if grid is not None and not grid.all()
        }
        return round(joint_density(masks) * self.output.size * self.depth)

    def dense(self) -> "Work":
        return Work(self.block, self.depth, np.broadcast_to(True, self.output.shape))

    def coarser(self, heads: int = 1, m: int = 1, n: int = 1, k: int = 1) -> "Work":
        """With so many layouts and blocks as one, which is needed if any of them is."""
        return Work(
            (self.block[0] * m, self.block[1] * n, self.block[2] * k),
            -(-self.depth // k),
            pooled(self.output, heads, m, n),
            None if self.weight is None else pooled(self.weight, heads, m, k),
            None if self.input is None else pooled(self.input, heads, n, k),
        )


def pooled(grid: Grid, *factors: int) -> Grid:
    for axis, factor in enumerate(factors):
        if factor > 1:
            lines = np.moveaxis(grid, axis, 0)
            merged = lines[::factor].copy(order="K")
            for offset in range(1, min(factor, len(lines))):
                merged[: len(lines[offset::factor])] |= lines[offset::factor]
            grid = np.moveaxis(merged, 0, axis)
    return grid


MOST_TABLE_ENTRIES = 2**28
_TILES_AT_ONCE = 2**12
_SMALL_BLOCK, _USUAL_TILE = 8, 64  # Rows.
_DEEP = 256  # Values of k.


@dataclass(frozen=True, eq=False)
class Tiling:
    """Each array has an entry for each tile. Places in use come first, and the others hold -1."""

    work: Work
    layouts: Indices
    rows: Indices  # (tiles, height)
    cols: Indices  # (tiles, width)
    depths: Indices  # How many blocks of K it visits.

    def __len__(self) -> int:
        return len(self.layouts)

    @property
    def height(self) -> int:
        return int(self.rows.shape[1])

    @property
    def width(self) -> int:
        return int(self.cols.shape[1])

    @functools.cached_property
    def widths(self) -> NDArray[np.int64]:
        return np.count_nonzero(self.cols >= 0, axis=1)  # type: ignore[no-any-return]

    @property
    def computed(self) -> int:
        """Blocks of M x N x K. A kernel stops at a tile's last column, but not at its last row."""
        return int(self.widths @ self.depths) * self.height

    def k_blocks(self, tiles: NDArray[np.integer]) -> Grid:
        """For some tiles, whether they visit each block of K."""
        if not self.work.skips_k:
            return np.ones((len(tiles), self.work.depth), dtype=bool)
        bits = _k_bits(self.work, self.layouts[tiles], self.rows[tiles], self.cols[tiles])
        return similarity.unpacked(bits, self.work.depth)

    def ordered(self, order: Order) -> "Tiling":
        arrays = self.layouts, self.rows, self.cols, self.depths
        return Tiling(self.work, *(array[order] for array in arrays))

    def tables(self) -> dict[str, Indices]:
        """What a kernel reads. Unused places hold 0, so that they are safe to load from.

        `slots` (tiles, height, width) is each block's place in the packed output, or -1 for
        padding. A tile's blocks of K are `depths` entries of `ks`, from its entry in `starts`.
        """
        within_limit(self.rows.size * self.width)
        output = self.work.output
        rows, cols = self.rows.clip(min=0), self.cols.clip(min=0)
        places = self.layouts[:, None, None], rows[:, :, None], cols[:, None, :]
        kept = output[places] & (self.rows >= 0)[:, :, None] & (self.cols >= 0)[:, None, :]
        counts = np.cumsum(output, dtype=np.int32).reshape(output.shape)
        tables = {
            "rows": rows,
            "cols": cols,
            "slots": np.where(kept, counts[places] - 1, -1),
            "widths": self.widths,
        }
        if len(output) > 1:
            tables["layouts"] = self.layouts
        if self.work.skips_k:
            tables |= self._k_lists()
        return {name: np.ascontiguousarray(table, np.int32) for name, table in tables.items()}

    def _k_lists(self) -> dict[str, NDArray[np.int64]]:
        owners = which = np.arange(len(self))
        if self.work.input is None:  # Tiles of the same rows share one list.
            groups = self.layouts.astype(np.int64) * self.work.shape[1] + self.rows[:, 0]
            _, owners, which = np.unique(groups, return_index=True, return_inverse=True)
        lengths = self.depths[owners].astype(np.int64)
        within_limit(int(lengths.sum()))
        lists = [np.zeros(0, dtype=np.int32)]
        for at in range(0, len(owners), _TILES_AT_ONCE):
            blocks = self.k_blocks(owners[at : at + _TILES_AT_ONCE])
            lists.append(np.nonzero(blocks)[1].astype(np.int32))
        starts = np.cumsum(lengths) - lengths
        # The last entry is for a tile that visits nothing, and still looks at its list.
        return {"starts": starts[which], "depths": self.depths, "ks": np.concatenate([*lists, [0]])}


class Tiler:
    """Tilings of one work in any shape. They share the search for similar rows."""

    def __init__(self, work: Work) -> None:
        self.work, self._started = work, time.perf_counter()
        self.groups = functools.cache(self._find_groups)
        self._orders = functools.cache(self._find_orders)
        self._column_order = functools.cache(self._find_column_order)
        self.tiling = functools.cache(self._tiling)

    @property
    def elapsed_ms(self) -> float:
        return (time.perf_counter() - self._started) * 1e3

    def _tiling(self, height: int, width: int) -> Tiling:
        """Tiles of at most `height` block rows and `width` block columns."""
        parts = [self._cut(layout, height, width) for layout in range(self.work.shape[0])]
        layouts = np.repeat(np.arange(len(parts), dtype=np.int32), [len(rows) for rows, _ in parts])
        rows, cols = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        depths = np.full(len(rows), self.work.depth, dtype=np.int32)
        for at in range(0, len(rows) if self.work.skips_k else 0, _TILES_AT_ONCE):
            some = slice(at, at + _TILES_AT_ONCE)
            visited = _k_bits(self.work, layouts[some], rows[some], cols[some])
            depths[some] = similarity.count(visited)
        return Tiling(self.work, layouts, rows, cols, depths)

    def _cut(self, layout: int, height: int, width: int) -> tuple[Indices, Indices]:
        """Cut the columns that each group of rows uses into tiles."""
        groups, used, counts = self.groups(layout, height)
        tiles = -(-counts // width)
        within_limit(int(tiles.sum()) * max(height, width))
        firsts = np.cumsum(tiles) - tiles
        cols = np.full((int(tiles.sum()), width), -1, dtype=np.int32)
        shift = firsts * width - (np.cumsum(counts) - counts)
        cols.ravel()[np.arange(len(used)) + np.repeat(shift, counts)] = used
        rows = np.repeat(groups, tiles, axis=0)
        if self.work.block[2] * self.work.depth > _DEEP:
            # I is then what fills the caches, so tiles of the same columns follow each other.
            order = np.argsort(np.arange(len(rows)) - np.repeat(firsts, tiles), kind="stable")
            return rows[order], cols[order]
        return rows, cols

    def _find_groups(self, layout: int, height: int) -> tuple[Indices, Order, Order]:
        """Groups of rows, the columns that they use one after the other, and how many each."""
        output = self.work.output[layout]
        groups = np.flatnonzero(output.any(axis=1)).astype(np.int32)[:, None]
        if height > 1:
            members = sorted(self._cheapest_cut(layout, height), key=lambda group: group[0])
            groups = np.full((len(members), height), -1, dtype=np.int32)
            for group, rows in zip(groups, members, strict=True):
                group[: len(rows)] = rows
        order = self._column_order(layout)
        used = output[np.where(groups < 0, groups[:, :1], groups)].any(axis=1)
        places = np.flatnonzero(used if self.work.input is None else used[:, order])
        return groups, order[places % len(order)], np.count_nonzero(used, axis=1)

    def _cheapest_cut(self, layout: int, height: int) -> list[Order]:
        orders, features = self._orders(layout)
        cuts = [similarity.cut(order, features, height) for order in orders]

        def columns(groups: list[Order]) -> int:
            return sum(int(similarity.count(np.bitwise_or.reduce(features[0][g]))) for g in groups)

        return min(cuts, key=columns) if len(cuts) > 1 else cuts[0]

    def _find_orders(self, layout: int) -> tuple[list[Order], list[Bits]]:
        """The chain, and for an output of small blocks the order that attention gives tokens."""
        grids = (self.work.output, self.work.weight)
        features = [similarity.packed(grid[layout]) for grid in grids if grid is not None]
        occupied = np.flatnonzero(features[0].any(axis=1))
        rows = np.hstack(features)[occupied]
        orders = [similarity.chain(rows, len(self.work.output))]
        if not self.work.skips_k and self.work.block[0] <= _SMALL_BLOCK:
            orders.append(reordered(rows, _USUAL_TILE // self.work.block[0]))
        return [occupied[order] for order in orders], features

    def _find_column_order(self, layout: int) -> Order:
        if self.work.input is None:
            return np.arange(self.work.shape[2])
        return similarity.chain(similarity.packed(self.work.input[layout]))


def _k_bits(work: Work, layouts: Indices, *lines: Indices) -> Bits:
    """The blocks of K that tiles visit, from their layouts, rows and columns."""
    unions: list[Bits] = [
        np.bitwise_or.reduce(bits[layouts[:, None], np.where(at < 0, at[:, :1], at)], axis=1)
        for bits, at in zip(work.packed_operands, lines, strict=True)
        if bits is not None
    ]
    return unions[0] & unions[-1]


def within_limit(entries: int) -> None:
    if entries > MOST_TABLE_ENTRIES:
        message = f"a table of tiles would have over {MOST_TABLE_ENTRIES:,} entries"
        raise StageError(Status.UNSUPPORTED, f"{message}: use larger blocks")
