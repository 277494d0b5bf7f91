"""Covers a grid of blocks with gathered tiles.

A tile is any few block rows crossed with any few block columns; they need not be neighbours.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.base import Grid, Indices

# Rows look for partners among this many neighbours, which keeps planning linear in the grid.
_NEIGHBOURHOOD = 512


def cover(grid: Grid, height: int, width: int) -> dict[str, Indices]:
    """Tables of tiles that hold every true block of `grid` exactly once.

    `rows` (tiles, height) and `cols` (tiles, width) are block indices. Unused places hold 0, so
    that they are safe to load from. `slots` (tiles, height, width) is each block's place in the
    packed output, or -1 for padding. `widths` (tiles) counts the columns in use, which come
    first. An empty grid gets one tile of padding.
    """
    counts = grid.sum(axis=1)
    first_slots = np.cumsum(counts) - counts
    parts = [_cut(grid, group, first_slots, height, width) for group in _groups(grid, height)]
    parts = parts or [_cut(grid, np.empty(0, dtype=np.intp), first_slots, height, width)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _groups(grid: Grid, height: int) -> Iterator[NDArray[np.intp]]:
    """Group each non-empty row with the rows that differ from it in the fewest columns."""
    occupied = np.flatnonzero(grid.any(axis=1))
    if height == 1:
        yield from occupied[:, None]
        return
    for start in range(0, len(occupied), _NEIGHBOURHOOD):
        rows = occupied[start : start + _NEIGHBOURHOOD]
        patterns = grid[rows].astype(np.float32)
        shared = patterns @ patterns.T
        distance = shared.diagonal()[:, None] + shared.diagonal() - 2 * shared
        free = np.arange(len(rows))
        while free.size:
            nearest = np.argsort(distance[free[0], free], kind="stable")[:height]
            yield rows[np.sort(free[nearest])]
            free = np.delete(free, nearest)


def _cut(
    grid: Grid, group: NDArray[np.intp], first_slots: NDArray[np.intp], height: int, width: int
) -> dict[str, Indices]:
    """Cut the columns that any row of the group needs into tiles."""
    used = np.flatnonzero(grid[group].any(axis=0))
    kept = grid[np.ix_(group, used)]
    tiles = max(1, -(-len(used) // width))
    rows = np.zeros((tiles, height), dtype=np.int32)
    rows[:, : len(group)] = group
    cols = np.zeros(tiles * width, dtype=np.int32)
    cols[: len(used)] = used
    slots = np.full((height, tiles * width), -1, dtype=np.int32)
    places = first_slots[group, None] + np.cumsum(kept, axis=1) - 1
    slots[: len(group), : len(used)] = np.where(kept, places, -1)
    return {
        "rows": rows,
        "cols": cols.reshape(tiles, width),
        "slots": np.ascontiguousarray(slots.reshape(height, tiles, width).swapaxes(0, 1)),
        "widths": np.minimum(width, len(used) - width * np.arange(tiles)).astype(np.int32),
    }
