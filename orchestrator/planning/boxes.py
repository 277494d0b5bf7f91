"""Splits the work into dense boxes that don't overlap.

Boxes are an array (boxes, 2, 4): where each starts and ends, in layouts and in blocks of M, N
and K.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import MOST_BLOCKS, Grid
from orchestrator.planning.work import Work

BoxArray = NDArray[np.int64]
Granularity = tuple[int, int, int]  # Blocks along M, N and K that count as one.


def volumes(boxes: BoxArray) -> NDArray[np.int64]:
    return (boxes[..., 1, :] - boxes[..., 0, :]).prod(axis=-1)  # type: ignore[no-any-return]


def granularities(work: Work) -> Iterator[Granularity]:
    """Doubling from the mask's own block, up to one that spans everything."""
    for power in range((max(work.shape[1:]) - 1).bit_length() + 1):
        yield 2**power, 2**power, 2**power


def split(work: Work, granularity: Granularity, most: int) -> BoxArray | None:
    """None if that takes more than `most` boxes. Heads share boxes where they must."""
    layouts = work.shape[0]
    for heads in dict.fromkeys((1, layouts)):
        factors = (heads, *granularity)
        cells = math.prod(-(-size // f) for size, f in zip(work.shape, factors, strict=True))
        if cells <= MOST_BLOCKS and (boxes := _split(work.coarser(*factors), most)) is not None:
            return np.minimum(boxes * factors, work.shape)  # type: ignore[no-any-return]
    return None


def _split(work: Work, most: int) -> BoxArray | None:
    cells = np.broadcast_to(work.output[..., None], work.shape)
    if work.weight is not None:
        cells = cells & work.weight[:, :, None, :]
    if work.input is not None:
        cells = cells & work.input[:, None, :, :]
    corners = cells.copy()
    for axis in range(4):
        corners &= _run_starts(cells, axis)
    if np.count_nonzero(corners) > most:  # No box has two of these.
        return None
    axes = [axis for axis in (3, 2, 1) if work.shape[axis] > 1] or [3]
    runs = {axis: _runs(cells, axis) for axis in axes}
    options = []
    for first, *others in itertools.permutations(axes):
        boxes = runs[first]
        for axis in (*others, 0):
            boxes = _joined(boxes, axis)
        options.append(boxes)
    boxes = min(options, key=len)
    return boxes[np.lexsort(boxes[:, 0, ::-1].T)] if len(boxes) <= most else None


def _run_starts(cells: Grid, axis: int) -> Grid:
    starts = cells.copy()
    np.moveaxis(starts, axis, 0)[1:] &= ~np.moveaxis(cells, axis, 0)[:-1]
    return starts


def _runs(cells: Grid, axis: int) -> BoxArray:
    """The longest boxes that are one cell thick along the other axes."""
    lines = np.moveaxis(cells, axis, 3)
    edges = (_run_starts(lines, 3), _run_starts(lines[..., ::-1], 3)[..., ::-1])
    firsts, lasts = (np.unravel_index(np.flatnonzero(edge), lines.shape) for edge in edges)
    back = np.insert(np.arange(3), axis, 3)
    return np.stack([np.stack(firsts, axis=1), np.stack(lasts, axis=1) + 1], axis=1)[:, :, back]


def _joined(boxes: BoxArray, axis: int) -> BoxArray:
    """Join the boxes that follow each other along an axis, and agree on the others."""
    if not len(boxes):
        return boxes
    sections = np.delete(boxes, axis, axis=2).reshape(len(boxes), -1)
    order = np.lexsort((boxes[:, 0, axis], *sections.T))
    boxes, sections = boxes[order], sections[order]
    goes_on = (sections[1:] == sections[:-1]).all(axis=1)
    goes_on &= boxes[1:, 0, axis] == boxes[:-1, 1, axis]
    firsts, lasts = np.flatnonzero(~np.r_[False, goes_on]), np.flatnonzero(~np.r_[goes_on, False])
    return np.stack([boxes[firsts, 0], boxes[lasts, 1]], axis=1)
