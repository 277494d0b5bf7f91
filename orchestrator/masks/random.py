from typing import ClassVar

import numpy as np
from pydantic import Field

from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Grid
from orchestrator.masks.seeded import SeededPattern, ranks


class Random(SeededPattern):
    """Drops the given share of the blocks, rounded to a whole number of them.

    With one seed, a sparser mask is a subset of a denser one, which keeps curves smooth.
    """

    by_position: ClassVar[bool] = False

    sparsity: float = Field(ge=0, le=1)

    def draw(self, head: int, i: Indices, j: Indices) -> Grid:
        kept = np.zeros(i.size * j.size, dtype=bool)
        if count := round((1 - self.sparsity) * kept.size):
            kept[np.argpartition(ranks(self.seed, head, kept.size), count - 1)[:count]] = True
        return kept.reshape(i.size, j.size)
