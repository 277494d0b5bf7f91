"""The one form that equal masks share, so that they have equal keys."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Grid, Kinds, Mask, Pair, Places, check_partial, grid_shape


def normal(
    shape: Pair,
    block: Pair,
    blocks: Grid,
    places: Places | None = None,
    patterns: Grid | None = None,
    kinds: Kinds | None = None,
    batch: int = 1,
) -> Mask:
    """It takes `blocks` over.

    The blocks at the ascending `places` have the elements `patterns[kinds]`, or without `kinds` a
    pattern each. Patterns may be empty, full or equal, and may have anything outside the matrix.
    """
    mask = Mask(shape, block, blocks, batch=batch)
    if places is not None and patterns is not None and places.size:
        kinds = np.arange(len(places), dtype=np.int32) if kinds is None else kinds
        mask = _with_patterns(mask, places, patterns, kinds)
    return _without_repeats(mask) if mask.layouts > 1 else mask


def distinct(patterns: Grid) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """One place of each different pattern, in an order that follows from them, and each one's own.

    Sorting hashes takes a tenth of the time that sorting the patterns does.
    """
    count, size = len(patterns), patterns.shape[1] * patterns.shape[2]
    octets = np.zeros((count, -(-size // 32) * 4), dtype=np.uint8)
    octets[:, : -(-size // 8)] = np.packbits(patterns.reshape(count, size), axis=1)
    words = octets.view("<u4")
    hashes = words.astype(np.uint64) @ _factors(words.shape[1])
    _, firsts, own = np.unique(hashes, return_index=True, return_inverse=True)
    if (words[firsts[own]] != words).any():
        _, firsts, own = np.unique(words, axis=0, return_index=True, return_inverse=True)
    return firsts, own


@functools.cache
def _factors(count: int) -> NDArray[np.uint64]:
    return np.random.PCG64(0).random_raw(count)


def _with_patterns(mask: Mask, places: Places, patterns: Grid, kinds: Kinds) -> Mask:
    """A pattern counts as another where the last row or column of blocks cuts it."""
    _, rows, columns = mask.blocks.shape
    cases = 4 * kinds.astype(np.int64)
    if mask.shape[0] % mask.block[0]:
        cases += 2 * (places // columns % rows == rows - 1)
    if mask.shape[1] % mask.block[1]:
        cases += places % columns == columns - 1
    occurs = np.bincount(cases) > 0
    used, case = np.flatnonzero(occurs), (np.cumsum(occurs, dtype=np.int32) - 1)[cases]
    corners = np.array([0, columns - 1, (rows - 1) * columns, rows * columns - 1])
    inside = mask.inside(corners)[used % 4]
    kept = patterns[used // 4] & inside
    some = np.any(kept, axis=(1, 2))
    is_partial = some & (kept != inside).any(axis=(1, 2))
    mask.blocks.flat[places] = some[case]
    if not is_partial.any():
        return mask
    kept, kind = kept[is_partial], np.zeros(len(used), dtype=np.int32)
    firsts, kind[is_partial] = distinct(kept)
    stays = is_partial[case]
    partial = places[stays].astype(np.int64, copy=False)
    return dataclasses.replace(
        mask, partial=partial, kinds=kind[case[stays]], patterns=kept[firsts]
    )


def _without_repeats(mask: Mask) -> Mask:
    """With one head if all heads agree, and with one sequence if all sequences do."""

    def agree(a: int, b: int) -> bool:
        pairs: Any = zip(_parts(mask, a), _parts(mask, b), strict=True)
        return a == b or all(np.array_equal(*pair) for pair in pairs)

    layouts, batch, heads = range(mask.layouts), mask.batch, mask.heads
    if all(agree(layout, layout - layout % mask.heads) for layout in layouts):
        heads = 1
    if all(agree(layout, layout % mask.heads) for layout in layouts):
        batch = 1
    return with_layouts(mask, batch, heads)


def with_layouts(mask: Mask, batch: int, heads: int) -> Mask:
    """With its layouts repeated, or cut down to the first."""
    if (batch, heads) == (mask.batch, mask.heads):
        return mask
    return joined([mask], batch, heads)


def joined(masks: Sequence[Mask], batch: int, heads: int) -> Mask:
    """Head h has the layout that masks[h % len(masks)] gives it. Patterns may then repeat."""
    shape, block = masks[0].shape, masks[0].block
    blocks = np.zeros(grid_shape(shape, block, batch * heads), dtype=bool)
    firsts = np.cumsum([0, *(len(mask.patterns) for mask in masks)]).tolist()
    places, kinds, count = [], [], 0
    for layout in range(batch * heads):
        sequence, head = divmod(layout, heads)
        mask = masks[part := head % len(masks)]
        blocks[layout], own, own_kinds = _parts(mask, mask.layout(sequence, head))
        check_partial(count := count + len(own))
        places.append(own + layout * blocks[0].size)
        kinds.append(own_kinds + firsts[part])
    patterns = np.concatenate([mask.patterns.reshape(-1, *block) for mask in masks])
    return Mask(
        shape, block, blocks, np.concatenate(places), np.concatenate(kinds), patterns, batch
    )


def _parts(mask: Mask, layout: int) -> tuple[Grid, Places, Kinds]:
    """Of one layout, with places that count from its first block."""
    size = mask.blocks[0].size
    own = slice(*np.searchsorted(mask.partial, [layout * size, (layout + 1) * size]))
    return mask.blocks[layout], mask.partial[own] - layout * size, mask.kinds[own]
