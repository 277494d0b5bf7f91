"""The mask record, and the interface of a pattern."""

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.component import Component
from orchestrator.errors import UsageError
from orchestrator.keys import digest

Grid = NDArray[np.bool_]
Indices = NDArray[np.int32]

MOST_BLOCKS = 2**26

# A distance in blocks, as a pattern's parameter.
Reach = Annotated[int, Field(ge=0, le=MOST_BLOCKS)]


@dataclass(frozen=True, eq=False)
class Mask:
    """Which entries of a matrix count. Blocks on the last row and column may stick out."""

    shape: tuple[int, int]
    block: tuple[int, int]
    # (heads, block rows, block columns), with one head where all heads share a layout.
    blocks: Grid
    # (kept blocks, *block) in the order of `blocks`, false outside the matrix.
    # None where every kept block is kept whole.
    elements: Grid | None = None

    @functools.cached_property
    def key(self) -> str:
        return digest(self.shape, self.block, self.blocks, self.elements)

    @property
    def block_density(self) -> float:
        return int(np.count_nonzero(self.blocks)) / self.blocks.size

    @functools.cached_property
    def density(self) -> float:
        """The share of the matrix's elements that are kept."""
        if self.elements is not None:
            kept = np.count_nonzero(self.elements)
        else:
            heights, widths = (
                np.minimum(side, size - np.arange(0, size, side))
                for size, side in zip(self.shape, self.block, strict=True)
            )
            kept = np.einsum("hij,i,j->", self.blocks, heights, widths)
        return int(kept) / (len(self.blocks) * self.shape[0] * self.shape[1])


class Pattern(Component):
    """A rule that gives a mask of any size."""

    @abstractmethod
    def keeps(self, i: Indices, j: Indices) -> Grid:
        """Whether block (i, j) is kept, for a column `i` of rows and a row `j` of columns."""

    def mask(self, shape: tuple[int, int], block: tuple[int, int]) -> Mask:
        rows, columns = -(-shape[0] // block[0]), -(-shape[1] // block[1])
        if rows * columns > MOST_BLOCKS:
            raise UsageError(
                f"the mask would have {rows} x {columns} blocks, and the limit is "
                f"{MOST_BLOCKS:,}: use a larger block or a smaller seq_len"
            )
        i, j = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
        kept = np.broadcast_to(self.keeps(i[:, None], j[None, :]), (rows, columns))
        return Mask(shape, block, np.array(kept[None], dtype=bool))
