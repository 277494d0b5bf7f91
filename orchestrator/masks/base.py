"""The interface of whatever a config can name as a mask."""

from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.masks.algebra import rows_from
from orchestrator.masks.entries import EntryMask
from orchestrator.masks.formula import spelt_out
from orchestrator.masks.mask import MOST_BLOCKS, ONE_MATRIX, Grid, Mask, Pair, Stack, grid_shape
from orchestrator.util.component import Component

Indices = NDArray[np.int32]

# A distance in blocks, as a pattern's parameter.
Reach = Annotated[int, Field(ge=0, le=MOST_BLOCKS)]
Seed = Annotated[int, Field(ge=0)]


class Extent(NamedTuple):
    """The sizes that a mask demands, with None where it fits any."""

    batch: int | None = None
    heads: int | None = None
    rows: int | None = None
    columns: int | None = None
    is_array: bool = False  # A single row or column of scores then stands for all of them.


class MaskSource(Component):
    """A value of the key `mask`. It makes a `Mask` for a given shape and block."""

    # Whether a row's elements follow from that row's position in a sequence.
    by_position: ClassVar[bool] = True

    @abstractmethod
    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        """The mask has one layout, or one for each sequence, for each head, or for both."""

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        """The mask for rows whose positions start at `first`."""
        if not first or not self.by_position:
            return self.mask(shape, block, stack)
        return rows_from(self.mask((first + shape[0], shape[1]), block, stack), first)

    def stored_entries(self, block: Pair) -> EntryMask | None:
        """The mask itself, if it comes as a sparse matrix."""
        return None

    def leaves(self) -> list["MaskSource"]:
        """The masks that it is made of and that have no parts, or else itself."""
        return [self]

    def extent(self, block: Pair) -> Extent:
        """The problem takes these sizes."""
        return Extent()

    def remark(self, block: Pair) -> str | None:
        """What a reader of the results must know about how the mask was read."""
        return None

    def formula(self, block: Pair) -> str | None:
        """Whether element (i, j) is kept, as Python with nothing but operators and `abs`."""
        return None


class RowSource(MaskSource):
    """It makes any rows without those before them."""

    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        return self.from_row(0, shape, block, stack)

    @abstractmethod
    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask: ...


class Pattern(MaskSource):
    """A rule that gives a mask of whole blocks, of any size."""

    @abstractmethod
    def keeps(self, i: Indices, j: Indices) -> Grid:
        """Whether block (i, j) is kept, for a column `i` of rows and a row `j` of columns."""

    def formula(self, block: Pair) -> str | None:
        return spelt_out(self.keeps, f"(i // {block[0]})", f"(j // {block[1]})")

    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        _, rows, columns = grid_shape(shape, block)
        i, j = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
        kept = np.broadcast_to(self.keeps(i[:, None], j[None, :]), (rows, columns))
        return Mask(shape, block, np.array(kept[None], dtype=bool, order="C"))
