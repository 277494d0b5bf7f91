"""Random choices that a seed fixes for good."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.base import Indices, MaskSource, Seed
from orchestrator.masks.build import normal
from orchestrator.masks.mask import Grid, Mask, Pair, grid_shape


def ranks(seed: int, head: int, count: int) -> NDArray[np.uint64]:
    # NumPy promises that a bit generator's stream never changes; Generator's may.
    return np.random.PCG64(seed).jumped(head).random_raw(count)


def some_of_each_row(allowed: Grid, count: int, seed: int, head: int) -> Grid:
    """`count` of each row's allowed blocks, or all of them where it has fewer."""
    chosen = np.zeros(allowed.shape, dtype=bool)
    if count := min(count, allowed.shape[1]):
        order = ranks(seed, head, allowed.size).reshape(allowed.shape)
        order[~allowed] = np.iinfo(order.dtype).max
        np.put_along_axis(chosen, np.argpartition(order, count - 1)[:, :count], True, axis=1)
    return chosen & allowed


class SeededPattern(MaskSource):
    """A rule with chance in it, which each head may draw anew."""

    seed: Seed
    per_head: bool = False

    @abstractmethod
    def draw(self, head: int, i: Indices, j: Indices) -> Grid:
        """Whether block (i, j) is kept, for a column `i` of rows and a row `j` of columns."""

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        heads, rows, columns = grid_shape(shape, block, heads if self.per_head else 1)
        i, j = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
        layouts = [self.draw(head, i[:, None], j[None, :]) for head in range(heads)]
        return normal(shape, block, np.stack(layouts))
