from pydantic import Field

from orchestrator.masks.base import Indices, Pattern, Reach
from orchestrator.masks.mask import Grid


class Fixed(Pattern):
    """Square windows on the diagonal, and the last `global` columns of every window."""

    local: Reach = Field(gt=0)
    global_: Reach = Field(alias="global")

    def keeps(self, i: Indices, j: Indices) -> Grid:
        same_window: Grid = i // self.local == j // self.local
        return same_window | (j % self.local >= self.local - self.global_)
