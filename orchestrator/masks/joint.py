"""The share of a matrix product's work that its masks leave."""

from collections.abc import Mapping

import numpy as np

from orchestrator.masks.mask import Mask

_STRIP_ELEMENTS = 2**24


def joint_density(masks: Mapping[str, Mask]) -> float:
    """The share of (m, n, k) that all masks keep, which are keyed by their axes, such as "mk"."""
    if len(masks) < 2:
        return next((mask.density for mask in masks.values()), 1.0)
    # An axis is visited element by element only where both of its masks vary inside blocks.
    fine = {
        a: sum(a in axes and m.partial.size > 0 for axes, m in masks.items()) > 1 for a in "mnk"
    }
    lengths = {axes[i]: mask.extents(i) for axes, mask in masks.items() for i in (0, 1)}
    weights = {
        axis: np.full(sizes.sum(), 1 / sizes.sum()) if fine[axis] else sizes / sizes.sum()
        for axis, sizes in lengths.items()
    }
    side = int(lengths["m"][0]) if fine["m"] else 1
    step = max(1, _STRIP_ELEMENTS // (side * max(len(weights["n"]), len(weights["k"]))))
    heads, total = max(mask.heads for mask in masks.values()), 0.0
    for head in range(heads):
        whole = {
            axes: _shares(mask, head, slice(0, mask.blocks.shape[1]), *map(fine.__getitem__, axes))
            for axes, mask in masks.items()
            if "m" not in axes
        }
        for top in range(0, len(lengths["m"]), step):
            rows = slice(top, top + step)
            terms = weights | {"m": weights["m"][top * side : rows.stop * side]} | whole
            for axes in (axes for axes in masks if "m" in axes):
                terms[axes] = _shares(masks[axes], head, rows, fine["m"], fine[axes[1]])
            total += float(np.einsum(",".join(terms) + "->", *terms.values(), optimize=True))
    return min(1.0, total / heads)


def _shares(mask: Mask, head: int, rows: slice, *fine: bool) -> np.ndarray:
    """The kept share of each block of some block rows, or along a fine axis of each line."""
    extents = mask.extents(0)[rows], mask.extents(1)
    if not any(fine):
        shares = mask.blocks[head % mask.heads, rows].astype(np.float64)
        first = (head % mask.heads * mask.blocks.shape[1] + rows.start) * len(extents[1])
        own = (mask.partial >= first) & (mask.partial < first + shares.size)
        i, j = np.divmod(mask.partial[own] - first, len(extents[1]))
        shares[i, j] = mask.patterns.sum(axis=(1, 2))[mask.kinds[own]] / (
            extents[0][i] * extents[1][j]
        )
        return shares
    shares = mask.strip(head, rows.start, rows.stop).astype(np.float64)
    for axis, sizes in enumerate(extents):
        if not fine[axis]:
            sums = np.add.reduceat(shares, np.cumsum(sizes) - sizes, axis=axis)
            shares = sums / np.expand_dims(sizes, 1 - axis)
    return shares
