import numpy as np
from pydantic import Field

from orchestrator.masks.base import Grid, Indices, Pattern


class Random(Pattern):
    """Drops the given share of the blocks, rounded to a whole number of them.

    With one seed, a sparser mask is a subset of a denser one, which keeps curves smooth.
    """

    sparsity: float = Field(ge=0, le=1)
    seed: int = Field(ge=0)

    def keeps(self, i: Indices, j: Indices) -> Grid:
        kept = np.zeros(i.size * j.size, dtype=bool)
        if count := round((1 - self.sparsity) * kept.size):
            # NumPy promises that a bit generator's stream never changes; Generator's may.
            ranks = np.random.PCG64(self.seed).random_raw(kept.size)
            kept[np.argpartition(ranks, count - 1)[:count]] = True
        return kept.reshape(i.size, j.size)
