from pydantic import Field

from orchestrator.masks.base import Indices, Reach
from orchestrator.masks.mask import Grid
from orchestrator.masks.seeded import SeededPattern, some_of_each_row


class BigBird(SeededPattern):
    """A band, the first rows and columns, and `random` further blocks in every row."""

    local: Reach
    global_: Reach = Field(alias="global")
    random: Reach

    def draw(self, head: int, i: Indices, j: Indices) -> Grid:
        fixed: Grid = (abs(i - j) < self.local) | (i < self.global_) | (j < self.global_)
        return fixed | some_of_each_row(~fixed, self.random, self.seed, head)
