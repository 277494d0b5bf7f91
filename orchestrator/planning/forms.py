"""The forms of a mask that is planned in each call, and how a mask is put into them."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Mask, Pair, as_matrix
from orchestrator.util.errors import StageError, Status

FormName = Literal["ranges", "documents", "blocks", "array"]
Arrays = dict[str, NDArray[np.int64]]

MOST_RANGES = 16  # For each query, of those that are taken from a mask.
_ROWS_AT_ONCE = 256


class Form(NamedTuple):
    """What a launch must know of the array `source`, whose axes are (batch, heads, rows, items).

    ranges: query i keeps the keys from source[i, r] to before ends[i, r], for each item r.
    blocks: the queries of block row i keep the block columns source[i, r].
    documents: there is one row, with each key's document. The queries are the last tokens.
    array: a boolean for each query and key.
    """

    name: FormName
    batch: int  # 1 if it doesn't differ by sequence.
    heads: int
    items: int
    strides: tuple[int, ...]  # In elements: those of `source`, and then those of `ends`.
    block: Pair = (1, 1)
    causal: bool = False  # Of documents.


def of_mask(mask: Mask, name: str) -> tuple[Form, Arrays]:
    """`auto` is blocks for a mask of whole blocks, and else documents where they give the mask."""
    if name == "blocks" or (name == "auto" and not mask.partial.size):
        return _as_blocks(mask)
    if (ranges := ranges_of(mask, MOST_RANGES)) is None:
        raise _refusal(f"a query keeps more than {MOST_RANGES} ranges of keys")
    starts, ends = ranges
    if name != "ranges" and (documents := as_documents(mask, starts, ends)):
        return documents
    if name == "documents":
        raise _refusal("the mask is not one of documents that follow each other")
    return _form("ranges", mask, source=starts, ends=ends)


def _form(
    name: FormName, mask: Mask, causal: bool = False, **arrays: NDArray[np.int64]
) -> tuple[Form, Arrays]:
    """The arrays are (layouts, rows, items)."""
    _, rows, items = arrays["source"].shape
    strides = (mask.heads * rows * items, rows * items, items, 1) * len(arrays)
    block = mask.block if name == "blocks" else (1, 1)
    return Form(name, mask.batch, mask.heads, items, strides, block, causal), arrays


def _as_blocks(mask: Mask) -> tuple[Form, Arrays]:
    if mask.partial.size:
        raise _refusal("the mask has partly filled blocks")
    counts = np.count_nonzero(mask.blocks, axis=2)
    lists = np.full((*counts.shape, max(1, counts.max())), -1, dtype=np.int64)
    lists[np.arange(lists.shape[2]) < counts[..., None]] = np.nonzero(mask.blocks)[2]
    return _form("blocks", mask, source=lists)


def ranges_of(mask: Mask, most: int) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
    """Each query's starts and ends, padded with zeros, unless one has more than `most` ranges."""
    m, bm = mask.shape[0], mask.block[0]
    if mask.block != (1, 1) and not mask.partial.size:  # Its blocks have the same ranges.
        found = ranges_of(Mask(mask.blocks.shape[1:], (1, 1), mask.blocks), most)
        if found is None:
            return None
        starts, ends = (
            (x * mask.block[1]).clip(max=mask.shape[1]).repeat(bm, 1)[:, :m] for x in found
        )
        return starts, ends
    bounds = np.zeros((mask.layouts, m, 2), dtype=np.int64)
    for layout, top in np.ndindex(mask.layouts, -(-m // _ROWS_AT_ONCE)):
        rows = slice(top * _ROWS_AT_ONCE, min(m, (top + 1) * _ROWS_AT_ONCE))
        keys, entries = mask.reach(layout, rows)
        if not len(keys):
            continue
        kept = as_matrix(mask.palette[entries])[rows.start % bm :][: rows.stop - rows.start]
        # A dropped column stands after each run of neighbours.
        lasts = np.flatnonzero(np.diff(keys, append=-1) != 1)
        kept = np.insert(kept[:, : len(keys)], lasts + 1, False, axis=1)
        keys = np.insert(keys, lasts + 1, keys[lasts] + 1)
        row, column = np.nonzero(np.diff(kept, axis=1, prepend=False))
        counts = np.bincount(row, minlength=len(kept))
        if counts.max() > 2 * most:
            return None
        if (more := counts.max() - bounds.shape[2]) > 0:
            bounds = np.pad(bounds, ((0, 0), (0, 0), (0, more)))
        bounds[layout, rows][np.arange(bounds.shape[2]) < counts[:, None]] = keys[column]
    return bounds[:, :, ::2].copy(), bounds[:, :, 1::2].copy()


def as_documents(
    mask: Mask, starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> tuple[Form, Arrays] | None:
    """A document goes by its first token, and keys that no query keeps by -1."""
    (m, n), first = mask.shape, mask.shape[1] - mask.shape[0]
    if starts.shape[2] > 1 or first < 0:
        return None
    starts, ends, own = starts[..., 0], ends[..., 0], np.arange(first, n)
    ids = np.full((mask.layouts, n), -1, dtype=np.int64)
    ids[:, :first] = np.where(np.arange(first) >= starts[:, :1], starts[:, :1], -1)
    ids[:, first:] = starts
    if (np.diff(ids) < 0).any():
        return None
    low, high = (
        np.array([np.searchsorted(row, row[-m:], side) for row in ids])
        for side in ("left", "right")
    )
    for causal, wanted in ((True, own + 1), (False, high)):
        if (starts == low).all() and (ends == wanted).all():
            return _form("documents", mask, causal, source=ids[:, None])
    return None


def _refusal(cause: str) -> StageError:
    return StageError(Status.UNSUPPORTED, f"plan=device: {cause}; use plan=tiles, or another form")
