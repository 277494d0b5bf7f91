from orchestrator.masks.base import Grid, Indices, Pattern, Reach


class Window(Pattern):
    """A band around the diagonal."""

    local: Reach

    def keeps(self, i: Indices, j: Indices) -> Grid:
        return abs(i - j) < self.local
