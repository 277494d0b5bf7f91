"""Masks from other masks. They work on each pattern once, however many blocks have it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from orchestrator.masks.build import from_strips
from orchestrator.masks.mask import Grid, Mask, Pair, check_partial, check_patterns, grid_shape
from orchestrator.masks.normal import joined, normal, with_layouts


def by_head(masks: Sequence[Mask], heads: int) -> Mask:
    """Head h has the layout that masks[h % len(masks)] gives it."""
    return _normal(joined(masks, max(mask.batch for mask in masks), heads))


def by_sequence(masks: Sequence[Mask]) -> Mask:
    """Sequence b has masks[b], which has one layout."""
    mask = joined(masks, 1, len(masks))
    return _normal(mask, batch=len(masks))


def combined(masks: Sequence[Mask], operation: Callable[[Grid, Grid], Grid]) -> Mask:
    """The union or the intersection."""

    def both(a: Mask, b: Mask) -> Mask:
        batch, heads = max(a.batch, b.batch), max(a.heads, b.heads)
        a, b = with_layouts(a, batch, heads), with_layouts(b, batch, heads)
        places = np.union1d(a.partial, b.partial)
        check_partial(len(places))
        pairs = a.entries(places).astype(np.int64) * len(b.palette) + b.entries(places)
        pairs, kinds = np.unique(pairs, return_inverse=True)
        check_patterns(len(pairs), a.block)
        patterns = operation(a.palette[pairs // len(b.palette)], b.palette[pairs % len(b.palette)])
        blocks = operation(a.blocks, b.blocks)
        return normal(a.shape, a.block, blocks, places, patterns, kinds.astype(np.int32), batch)

    return functools.reduce(both, masks)


def inverted(mask: Mask) -> Mask:
    parts = ~mask.blocks, mask.partial, ~mask.patterns, mask.kinds
    return normal(mask.shape, mask.block, *parts, mask.batch)


def transposed(mask: Mask) -> Mask:
    blocks = np.ascontiguousarray(mask.blocks.swapaxes(1, 2))
    layout, i, j = np.unravel_index(mask.partial, mask.blocks.shape)
    places = np.ravel_multi_index((layout, j, i), blocks.shape)
    order = np.argsort(places)
    parts = places[order], mask.kinds[order], mask.patterns.swapaxes(1, 2)
    return Mask(mask.shape[::-1], mask.block[::-1], blocks, *parts, mask.batch)


def broadcast(mask: Mask, shape: Pair) -> Mask:
    """With its only row or its only column repeated."""
    if shape == mask.shape:
        return mask
    grid = grid_shape(shape, mask.block, mask.layouts)
    is_partial = np.broadcast_to(mask.blocks & ~mask.whole(), grid)
    check_partial(int(np.count_nonzero(is_partial)))
    kinds = np.zeros(mask.blocks.shape, dtype=np.int32)
    kinds.flat[mask.partial] = mask.kinds
    rows, columns = (slice(1 if side == 1 else None) for side in mask.shape)
    patterns = np.broadcast_to(mask.patterns[:, rows, columns], (len(mask.patterns), *mask.block))
    parts = np.flatnonzero(is_partial), patterns, np.broadcast_to(kinds, grid)[is_partial]
    return normal(shape, mask.block, np.broadcast_to(mask.blocks, grid).copy(), *parts, mask.batch)


def reblocked(mask: Mask, block: Pair) -> Mask:
    """The same elements in blocks of another size."""
    if block == mask.block:
        return mask
    return from_strips(mask.shape, block, mask.layouts, mask.rows, mask.batch)


def rows_from(mask: Mask, first: int, shape: Pair | None = None) -> Mask:
    """Without the rows before `first`, and without what lies past this shape then."""
    shape = shape or (mask.shape[0] - first, mask.shape[1])

    def elements(layout: int, rows: slice) -> Grid:
        return mask.rows(layout, slice(first + rows.start, first + rows.stop))[:, : shape[1]]

    return from_strips(shape, mask.block, mask.layouts, elements, mask.batch)


def is_within_causal(mask: Mask) -> bool:
    """Whether no row keeps a column after its own number."""
    (bm, bn), (_, rows, columns) = mask.block, mask.blocks.shape
    top, left = np.arange(rows)[:, None] * bm, np.arange(columns) * bn
    is_above, reaches_above = left > top + bm - 1, left + bn - 1 > top
    for layout in range(mask.layouts):
        if (mask.blocks[layout] & is_above).any():
            return False
        i, j = np.nonzero(mask.blocks[layout] & reaches_above)
        is_later = left[j, None, None] + np.arange(bn) > top[i, None] + np.arange(bm)[:, None]
        if (mask.at((layout * rows + i) * columns + j) & is_later).any():
            return False
    return True


def _normal(mask: Mask, batch: int = 0) -> Mask:
    parts = mask.blocks, mask.partial, mask.patterns, mask.kinds
    return normal(mask.shape, mask.block, *parts, batch or mask.batch)
