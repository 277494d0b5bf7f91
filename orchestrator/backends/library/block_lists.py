"""A mask as the tables that FlexAttention and FlashAttention take, and the plan that has them."""

import time

import numpy as np

from orchestrator.masks.algebra import reblocked
from orchestrator.masks.mask import FIRST_PATTERN, Grid, Mask, Pair
from orchestrator.planning.planners import Layout, Plan, Tables
from orchestrator.planning.tiles import pooled

LISTS = "partial_counts", "partial_blocks", "full_counts", "full_blocks"


def listed(grid: Grid, batch: int) -> list[np.ndarray]:
    """For each block row, how many blocks it has, and their columns first."""
    grid = grid.reshape(batch, -1, *grid.shape[1:])
    tables = grid.sum(axis=3), np.argsort(~grid, axis=3, kind="stable")
    return [np.ascontiguousarray(table, np.int32) for table in tables]


def lookup(mask: Mask) -> tuple[str, Tables]:
    """An expression of batch, head, i and j that reads the mask from these tables."""
    (bm, bn), layout = mask.block, "head" if mask.heads > 1 else "0"
    layout = f"batch * {mask.heads} + {layout}" if mask.batch > 1 else layout
    rule = f"kinds[{layout}, i // {bm}, j // {bn}]"
    if not mask.partial.size:
        return rule, {"kinds": mask.blocks}
    kinds = mask.blocks.astype(np.int32)  # Kinds 0 and 1 are the empty and the whole block.
    kinds.flat[mask.partial] = FIRST_PATTERN + mask.kinds
    return f"elements[{rule}, i % {bm}, j % {bn}]", {"kinds": kinds, "elements": mask.palette}


class Blocks:
    """A mask in a peer's blocks: those that it keeps anything of, and those that it keeps whole."""

    def __init__(self, mask: Mask, block: Pair) -> None:
        self._started, self._mask, self._block = time.perf_counter(), mask, block
        if block[0] % mask.block[0] or block[1] % mask.block[1]:
            mask = reblocked(mask, block)
        factors = 1, block[0] // mask.block[0], block[1] // mask.block[1]
        self.kept, self.whole = pooled(mask.blocks, *factors), ~pooled(~mask.whole(), *factors)

    def lists(self, by_key: bool = False) -> Tables:
        grids = (grid.mT if by_key else grid for grid in (self.kept & ~self.whole, self.whole))
        lists = (table for grid in grids for table in listed(grid, self._mask.batch))
        return dict(zip(LISTS, lists, strict=True))

    def plan(self, name: str, tables: Tables) -> Plan:
        blocks = int(np.count_nonzero(self.kept))
        needed = np.count_nonzero(self._mask.blocks) * np.prod(self._mask.block)
        stats = {
            "tiles": blocks,
            "padding": max(0.0, float(1 - needed / blocks / np.prod(self._block)))
            if blocks
            else 0.0,
            "split_ms": (time.perf_counter() - self._started) * 1e3,
        }
        return Plan(name, Layout.MATRIX, tables, stats)
