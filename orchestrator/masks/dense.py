from typing import ClassVar

import numpy as np

from orchestrator.masks.base import Indices, Pattern
from orchestrator.masks.mask import Grid


class Dense(Pattern):
    """Every block."""

    by_position: ClassVar[bool] = False

    def keeps(self, i: Indices, j: Indices) -> Grid:
        return np.ones((i.size, j.size), dtype=bool)
