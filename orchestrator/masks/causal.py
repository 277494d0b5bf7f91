from pydantic import Field

from orchestrator.masks.base import MaskSource
from orchestrator.masks.build import from_intervals
from orchestrator.masks.mask import Mask, Pair


class Causal(MaskSource):
    """Row i keeps the columns up to i + offset, exactly."""

    offset: int = Field(ge=-(2**30), le=2**30)

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        return self.from_row(0, shape, block)

    def from_row(self, first: int, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        return from_intervals(shape, block, lambda rows: (0, first + rows + self.offset + 1))

    def formula(self, block: Pair) -> str:
        return f"(j <= i + {self.offset})"
