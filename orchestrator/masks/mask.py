"""The mask record. It is exact by element, but stores elements only for partly filled blocks."""

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from orchestrator.util.errors import UsageError
from orchestrator.util.keys import digest

Grid = NDArray[np.bool_]
Places = NDArray[np.int64]  # Of blocks, as flat indices into a mask's `blocks`.
Pair = tuple[int, int]

MOST_BLOCKS = 2**26
MOST_PARTIAL_ELEMENTS = 2**28


def grid_shape(shape: Pair, block: Pair, heads: int = 1) -> tuple[int, int, int]:
    """Heads, block rows and block columns. Ask before allocating, because this has the limit."""
    rows, columns = -(-shape[0] // block[0]), -(-shape[1] // block[1])
    if heads * rows * columns > MOST_BLOCKS:
        layouts = f"{heads} heads of " if heads > 1 else ""
        raise UsageError(
            f"the mask would have {layouts}{rows} x {columns} blocks, and the limit is "
            f"{MOST_BLOCKS:,}: use a larger block or a smaller problem"
        )
    return heads, rows, columns


def check_partial(count: int, block: Pair) -> None:
    if count * block[0] * block[1] > MOST_PARTIAL_ELEMENTS:
        raise UsageError(
            f"the mask's partly filled blocks would span more than {MOST_PARTIAL_ELEMENTS:,} "
            "elements, which is the limit: use a smaller block or a smaller problem"
        )


@dataclass(frozen=True, eq=False)
class Mask:
    """Which entries of a matrix count. Blocks on the last row and column may stick out."""

    shape: Pair
    block: Pair
    # (heads, block rows, block columns), with one head where all heads share a layout.
    blocks: Grid
    # The kept blocks that are not kept whole, in ascending order, and their elements as
    # (blocks, *block), which are false outside the matrix.
    partial: Places = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    elements: Grid = field(default_factory=lambda: np.empty((0, 1, 1), dtype=bool))

    @functools.cached_property
    def key(self) -> str:
        return digest(self.shape, self.block, self.blocks, self.partial, self.elements)

    @property
    def heads(self) -> int:
        return len(self.blocks)

    @functools.cached_property
    def block_density(self) -> float:
        return int(np.count_nonzero(self.blocks)) / self.blocks.size

    @functools.cached_property
    def density(self) -> float:
        """The share of the matrix's elements that are kept."""
        kept = int(np.einsum("hij,i,j->", self.blocks, self.extents(0), self.extents(1)))
        kept -= int(np.count_nonzero(self.inside(self.partial)) - np.count_nonzero(self.elements))
        return kept / (self.heads * self.shape[0] * self.shape[1])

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

    def at(self, places: Places) -> Grid:
        """The kept elements of any blocks."""
        kept = self.inside(places) & self.blocks.flat[places][:, None, None]
        if self.partial.size:
            found = np.searchsorted(self.partial, places).clip(max=self.partial.size - 1)
            hit = self.partial[found] == places
            kept[hit] = self.elements[found[hit]]
        return kept

    def strip(self, head: int, top: int, bottom: int) -> Grid:
        """Block rows `top` to `bottom` of one head, element by element."""
        _, rows, columns = self.blocks.shape
        bottom = min(bottom, rows)
        first = head % self.heads * rows
        blocks = self.at(np.arange((first + top) * columns, (first + bottom) * columns))
        lines = blocks.reshape(bottom - top, columns, *self.block).swapaxes(1, 2)
        whole = lines.reshape((bottom - top) * self.block[0], -1)
        return whole[: self.shape[0] - top * self.block[0], : self.shape[1]]

    def rows(self, head: int, rows: slice) -> Grid:
        """The same for a run of single rows, which need not start or end with a block."""
        side = self.block[0]
        lines = self.strip(head, rows.start // side, -(-rows.stop // side))
        return lines[rows.start % side :][: rows.stop - rows.start]

    def dense(self) -> Grid:
        """Every element of every head. This is for masks the size of an operand."""
        return np.stack([self.strip(head, 0, self.blocks.shape[1]) for head in range(self.heads)])

    def transposed(self) -> "Mask":
        blocks = np.ascontiguousarray(self.blocks.swapaxes(1, 2))
        head, i, j = np.unravel_index(self.partial, self.blocks.shape)
        places = np.ravel_multi_index((head, j, i), blocks.shape)
        order = np.argsort(places)
        elements = self.elements[order].swapaxes(1, 2)
        return Mask(self.shape[::-1], self.block[::-1], blocks, places[order], elements)
