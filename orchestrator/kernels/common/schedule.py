"""What a device's heuristic decides about a product."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.planning.tiles import Tiling

Choice = dict[str, int]
# The tiling whose tiles have about so many rows and columns of elements.
Cut = Callable[[int, int], Tiling]


@dataclass(frozen=True)
class Schedule:
    template: str
    tiling: Tiling  # In the order in which the tiles run.
    choice: Choice
