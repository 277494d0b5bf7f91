"""The values of the `plan` key."""

import numpy as np

from orchestrator.masks.base import Grid, Mask
from orchestrator.planning.base import Layout, Plan, Planner
from orchestrator.planning.tiles import cover


class Tiles(Planner):
    """Gathered tiles over the blocks that the mask keeps."""

    def plan(self, mask: Mask, tile: tuple[int, int]) -> Plan:
        return _tiled("tiles", Layout.KEPT_BLOCKS, mask.blocks[0], tile)


class Dense(Planner):
    """Computes and stores every block, whatever the mask says."""

    def plan(self, mask: Mask, tile: tuple[int, int]) -> Plan:
        return _tiled("dense", Layout.ALL_BLOCKS, np.ones_like(mask.blocks[0]), tile)


def _tiled(name: str, layout: Layout, grid: Grid, tile: tuple[int, int]) -> Plan:
    tables = cover(grid, *tile)
    widths = tables["widths"]
    computed = int(widths.sum()) * tile[0]
    stats: dict[str, float] = {
        "tiles": int(np.count_nonzero(widths)),
        "tile_fill": int(np.count_nonzero(grid)) / computed if computed else 1.0,
    }
    return Plan(name, layout, tables, stats)
