"""The plan record, and the interface of a planner."""

import functools
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.ops.base import Problem, Role, Shape
from orchestrator.planning.projections import Projection
from orchestrator.util.component import Component
from orchestrator.util.keys import digest

Tables = dict[str, NDArray[Any]]


class Layout(StrEnum):
    """How a kernel stores its output.

    Packed blocks are (matrices / layouts, blocks, block rows, block columns). The blocks are in
    row-major order, one layout after the other, with zeros at the elements that the mask drops
    and where a block sticks out of the matrix. A matrix has no output mask applied to it.
    """

    KEPT_BLOCKS = "kept_blocks"
    ALL_BLOCKS = "all_blocks"
    MATRIX = "matrix"

    def stored(self, problem: Problem) -> NDArray[np.bool_]:
        """The blocks of each layout that the output holds."""
        grid = problem.masks["output"].blocks if self is Layout.KEPT_BLOCKS else True
        return np.broadcast_to(grid, (problem.layouts, problem.grid("m"), problem.grid("n")))

    def shape(self, problem: Problem) -> Shape:
        if self is Layout.MATRIX:
            return problem.op.output_shape()
        blocks = int(np.count_nonzero(self.stored(problem)))
        return problem.repeats, blocks, problem.block["m"], problem.block["n"]


@dataclass(frozen=True, eq=False)
class Plan:
    name: str
    layout: Layout
    tables: Tables = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)
    projections: dict[Role, Projection] = field(default_factory=dict)

    @functools.cached_property
    def key(self) -> str:
        return digest(self.layout, self.tables)

    def output_shape(self, problem: Problem) -> Shape:
        return self.layout.shape(problem)


class Planner(Component):
    """Tells a back end how to cover the work."""

    if TYPE_CHECKING:  # A class attribute of some, and a field of others.

        @property
        def name(self) -> str: ...

    def layout(self, problem: Problem) -> Layout:
        return Layout.KEPT_BLOCKS if "output" in problem.masks else Layout.MATRIX

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).parent]
