from pydantic import Field

from orchestrator.masks.base import Indices, Pattern, Reach
from orchestrator.masks.mask import Grid


class Longformer(Pattern):
    """A band of every `dilation`-th diagonal, and the first rows and columns."""

    local: Reach
    global_: Reach = Field(alias="global")
    dilation: Reach = Field(gt=0)

    def keeps(self, i: Indices, j: Indices) -> Grid:
        steps, rest = divmod(abs(i - j), self.dilation)
        band: Grid = (steps < self.local) & (rest == 0)
        return band | (i < self.global_) | (j < self.global_)
