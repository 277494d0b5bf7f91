"""A mask as compressed rows, whose memory grows with its kept elements and not with its area."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.build import Integers, from_entries
from orchestrator.masks.mask import Grid, Mask, Pair, as_matrix
from orchestrator.masks.readers.content import check_size
from orchestrator.util.errors import UsageError

MOST_ENTRIES = 2**30
_STRIP_ELEMENTS = 2**22


class EntryMask(Mask):
    """One layout in blocks of 1 x 1. Row i keeps `columns[offsets[i] : offsets[i + 1]]`, in order.

    Its grid of blocks is made only if something asks for it.
    """

    offsets: NDArray[np.int32]
    columns: NDArray[np.int32]

    def __init__(self, shape: Pair, offsets: Integers, columns: Integers) -> None:
        _check_entries(len(columns))
        plain = Mask(shape, (1, 1), np.empty((0, 0, 0), dtype=bool))
        vars(self).update({name: value for name, value in vars(plain).items() if name != "blocks"})
        vars(self).update(offsets=np.asarray(offsets, np.int32))
        vars(self).update(columns=np.asarray(columns, np.int32))

    @staticmethod
    def of_entries(shape: Pair, rows: Integers, columns: Integers) -> "EntryMask":
        """They may repeat, and be in any order."""
        check_size(shape[0] * 4, "its rows' offsets would be")
        places = np.sort(rows.astype(np.int64) * shape[1] + columns)
        places = places[np.diff(places, prepend=-1) > 0]
        offsets = np.searchsorted(places, np.arange(shape[0] + 1) * shape[1])
        return EntryMask(shape, offsets, places % shape[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return EntryMask, (self.shape, self.offsets, self.columns), {"key": self.key}

    def packed(self) -> dict[str, np.ndarray]:
        return {"offsets": self.offsets, "columns": self.columns}

    @functools.cached_property
    def blocks(self) -> Grid:
        return self.in_blocks((1, 1)).blocks

    @property
    def layouts(self) -> int:
        return 1

    @functools.cached_property
    def density(self) -> float:
        return len(self.columns) / (self.shape[0] * self.shape[1])

    @functools.cached_property
    def block_density(self) -> float:
        return self.density

    def entry_rows(self) -> NDArray[np.int32]:
        """The row of each entry."""
        return np.repeat(np.arange(self.shape[0], dtype=np.int32), np.diff(self.offsets))

    def in_blocks(self, block: Pair) -> Mask:
        return from_entries(self.shape, block, self.entry_rows(), self.columns)

    def touched_blocks(self, block: Pair) -> int:
        """How many blocks of this size hold an entry."""
        grid = -(-self.shape[0] // block[0]), -(-self.shape[1] // block[1])
        coarse = EntryMask.of_entries(grid, self.entry_rows() // block[0], self.columns // block[1])
        return len(coarse.columns)


def by_entry(mask: Mask) -> EntryMask:
    """Its layouts lie below each other, as one tall matrix."""
    if isinstance(mask, EntryMask):
        return mask
    _check_entries(round(mask.kept))
    (m, n), height = mask.shape, mask.block[0]
    step = height * max(1, _STRIP_ELEMENTS // (height * n))
    lengths, columns = [np.zeros(1, dtype=np.intp)], []
    for layout in range(mask.layouts):
        for top in range(0, m, step):
            used, cells = mask.reach(layout, slice(top, min(m, top + step)))
            kept = as_matrix(mask.palette[cells])[: m - top, : len(used)]
            lengths.append(np.count_nonzero(kept, axis=1))
            columns.append(np.broadcast_to(used.astype(np.int32), kept.shape)[kept])
    offsets = np.cumsum(np.concatenate(lengths))
    return EntryMask((mask.layouts * m, n), offsets, np.concatenate(columns))


def _check_entries(count: int) -> None:
    if count > MOST_ENTRIES:
        raise UsageError(f"the mask keeps {count:,} entries, and the limit is {MOST_ENTRIES:,}")
