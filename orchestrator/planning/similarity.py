"""Finds the rows of a grid that are alike, wherever they lie."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Grid

Bits = NDArray[np.uint64]  # A grid with 64 columns to the word.
Order = NDArray[np.intp]

# Comparing all pairs of rows may take this many words. Past that, rows are compared in sections.
_COMPARISONS = 2**31
_SECTION = (512, 8192)


def packed(grid: Grid, word_bytes: int = 8) -> Bits:
    octets = np.packbits(grid, axis=-1, bitorder="little")
    words = np.zeros(
        (*grid.shape[:-1], -(-octets.shape[-1] // word_bytes) * word_bytes), dtype=np.uint8
    )
    words[..., : octets.shape[-1]] = octets
    return words.view(f"<u{word_bytes}")


def unpacked(bits: Bits, columns: int) -> Grid:
    return np.unpackbits(bits.view(np.uint8), axis=-1, count=columns, bitorder="little").view(bool)


def count(bits: Bits) -> NDArray[np.int64]:
    return np.asarray(np.bitwise_count(bits).sum(axis=-1, dtype=np.int64))


def chain(bits: Bits, grids: int = 1) -> Order:
    """An order in which each row is followed by the one most like it, of those that are left.

    It is for one of so many `grids`, which share the time.
    """
    if not len(bits):
        return np.empty(0, dtype=np.intp)
    whole_rows = np.ascontiguousarray(bits).view(f"V{8 * bits.shape[1]}").ravel()
    _, firsts, kinds = np.unique(whole_rows, return_index=True, return_inverse=True)
    comparisons = min(_COMPARISONS, 4 * _COMPARISONS // grids)
    size = int(np.clip(comparisons // (len(firsts) * bits.shape[1]), *_SECTION))
    # np.unique has sorted the rows by content, so a section has rows that start alike.
    orders = [
        _nearest_first(bits, np.sort(firsts[at : at + size])) for at in range(0, len(firsts), size)
    ]
    rank = np.empty(len(bits), dtype=np.intp)
    rank[np.concatenate(orders)] = np.arange(len(firsts))
    return np.argsort(rank[firsts[kinds]], kind="stable")


def _nearest_first(bits: Bits, rows: Order) -> Order:
    """Start at the first row, and always step to the nearest. Ties go to the lowest index."""
    words, rows = np.ascontiguousarray(bits[rows].T), rows.copy()

    def apart(some: slice | Order, row: int, first: int) -> NDArray[np.int32]:
        differences = np.bitwise_count(words[some, first:] ^ words[some, row, None])
        return np.asarray(differences.sum(axis=0, dtype=np.int32))

    distances = apart(slice(None), 0, 0)
    for done in range(1, len(rows) - 1):
        nearest = np.flatnonzero(distances[done:] == distances[done:].min())
        best = done + nearest[rows[done + nearest].argmin()]
        if best != done:
            for array in (words.T, rows, distances):
                array[[done, best]] = array[[best, done]]
        # Neighbours in the chain mostly differ in a few words, and only those change the distances.
        changed = np.flatnonzero(words[:, done] != words[:, done - 1])
        if 4 * len(changed) < len(words):
            distances[done:] += apart(changed, done, done) - apart(changed, done - 1, done)
        else:
            distances[done:] = apart(slice(None), done, done)
    return rows


def cut(order: Order, features: Sequence[Bits], height: int) -> list[Order]:
    """Cut a chain into the groups of at most `height` rows that cost the least in all.

    A group costs the product of the columns that it uses in each feature, plus one each, however
    many rows it has.
    """
    total = len(order)
    height = min(height, total)
    costs = np.ones((total, height))
    for feature in features:
        rows = feature[order]
        union = rows.copy()
        for size in range(height):
            union[: total - size] |= rows[size:]
            costs[:, size] *= count(union) + 1
    rest = np.full(total + height + 1, np.inf)
    rest[total] = 0
    sizes = np.empty(total, dtype=np.intp)
    for start in reversed(range(total)):
        options = costs[start] + rest[start + 1 : start + 1 + height]
        sizes[start] = height - options[::-1].argmin()  # Of equals, the fullest group.
        rest[start] = options[sizes[start] - 1]
    groups, start = [], 0
    while start < total:
        groups.append(np.sort(order[start : start + sizes[start]]))
        start += sizes[start]
    return groups
