from typing import Annotated

import numpy as np
from pydantic import Field

from orchestrator.masks.base import MaskSource, Seed
from orchestrator.masks.build import Integers, from_intervals
from orchestrator.masks.mask import Mask, Pair
from orchestrator.masks.seeded import ranks

Length = Annotated[int, Field(gt=0, le=2**30)]


class Document(MaskSource):
    """Documents packed into one sequence. A token sees its own document, exactly."""

    lengths: Annotated[list[Length], Field(min_length=1)] | None
    count: Length
    seed: Seed
    causal: bool

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        def bounds(rows: Integers) -> tuple[Integers, Integers]:
            edges = self._edges(max(shape))
            document = np.searchsorted(edges, rows, side="right")
            return edges[document - 1], rows + 1 if self.causal else edges[document]

        return from_intervals(shape, block, bounds)

    def _edges(self, tokens: int) -> Integers:
        """Where each document starts, and where the last one ends."""
        if self.lengths:
            return np.cumsum([0, *self.lengths * -(-tokens // sum(self.lengths))])
        cuts = np.argsort(ranks(self.seed, 0, tokens - 1))[: self.count - 1] + 1
        return np.concatenate([[0], np.sort(cuts), [tokens]])
