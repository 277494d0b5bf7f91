from pydantic import Field

from orchestrator.masks.base import Indices, Pattern, Reach
from orchestrator.masks.mask import Grid


class Stride(Pattern):
    """A band, the first columns, and every `stride`-th diagonal."""

    local: Reach
    global_: Reach = Field(alias="global")
    stride: Reach = Field(gt=0)

    def keeps(self, i: Indices, j: Indices) -> Grid:
        band: Grid = abs(i - j) < self.local
        diagonals: Grid = (i - j) % self.stride == 0
        return band | (j < self.global_) | diagonals
