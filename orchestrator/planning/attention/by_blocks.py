"""Jobs that have a few block rows with similar keys, as a tile does, and visit whole blocks."""

import math
from dataclasses import dataclass

import numpy as np

from orchestrator.masks.mask import WHOLE, Grid, Mask, as_matrix
from orchestrator.planning.attention.tables import (
    JobShape,
    JobTables,
    TableWriter,
    Visit,
    heads_to_pack,
)
from orchestrator.planning.planners import Tiles
from orchestrator.planning.similarity import Order
from orchestrator.planning.tiles import Tiler, Tiling


@dataclass(frozen=True)
class ByBlocks:
    """A job may have the queries of `group` heads.

    `members` layouts in a row get jobs with the same rows. The tiler has them as one layout.
    """

    mask: Mask
    planner: Tiles
    tiler: Tiler
    group: int = 1
    members: int = 1

    def pack(self, shape: JobShape) -> int:
        one_layout = self.mask.heads == 1
        return heads_to_pack(self.group, self.mask.shape[0], shape.rows) if one_layout else 1

    def tiling(self, shape: JobShape) -> Tiling:
        return self.tiler.tiling(*self._tile(shape))

    def steps(self, shape: JobShape) -> np.ndarray:
        """Of each thread block, or a few more, without making the tables."""
        (m, _), (bm, bn), found = self.mask.shape, self.mask.block, []
        for layout in range(self.mask.layouts // self.members):
            groups, _, counts = self.tiler.groups(layout, self._tile(shape)[0])
            rows = np.minimum(np.count_nonzero(groups >= 0, axis=1) * bm, m)
            jobs = -(-rows // (shape.rows // self.pack(shape)))
            found.append((-(-counts * bn // shape.step) * self.members).repeat(jobs))
        return np.concatenate(found)

    def tables(self, shape: JobShape, by_query: bool = False) -> JobTables:
        """With `by_query`, each row has bits of its own."""
        mask, pack, bm = self.mask, self.pack(shape), self.mask.block[0]
        grain = 1 if by_query or mask.partial.size or pack > 1 else math.gcd(bm, shape.rows)
        writer = TableWriter(shape, mask.heads, grain, pack, self.members)
        for layouts in np.arange(mask.layouts).reshape(-1, self.members).tolist():
            for lines, used in self._groups(layouts[0] // self.members, self._tile(shape)[0]):
                queries = (lines[:, None] * bm + np.arange(bm)).ravel()
                visits = [self._visit(shape, grain, layout, lines, used) for layout in layouts]
                writer.add(queries[queries < mask.shape[0]], visits)
        return writer.written()

    def _tile(self, shape: JobShape) -> tuple[int, int]:
        """In blocks."""
        return self.planner.shape(self.tiler.work, shape.rows // self.pack(shape), shape.step)

    def _groups(self, layout: int, height: int) -> list[tuple[Order, Order]]:
        """Block rows, and the block columns that they use. Rows with none need their zeros too."""
        groups, used, counts = self.tiler.groups(layout, height)
        found = [
            (group[group >= 0].astype(np.intp), used[end - count : end])
            for group, count, end in zip(groups, counts, np.cumsum(counts), strict=True)
        ]
        empty = np.flatnonzero(~self.tiler.work.output[layout].any(axis=1))
        return found + [(empty[at : at + height], used[:0]) for at in range(0, len(empty), height)]

    def _visit(self, shape: JobShape, grain: int, layout: int, lines: Order, used: Order) -> Visit:
        mask, n, bn = self.mask, self.mask.shape[1], self.mask.block[1]
        columns = (
            used[mask.blocks[layout, lines][:, used].any(axis=0)] if self.members > 1 else used
        )
        entries = mask.crossing(layout, lines, columns)
        is_plain = (entries == WHOLE).all(axis=0) & ((columns + 1) * bn <= n)
        order = np.argsort(~is_plain, kind="stable")
        runs = (columns[order, None] * bn + np.arange(0, bn, shape.run)).ravel()
        length = len(columns) * bn - max(0, int(columns.max(initial=-1) + 1) * bn - n)
        whole_steps = int(is_plain.sum()) * bn // shape.step
        skipped, offset = divmod(whole_steps * shape.step, bn)
        masked, end = entries[:, order[skipped:]], length - skipped * bn

        def kept() -> Grid:
            cells: Grid = as_matrix(mask.palette[:, ::grain][masked])
            return cells[:, offset:end]

        kind = masked.tobytes(), masked.shape, offset, end
        return Visit(layout, runs[runs < n], whole_steps, -(-length // shape.step), kept, kind)
