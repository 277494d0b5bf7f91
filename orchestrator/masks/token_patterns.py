"""The built-in patterns that count tokens, and not blocks. docs/masks.md has their keys."""

import math
from typing import Annotated, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, model_validator

from orchestrator.masks.algebra import by_sequence, combined
from orchestrator.masks.base import Extent, RowSource, Seed
from orchestrator.masks.build import Integers, from_intervals, from_strips
from orchestrator.masks.mask import ONE_MATRIX, Grid, Mask, Pair, Stack, grid_shape
from orchestrator.masks.patterns import ranks
from orchestrator.util.devices import usable_cpus
from orchestrator.util.errors import UsageError

Length = Annotated[int, Field(gt=0, le=2**30)]
Count = Annotated[int, Field(ge=0, le=2**30)]


class Causal(RowSource):
    """Row i keeps the columns up to i + offset, exactly."""

    offset: int = Field(ge=-(2**30), le=2**30)

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        return from_intervals(shape, block, lambda rows: (0, first + rows + self.offset + 1))

    def formula(self, block: Pair) -> str:
        return f"(j <= i + {self.offset})"


class Document(RowSource):
    """Documents packed into one sequence. A token sees its own document, exactly."""

    lengths: Annotated[list[Length], Field(min_length=1)] | None
    count: Length
    seed: Seed
    causal: bool

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        def bounds(rows: Integers) -> tuple[Integers, Integers]:
            edges, i = self._edges(max(first + shape[0], shape[1])), first + rows
            document = np.searchsorted(edges, i, side="right")
            return edges[document - 1], i + 1 if self.causal else edges[document]

        return from_intervals(shape, block, bounds)

    def _edges(self, tokens: int) -> Integers:
        """Where each document starts, and where the last one ends."""
        if self.lengths:
            return np.cumsum([0, *self.lengths * -(-tokens // sum(self.lengths))])
        cuts = np.argsort(ranks(self.seed, 0, tokens - 1))[: self.count - 1] + 1
        return np.concatenate([[0], np.sort(cuts), [tokens]])


class Sliding(RowSource):
    """A sliding window, and the first tokens as attention sinks."""

    window: Length
    sinks: Count
    causal: bool

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        def window(rows: Integers) -> tuple[Integers, Integers]:
            i = first + rows
            return i - self.window + 1, i + (1 if self.causal else self.window)

        def sinks(rows: Integers) -> tuple[int, Integers | int]:
            return 0, np.minimum(self.sinks, first + rows + 1) if self.causal else self.sinks

        return combined([from_intervals(shape, block, f) for f in (window, sinks)], np.logical_or)

    def formula(self, block: Pair) -> str:
        return _causal_if(self.causal, f"((abs(i - j) < {self.window}) | (j < {self.sinks}))")


class Prefix(RowSource):
    """A prefix LM: causal, but every token sees the whole prefix."""

    length: Count | Annotated[list[Count], Field(min_length=1)]  # A list has one for each sequence.

    def extent(self, block: Pair) -> Extent:
        return Extent(batch=len(self.length) if isinstance(self.length, list) else None)

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        def of(length: int) -> Mask:
            return from_intervals(shape, block, lambda i: (0, np.maximum(length, first + i + 1)))

        lengths = self.length if isinstance(self.length, list) else [self.length]
        grid_shape(shape, block, len(lengths), stack.most_blocks)
        return by_sequence(list(map(of, lengths)))

    def formula(self, block: Pair) -> str | None:
        return None if isinstance(self.length, list) else f"((j <= i) | (j < {self.length}))"


class Dilated(RowSource):
    """Every `dilation`-th token of a sliding window."""

    window: Length
    dilation: Length
    causal: bool

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        grid_shape(shape, block)
        ahead = np.arange(1 - shape[0], shape[1]) - first  # j - i, on each diagonal.
        kept = (ahead % self.dilation == 0) & (ahead > -self.window)
        kept &= ahead < (1 if self.causal else self.window)
        matrix = sliding_window_view(kept, shape[1])[::-1]
        return from_strips(shape, block, 1, lambda _, rows: matrix[rows], threads=usable_cpus())

    def formula(self, block: Pair) -> str:
        rule = f"((abs(i - j) < {self.window}) & ((i - j) % {self.dilation} == 0))"
        return _causal_if(self.causal, rule)


class Neighbourhood(RowSource):
    """A window in an image or a video. At a border it moves inwards and keeps its size."""

    grid: Annotated[list[Length | None], Field(min_length=1, max_length=3)]
    window: list[Length]

    @model_validator(mode="after")
    def _has_all_sides(self) -> Self:
        if len(self.window) != len(self.grid):
            raise ValueError(
                f"window={self.window} should have a side for each of grid={self.grid}"
            )
        if None in self.grid[1:]:
            raise ValueError("only the first side of the grid can be null")
        return self

    def extent(self, block: Pair) -> Extent:
        tokens = math.prod(filter(None, self.grid)) if self.grid[0] else None
        return Extent(rows=tokens, columns=tokens)

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        inner, tokens = list(filter(None, self.grid[1:])), max(first + shape[0], shape[1])
        if self.grid[0] and tokens % math.prod(inner):
            raise UsageError(
                f"{tokens} tokens don't fill a grid of {self.grid}: set the mask's grid"
            )
        sides = -(-tokens // math.prod(inner)), *inner

        def elements(_: int, rows: slice) -> Grid:
            places = np.unravel_index(np.arange(first + rows.start, first + rows.stop), sides)
            kept = np.ones((rows.stop - rows.start, 1), dtype=bool)
            for place, side, window in reversed(list(zip(places, sides, self.window, strict=True))):
                start = (place - window // 2).clip(0, max(0, side - window))[:, None]
                near = (start <= np.arange(side)) & (np.arange(side) < start + window)
                kept = (near[:, :, None] & kept[:, None, :]).reshape(len(kept), -1)
            return kept[:, : shape[1]]

        return from_strips(shape, block, 1, elements, threads=usable_cpus())


def _causal_if(causal: bool, rule: str) -> str:
    return f"((j <= i) & {rule})" if causal else rule
