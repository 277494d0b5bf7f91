"""The mask record. It is exact by element, but stores elements only for partly filled blocks."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.util.errors import UsageError
from orchestrator.util.keys import digest

Grid = NDArray[np.bool_]
Places = NDArray[np.int64]  # Of blocks, as flat indices into a mask's `blocks`.
Kinds = NDArray[np.int32]
Pair = tuple[int, int]

# Over all layouts. A product's tables have an entry for each block, and attention's don't.
MOST_BLOCKS, MOST_ATTENTION_BLOCKS = 2**26, 2**31
_MOST_BLOCKS_OF_A_LAYOUT = 2**28
_MOST_PARTIAL_BLOCKS = 2**26
MOST_PARTIAL_ELEMENTS = 2**28

EMPTY, WHOLE, FIRST_PATTERN = range(3)  # The entries of a mask's `palette`.


class Stack(NamedTuple):
    """The matrices that a mask is for, and how many blocks their op can take."""

    batch: int = 1
    heads: int = 1
    most_blocks: int = MOST_ATTENTION_BLOCKS


ONE_MATRIX = Stack()


def grid_shape(
    shape: Pair, block: Pair, layouts: int = 1, most: int = MOST_ATTENTION_BLOCKS
) -> tuple[int, int, int]:
    """Layouts, block rows and block columns. Ask before allocating, because this has the limit."""
    rows, columns = -(-shape[0] // block[0]), -(-shape[1] // block[1])
    for count, limit in ((layouts, most), (1, _MOST_BLOCKS_OF_A_LAYOUT)):
        if count * rows * columns > limit:
            times = f"{count} layouts of " if count > 1 else ""
            raise UsageError(
                f"the mask would have {times}{rows} x {columns} blocks, and the limit is "
                f"{limit:,}: use a larger block or a smaller problem"
            )
    return layouts, rows, columns


def check_patterns(count: int, block: Pair) -> None:
    if count * block[0] * block[1] > MOST_PARTIAL_ELEMENTS:
        raise UsageError(
            f"the mask's partly filled blocks would span more than {MOST_PARTIAL_ELEMENTS:,} "
            "elements, which is the limit: use a smaller block or a smaller problem"
        )


def check_partial(count: int) -> None:
    if count > _MOST_PARTIAL_BLOCKS:
        raise UsageError(
            f"the mask would have more than {_MOST_PARTIAL_BLOCKS:,} partly filled blocks, which "
            "is the limit: use another block size or a smaller problem"
        )


@dataclass(frozen=True, eq=False)
class Mask:
    """Which entries of a matrix count. Blocks on the last row and column may stick out.

    It has `batch` x `heads` layouts. Either is 1 where the mask doesn't differ along that axis.
    """

    shape: Pair
    block: Pair
    blocks: Grid  # (layouts, block rows, block columns)
    # The kept blocks that are not kept whole, in ascending order, and which pattern each has.
    partial: Places = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    kinds: Kinds = field(default_factory=lambda: np.empty(0, dtype=np.int32))
    # (patterns, *block), each once. They are false outside the matrix.
    patterns: Grid = field(default_factory=lambda: np.empty((0, 1, 1), dtype=bool))
    batch: int = 1

    def __reduce__(self) -> tuple[Any, ...]:
        known = {name: value for name, value in vars(self).items() if name.endswith(_COSTLY)}
        return Mask.unpacked, (self.shape, self.block, self.packed()), known

    def packed(self) -> dict[str, np.ndarray]:
        """All but its shape and block, in arrays that are small and compress well."""
        return self._packed

    @functools.cached_property
    def _packed(self) -> dict[str, np.ndarray]:
        gaps = self.partial.copy()
        gaps[1:] -= self.partial[:-1]
        return {
            "counts": np.array([self.batch, self.heads, len(self.patterns)]),
            "block_bits": np.packbits(self.blocks),
            "partial_gaps": gaps.astype(np.int32),
            "kinds": self.kinds,
            "pattern_bits": np.packbits(self.patterns),
        }

    @staticmethod
    def unpacked(shape: Pair, block: Pair, arrays: dict[str, np.ndarray]) -> "Mask":
        def booleans(name: str, *sides: int) -> Grid:
            return np.unpackbits(arrays[name], count=int(np.prod(sides))).view(bool).reshape(sides)

        batch, heads, count = arrays["counts"].tolist()
        blocks = booleans("block_bits", *grid_shape(shape, block, batch * heads))
        patterns = booleans("pattern_bits", count, *block)
        partial = np.cumsum(arrays["partial_gaps"], dtype=np.int64)
        return Mask(shape, block, blocks, partial, arrays["kinds"], patterns, batch)

    @functools.cached_property
    def key(self) -> str:
        return digest(self.shape, self.block, self.packed())

    @property
    def layouts(self) -> int:
        return len(self.blocks)

    @property
    def heads(self) -> int:
        return self.layouts // self.batch

    def layout(self, sequence: int, head: int) -> int:
        return sequence % self.batch * self.heads + head % self.heads

    @functools.cached_property
    def block_density(self) -> float:
        return int(np.count_nonzero(self.blocks)) / self.blocks.size

    @functools.cached_property
    def density(self) -> float:
        """The share of the matrix's elements that are kept."""
        blocks, (bm, bn), (m, n) = self.blocks, self.block, self.shape
        over_m, over_n = -m % bm, -n % bn  # So far the last blocks stick out.
        parts = blocks, blocks[:, -1], blocks[:, :, -1], blocks[:, -1, -1]
        areas = bm * bn, -over_m * bn, -over_n * bm, over_m * over_n
        kept = sum(int(np.count_nonzero(p)) * area for p, area in zip(parts, areas, strict=True))
        if self.partial.size:
            i, j = np.divmod(self.partial % blocks[0].size, blocks.shape[2])
            kept -= int(self.extents(0)[i] @ self.extents(1)[j])
            kept += int(np.count_nonzero(self.patterns, axis=(1, 2))[self.kinds].sum())
        return kept / (self.layouts * m * n)

    @property
    def kept(self) -> float:
        """The number of kept elements, in all layouts."""
        return self.density * self.layouts * self.shape[0] * self.shape[1]

    @functools.cached_property
    def palette(self) -> Grid:
        """The elements of an empty block, of a whole one, and of each pattern."""
        plain = np.zeros((FIRST_PATTERN, *self.block), dtype=bool)
        plain[WHOLE] = True
        return np.concatenate([plain, self.patterns]) if self.partial.size else plain

    def whole(self) -> Grid:
        """The blocks that keep all of their elements inside the matrix."""
        whole = self.blocks.copy()
        whole.flat[self.partial] = False
        return whole

    def extents(self, axis: int) -> NDArray[np.int64]:
        """How far each block reaches along an axis, inside the matrix."""
        size, side = self.shape[axis], self.block[axis]
        return np.minimum(side, size - np.arange(0, size, side, dtype=np.int64))

    def inside(self, places: Places) -> Grid:
        """The elements of these blocks that lie inside the matrix."""
        _, i, j = np.unravel_index(places, self.blocks.shape)
        rows = np.arange(self.block[0]) < self.extents(0)[i, None]
        columns = np.arange(self.block[1]) < self.extents(1)[j, None]
        return rows[:, :, None] & columns[:, None, :]

    def entries(self, places: Places) -> Kinds:
        """Each block's entry of the palette. That of a whole block may stick out of the matrix."""
        found = self.blocks.flat[places].astype(np.int32)
        if self.partial.size and places.size:
            low, high = np.searchsorted(self.partial, [places.min(), places.max() + 1])
            at = (low + np.searchsorted(self.partial[low:high], places)).clip(max=high - 1)
            hit = self.partial[at] == places
            found[hit] = FIRST_PATTERN + self.kinds[at[hit]]
        return found

    def crossing(self, layout: int, lines: np.ndarray, columns: np.ndarray) -> Kinds:
        """The `entries` where these block rows cross these block columns."""
        _, down, across = self.blocks.shape
        return self.entries((layout * down + lines[:, None].astype(np.int64)) * across + columns)

    def at(self, places: Places) -> Grid:
        """The kept elements of any blocks."""
        kept: Grid = self.palette[self.entries(places)] & self.inside(places)
        return kept

    def strip(self, layout: int, top: int, bottom: int) -> Grid:
        """Block rows `top` to `bottom` of one layout, element by element."""
        _, rows, columns = self.blocks.shape
        lines = np.arange(top, min(bottom, rows))
        entries = self.crossing(layout % self.layouts, lines, np.arange(columns))
        whole: Grid = as_matrix(self.palette[entries])
        return whole[: self.shape[0] - top * self.block[0], : self.shape[1]]

    def rows(self, layout: int, rows: slice) -> Grid:
        """The same for a run of single rows, which need not start or end with a block."""
        side = self.block[0]
        lines = self.strip(layout, rows.start // side, -(-rows.stop // side))
        return lines[rows.start % side :][: rows.stop - rows.start]

    def reach(self, layout: int, rows: slice) -> tuple[NDArray[np.intp], Kinds]:
        """The columns of the blocks that a run of rows keeps, and those blocks' `entries`."""
        bm, bn = self.block
        lines = np.arange(rows.start // bm, -(-rows.stop // bm))
        used = np.flatnonzero(self.blocks[layout, lines[0] : lines[-1] + 1].any(axis=0))
        columns = (used[:, None] * bn + np.arange(bn)).ravel()
        return columns[columns < self.shape[1]], self.crossing(layout, lines, used)

    def dense(self) -> Grid:
        """Every element of every layout. This is for masks the size of an operand."""
        return np.stack([self.strip(at, 0, self.blocks.shape[1]) for at in range(self.layouts)])

    def stacked(self) -> Grid:
        """The same as (batch, heads, rows, columns)."""
        return self.dense().reshape(self.batch, self.heads, *self.shape)

    def by_layout(self, grids: Grid) -> Grid:
        """One grid for each layout, as (batch, heads, ...) without leading axes of 1."""
        whole = grids.reshape(self.batch, self.heads, *grids.shape[1:])
        return np.asarray(whole[(0,) * ((self.batch == 1) + (self.layouts == 1))])


_COSTLY = "key", "density"  # The cached properties that travel with a pickled mask.


def as_matrix(cells: Any) -> Any:
    """Blocks as (block rows, block columns, *block) become one matrix, in NumPy or torch."""
    down, across, bm, bn = cells.shape
    return cells.swapaxes(1, 2).reshape(down * bm, across * bn)
