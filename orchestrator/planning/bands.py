"""Plans a sparse W times a dense I, for kernels that read a packed copy of W.

A tile's rows share what they load of I, which pays for tall tiles. But the taller a tile, the more
of it is padding. So its rows are cut into bands and K into grains, and only the pieces, a band by a
grain, that hold some of a kept block are stored and multiplied.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Grid, Mask
from orchestrator.ops.base import Problem
from orchestrator.planning.copies import BoxProduct
from orchestrator.planning.planners import Plan, Tables, Tiles
from orchestrator.planning.tiles import Tiler, Work, pooled, within_limit

STEP = 64  # Values of k that a GPU gathers at a time.
_SLICE = 16
_LOOK_AHEAD = 8  # It reads so many steps' records at once.


@dataclass(frozen=True, eq=False)
class Bands:
    """A group is the rows of a tile. It visits the grains that one of its bands keeps."""

    tiler: Tiler
    height: int  # The block rows that were grouped together.
    layouts: Indices  # (groups,), in order.
    lines: Indices  # (groups, rows): rows of W, or -1.
    kept: Grid  # (groups, bands, grains)
    grain: int
    # If not 0, so many groups in a row visit the same steps, which are not gathered but whole.
    cluster: int = 0

    @property
    def band(self) -> int:
        return int(self.lines.shape[1] // self.kept.shape[1])

    @functools.cached_property
    def counts(self) -> NDArray[np.int64]:
        """Each group's pieces."""
        return np.count_nonzero(self.kept, axis=(1, 2))  # type: ignore[no-any-return]

    @functools.cached_property
    def grains(self) -> NDArray[np.int64]:
        """That each group visits."""
        return np.count_nonzero(self.visited, axis=1)  # type: ignore[no-any-return]

    @functools.cached_property
    def visited(self) -> Grid:
        """(groups, grains)"""
        needed: Grid = np.any(self.kept, axis=1)
        if not self.cluster:
            return needed
        steps = pooled(needed, self.cluster, slots := STEP // self.grain)
        return steps.repeat(self.cluster, axis=0).repeat(slots, axis=1)[:, : needed.shape[1]]

    @functools.cached_property
    def steps(self) -> NDArray[np.int64]:
        """Of each group. One that keeps nothing has a step with no piece."""
        return np.maximum(1, -(-self.grains * self.grain // STEP))

    def coarser(self, band: int, grain: int) -> "Bands":
        """In pieces whose sides are multiples of these ones'."""
        kept = pooled(self.kept, 1, band // self.band, grain // self.grain)
        return dataclasses.replace(self, kept=kept, grain=grain)

    def in_clusters(self, cluster: int) -> "Bands":
        """With each group cut into so many, which can then share their loads of I."""
        groups = len(self.lines) * cluster
        lines = self.lines.reshape(groups, -1)
        kept = self.kept.reshape(groups, -1, self.kept.shape[2])
        layouts = self.layouts.repeat(cluster)
        return dataclasses.replace(self, layouts=layouts, lines=lines, kept=kept, cluster=cluster)

    def in_order(self) -> Indices:
        """Each piece's group, band and first k."""
        within_limit(3 * int(self.counts.sum()))
        return (np.argwhere(self.kept) * (1, 1, self.grain)).astype(np.int32)

    def in_steps(self) -> tuple[Indices, Indices]:
        """The pieces step by step, and a record of each step.

        That has the step's four slices of 16 by their first k, or -1. Then come 64 bits, its first
        piece, and how many. The bits say which pieces exist, band by band, in their order.
        """
        slots, count, total = STEP // self.grain, self.kept.shape[1], int(self.steps.sum())
        within_limit(max(8 * total, 3 * int(self.counts.sum())))
        group, grain = np.nonzero(self.visited)
        shift = (np.cumsum(self.steps) - self.steps) * slots - np.cumsum(self.grains) + self.grains
        step, slot = np.divmod(np.arange(len(group)) + shift[group], slots)
        fronts = np.full((total, slots, self.grain // _SLICE), -1)
        fronts[step, slot] = grain[:, None] * self.grain + np.arange(0, self.grain, _SLICE)
        exists = np.zeros((total, count, slots), dtype=bool)
        exists[step, :, slot] = self.kept[group, :, grain]

        bits = np.pad(exists.reshape(total, -1), ((0, 0), (0, 64 - count * slots)))
        words = np.packbits(bits, axis=1, bitorder="little").view("<i4")
        counts = np.count_nonzero(bits, axis=1)
        fields = fronts.reshape(total, -1), words, np.cumsum(counts) - counts, counts
        records = np.pad(np.column_stack(fields), ((0, _LOOK_AHEAD), (0, 0)))
        step, band, slot = np.nonzero(exists)
        owners = np.repeat(np.arange(len(self.steps)), self.steps)
        pieces = np.column_stack([owners[step], band, fronts[step, slot, 0]])
        return pieces.astype(np.int32), records.astype(np.int32)

    def mask_to_apply(self, problem: Problem) -> Mask | None:
        """W's mask, if pieces would hold elements that it drops."""
        mask, work = problem.op.input_masks(problem).get("W"), self.tiler.work
        bm, _, bk = work.block
        one_block = self.height == 1 or bm % self.band == 0
        if mask and work.weight is not None and one_block and bk % self.grain == 0:
            return mask if mask.partial.size else None
        return mask

    def plan(
        self, problem: Problem, planner: Tiles, columns: int, tables: Tables, split_ms: float
    ) -> Plan:
        work = self.tiler.work
        bm, bn, bk = work.block
        blocks = int(self.counts.sum()) * self.band * self.grain / (bm * bk) * work.shape[2]
        tiling = self.tiler.tiling(self.height, max(1, columns // bn))
        # A block that sticks out of W counts whole.
        return planner.plan(problem, tiling, tables, split_ms, computed=max(blocks, work.needed))


def can_band(problem: Problem, planner: Tiles, work: Work) -> bool:
    """A box's product has to be a single kernel, which leaves no room for packing."""
    plain = planner.columns is None and not isinstance(problem.op, BoxProduct)
    something = work.weight is None or bool(work.weight.any())
    return plain and something and "output" not in problem.masks and work.input is None


def plan_bands(
    problem: Problem, planner: Tiles, tiler: Tiler, rows: int, band: int, grain: int
) -> Bands:
    """Similar block rows fill groups of `rows` rows."""
    work, m = tiler.work, problem.sizes["m"]
    (bm, _, bk), (height, _) = work.block, planner.shape(work, rows, 1)
    weight = work.weight
    if weight is None:
        weight = np.broadcast_to(True, (*work.shape[:2], work.depth))
    layouts, lines, kept = [], [], []
    for layout in range(work.shape[0]):
        members = tiler.groups(layout, height)[0]
        own = (members[:, :, None].astype(np.int64) * bm + np.arange(bm)).reshape(len(members), -1)
        own = np.pad(own, ((0, 0), (0, -own.shape[1] % rows)), constant_values=-1)
        own = np.where((own < 0) | (own >= m), -1, own).reshape(-1, rows)
        own = own[(own >= 0).any(axis=1)]
        # A band is made of runs of rows that each lie in one block.
        firsts = own[:, :: math.gcd(bm, band)].reshape(len(own), rows // band, -1)
        blocks = (weight[layout][firsts // bm] & (firsts >= 0)[..., None]).any(axis=2)
        layouts.append(np.full(len(own), layout, dtype=np.int32))
        lines.append(own.astype(np.int32))
        kept.append(_in_grains(blocks, bk, problem.sizes["k"], grain))
    owners = np.concatenate(layouts)
    return Bands(tiler, height, owners, np.concatenate(lines), np.concatenate(kept), grain)


def _in_grains(blocks: Grid, block: int, size: int, grain: int) -> Grid:
    """Along the last axis, whether a grain overlaps a kept block."""
    fronts = np.arange(0, size, grain)
    first, last = fronts // block, (np.minimum(fronts + grain, size) - 1) // block
    found: Grid = blocks.take(first, axis=-1)
    for offset in range(1, int((last - first).max()) + 1):
        found |= blocks.take(np.minimum(first + offset, last), axis=-1)
    return found
