"""The plan record, and the interface of a planner."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np

from orchestrator.component import Component
from orchestrator.keys import digest
from orchestrator.masks.base import Indices, Mask
from orchestrator.ops.base import Problem, Shape


class Layout(StrEnum):
    """How a kernel stores its output.

    Packed blocks are (matrices, blocks, block rows, block columns), with the blocks in row-major
    order and zeros where one sticks out of the matrix.
    """

    KEPT_BLOCKS = "kept_blocks"
    ALL_BLOCKS = "all_blocks"
    MATRIX = "matrix"


@dataclass(frozen=True, eq=False)
class Plan:
    name: str
    layout: Layout
    tables: dict[str, Indices] = field(default_factory=dict)
    stats: dict[str, float] = field(default_factory=dict)

    @functools.cached_property
    def key(self) -> str:
        return digest(self.layout, self.tables)

    def output_shape(self, problem: Problem) -> Shape:
        dense = problem.op.output_shape()
        if self.layout is Layout.MATRIX:
            return dense
        mask = problem.masks["output"]
        kept = np.count_nonzero(mask.blocks[0])
        blocks = kept if self.layout is Layout.KEPT_BLOCKS else mask.blocks[0].size
        return dense[0], int(blocks), *mask.block


class Planner(Component):
    @abstractmethod
    def plan(self, mask: Mask, tile: tuple[int, int]) -> Plan:
        """Cover the output with tiles of at most `tile` block rows and block columns."""

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).parent]
