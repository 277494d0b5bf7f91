"""The built-in patterns of whole blocks. docs/masks.md has their keys."""

from abc import abstractmethod
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from orchestrator.masks.base import Indices, MaskSource, Pattern, Reach, Seed
from orchestrator.masks.build import from_strips
from orchestrator.masks.mask import ONE_MATRIX, Grid, Mask, Pair, Stack, grid_shape
from orchestrator.masks.normal import normal


def ranks(seed: int, head: int, count: int) -> NDArray[np.uint64]:
    # NumPy promises that a bit generator's stream never changes; Generator's may.
    bits = np.random.PCG64(seed)
    return (bits.jumped(head) if head else bits).random_raw(count)


def some_of_each_row(allowed: Grid, count: int, seed: int, head: int) -> Grid:
    """`count` of each row's allowed blocks, or all of them where it has fewer."""
    chosen = np.zeros(allowed.shape, dtype=bool)
    if count := min(count, allowed.shape[1]):
        order = ranks(seed, head, allowed.size).reshape(allowed.shape)
        order[~allowed] = np.iinfo(order.dtype).max
        np.put_along_axis(chosen, np.argpartition(order, count - 1)[:, :count], True, axis=1)
    return chosen & allowed


class SeededPattern(MaskSource):
    """A rule with random choices, which each head may draw anew."""

    seed: Seed
    per_head: bool = False

    @abstractmethod
    def draw(self, head: int, i: Indices, j: Indices) -> Grid:
        """Whether block (i, j) is kept, for a column `i` of rows and a row `j` of columns."""

    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        heads = stack.heads if self.per_head else 1
        _, rows, columns = grid_shape(shape, block, heads, stack.most_blocks)
        i, j = np.arange(rows, dtype=np.int32), np.arange(columns, dtype=np.int32)
        layouts = [self.draw(head, i[:, None], j[None, :]) for head in range(heads)]
        return normal(shape, block, np.stack(layouts))


class Dense(Pattern):
    """Every block."""

    by_position = False

    def keeps(self, i: Indices, j: Indices) -> Grid:
        return np.ones((i.size, j.size), dtype=bool)


class Absent(Dense):
    """No mask. An op leaves it out of its problem; as a part of another mask it keeps all."""


class Window(Pattern):
    """A band around the diagonal."""

    local: Reach

    def keeps(self, i: Indices, j: Indices) -> Grid:
        return abs(i - j) < self.local


class Stride(Pattern):
    """A band, the first columns, and every `stride`-th diagonal."""

    local: Reach
    global_: Reach = Field(alias="global")
    stride: Reach = Field(gt=0)

    def keeps(self, i: Indices, j: Indices) -> Grid:
        band: Grid = abs(i - j) < self.local
        diagonals: Grid = (i - j) % self.stride == 0
        return band | (j < self.global_) | diagonals


class Fixed(Pattern):
    """Square windows on the diagonal, and the last `global` columns of every window."""

    local: Reach = Field(gt=0)
    global_: Reach = Field(alias="global")

    def keeps(self, i: Indices, j: Indices) -> Grid:
        same_window: Grid = i // self.local == j // self.local
        return same_window | (j % self.local >= self.local - self.global_)


class Longformer(Pattern):
    """A band of every `dilation`-th diagonal, and the first rows and columns."""

    local: Reach
    global_: Reach = Field(alias="global")
    dilation: Reach = Field(gt=0)

    def keeps(self, i: Indices, j: Indices) -> Grid:
        steps, rest = divmod(abs(i - j), self.dilation)
        band: Grid = (steps < self.local) & (rest == 0)
        return band | (i < self.global_) | (j < self.global_)


class BigBird(SeededPattern):
    """A band, the first rows and columns, and `random` further blocks in every row."""

    local: Reach
    global_: Reach = Field(alias="global")
    random: Reach

    def draw(self, head: int, i: Indices, j: Indices) -> Grid:
        fixed: Grid = (abs(i - j) < self.local) | (i < self.global_) | (j < self.global_)
        return fixed | some_of_each_row(~fixed, self.random, self.seed, head)


class NOfM(MaskSource):
    """Keeps `n` random elements of each `m` neighbours in a row, as 2:4 pruning does."""

    by_position = False

    n: int = Field(ge=0)
    m: int = Field(gt=0, le=4096)
    seed: Seed

    @model_validator(mode="after")
    def _n_is_within_m(self) -> Self:
        if self.n > self.m:
            raise ValueError(f"n={self.n} should be at most m={self.m}")
        return self

    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        groups = -(-shape[1] // self.m)

        def elements(layout: int, rows: slice) -> Grid:
            generator = np.random.PCG64(self.seed).advance(rows.start * groups * self.m)
            drawn = generator.random_raw((rows.stop - rows.start, groups, self.m))
            kept: Grid = drawn.argsort(axis=2) < self.n
            return kept.reshape(len(kept), -1)[:, : shape[1]]

        return from_strips(shape, block, 1, elements)


class Random(SeededPattern):
    """Drops the given share of the blocks, rounded to a whole number of them.

    With one seed, a sparser mask is a subset of a denser one, which keeps curves smooth.
    """

    by_position = False

    sparsity: float = Field(ge=0, le=1)

    def draw(self, head: int, i: Indices, j: Indices) -> Grid:
        kept = np.zeros(i.size * j.size, dtype=bool)
        if count := round((1 - self.sparsity) * kept.size):
            kept[np.argpartition(ranks(self.seed, head, kept.size), count - 1)[:count]] = True
        return kept.reshape(i.size, j.size)
