from orchestrator.masks.base import Indices, Pattern, Reach
from orchestrator.masks.mask import Grid


class Window(Pattern):
    """A band around the diagonal."""

    local: Reach

    def keeps(self, i: Indices, j: Indices) -> Grid:
        return abs(i - j) < self.local
