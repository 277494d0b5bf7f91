"""Ways to make a mask, none of which holds all of its elements at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Grid, Mask, Pair, Places, check_partial, grid_shape

Integers = NDArray[np.integer[Any]]

_STRIP_ELEMENTS = 2**22


def normal(
    shape: Pair, block: Pair, blocks: Grid, places: Places | None = None, kept: Grid | None = None
) -> Mask:
    """The one form that equal masks share. It takes `blocks` over.

    `kept` has the elements of the blocks at the ascending `places`, which may be empty or full.
    """
    mask = Mask(shape, block, blocks)
    if places is not None and kept is not None and places.size:
        inside = mask.inside(places)
        kept = kept & inside
        blocks.flat[places] = some = kept.any(axis=(1, 2))
        partial = some & (kept != inside).any(axis=(1, 2))
        if partial.any():
            mask = Mask(shape, block, blocks, places[partial].astype(np.int64), kept[partial])
    if mask.heads == 1 or not (blocks == blocks[0]).all():
        return mask
    local = np.unique(mask.partial % blocks[0].size)
    first = mask.at(local)
    if any((mask.at(local + h * blocks[0].size) != first).any() for h in range(1, mask.heads)):
        return mask
    return normal(shape, block, blocks[:1].copy(), local, first)


def from_strips(shape: Pair, block: Pair, heads: int, strip: Callable[[int, slice], Grid]) -> Mask:
    """`strip` gives the elements of one head's rows."""
    blocks = np.zeros(grid_shape(shape, block, heads), dtype=bool)
    _, rows, columns = blocks.shape
    (bm, bn), outline = block, Mask(shape, block, blocks)
    step = max(1, _STRIP_ELEMENTS // (bm * bn * columns))
    places, elements, count = [], [], 0
    for head in range(heads):
        for top in range(0, rows, step):
            some = slice(top, min(rows, top + step))
            lines = np.zeros(((some.stop - top) * bm, columns * bn), dtype=bool)
            kept = strip(head, slice(top * bm, min(shape[0], some.stop * bm)))
            lines[: len(kept), : shape[1]] = kept
            cells = lines.reshape(-1, bm, columns, bn)
            blocks[head, some] = np.any(cells.any(axis=1), axis=2)
            i, j = np.nonzero(blocks[head, some])
            areas = outline.extents(0)[top + i] * outline.extents(1)[j]
            partial = np.count_nonzero(cells[i, :, j], axis=(1, 2)) < areas
            i, j = i[partial], j[partial]
            check_partial(count := count + len(i), block)
            places.append((head * rows + top + i) * columns + j)
            elements.append(cells[i, :, j])
    return normal(shape, block, blocks, np.concatenate(places), np.concatenate(elements))


def from_entries(shape: Pair, block: Pair, rows: Integers, columns: Integers) -> Mask:
    """The given elements, which may repeat."""
    blocks = np.zeros(grid_shape(shape, block), dtype=bool)
    (i, y), (j, x) = np.divmod(rows.astype(np.int64), block[0]), np.divmod(columns, block[1])
    places, which = np.unique(i * blocks.shape[2] + j.astype(np.int64), return_inverse=True)
    check_partial(len(places), block)
    kept = np.zeros((len(places), *block), dtype=bool)
    kept[which, y, x] = True
    return normal(shape, block, blocks, places, kept)


def from_intervals(shape: Pair, block: Pair, bounds: Callable[[Integers], Sequence[Any]]) -> Mask:
    """Each row keeps one run of columns. `bounds` gives its start and its end, from the rows."""
    _, rows, _ = grid_shape(shape, block)
    lines = np.arange(rows * block[0]).clip(max=shape[0] - 1).reshape(rows, block[0])
    start, end = (np.broadcast_to(bound, lines.shape) for bound in bounds(lines))
    left = np.arange(0, shape[1], block[1])
    right = np.minimum(left + block[1], shape[1])
    touched = (start.min(1)[:, None] < right) & (end.max(1)[:, None] > left)
    whole = (start.max(1)[:, None] <= left) & (end.min(1)[:, None] >= right)
    i, j = np.nonzero(touched & ~whole)
    check_partial(len(i), block)
    columns = (left[j, None] + np.arange(block[1]))[:, None, :]
    kept = (start[i, :, None] <= columns) & (columns < end[i, :, None])
    return normal(shape, block, touched[None], i * len(left) + j, kept)


def from_layout(shape: Pair, block: Pair, layout: Grid, unit: Pair) -> Mask:
    """A (heads, rows, columns) grid of blocks of another size, `unit`."""
    if unit[0] % block[0] or unit[1] % block[1]:
        columns = np.arange(shape[1]) // unit[1]

        def strip(head: int, rows: slice) -> Grid:
            lines: Grid = layout[head, np.arange(rows.start, rows.stop) // unit[0]][:, columns]
            return lines

        return from_strips(shape, block, len(layout), strip)
    _, rows, across = grid_shape(shape, block, len(layout))
    i, j = np.arange(rows) * block[0] // unit[0], np.arange(across) * block[1] // unit[1]
    return normal(shape, block, layout.take(i, axis=1).take(j, axis=2))


def by_head(masks: Sequence[Mask], heads: int) -> Mask:
    """Head h has the layout that masks[h % len(masks)] gives it."""
    mask = _stacked(masks, heads)
    return normal(mask.shape, mask.block, mask.blocks, mask.partial, mask.elements)


def _stacked(masks: Sequence[Mask], heads: int) -> Mask:
    shape, block = masks[0].shape, masks[0].block
    blocks = np.zeros(grid_shape(shape, block, heads), dtype=bool)
    size = blocks[0].size
    places, elements, count = [], [], 0
    for head in range(heads):
        mask = masks[head % len(masks)]
        blocks[head] = mask.blocks[head % mask.heads]
        own = mask.partial[mask.partial // size == head % mask.heads]
        check_partial(count := count + len(own), block)
        places.append(own % size + head * size)
        elements.append(mask.at(own))
    return Mask(shape, block, blocks, np.concatenate(places), np.concatenate(elements))


def combined(masks: Sequence[Mask], operation: Callable[[Grid, Grid], Grid]) -> Mask:
    """The union or the intersection."""
    heads = max(mask.heads for mask in masks)
    masks = [mask if mask.heads == heads else _stacked([mask], heads) for mask in masks]
    places = functools.reduce(np.union1d, (mask.partial for mask in masks))
    check_partial(len(places), masks[0].block)
    blocks = functools.reduce(operation, (mask.blocks for mask in masks)).copy()
    kept = functools.reduce(operation, (mask.at(places) for mask in masks))
    return normal(masks[0].shape, masks[0].block, blocks, places, kept)


def reblocked(mask: Mask, block: Pair) -> Mask:
    """The same elements in blocks of another size."""
    return mask if block == mask.block else from_strips(mask.shape, block, mask.heads, mask.rows)


def rows_from(mask: Mask, first: int) -> Mask:
    """Without the rows before `first`."""

    def strip(head: int, rows: slice) -> Grid:
        return mask.rows(head, slice(first + rows.start, first + rows.stop))

    return from_strips((mask.shape[0] - first, mask.shape[1]), mask.block, mask.heads, strip)


def inverted(mask: Mask) -> Mask:
    return normal(mask.shape, mask.block, ~mask.blocks, mask.partial, ~mask.elements)
