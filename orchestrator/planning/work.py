"""The blocks of M x N x K that a product needs."""

import functools
from dataclasses import dataclass

import numpy as np

from orchestrator.masks.joint import joint_density
from orchestrator.masks.mask import Grid, Mask
from orchestrator.ops.base import Problem
from orchestrator.planning.similarity import Bits, packed


@dataclass(frozen=True, eq=False)
class Work:
    """Block (i, j, d) of a layout is needed where output[i, j], weight[i, d] and input[j, d].

    Each grid has the layouts as its first axis. An operand that keeps every block has none.
    """

    block: tuple[int, int, int]
    depth: int  # Blocks along K.
    output: Grid
    weight: Grid | None = None
    input: Grid | None = None

    @classmethod
    def of(cls, problem: Problem) -> "Work":
        layouts, (rows, columns, depth) = problem.layouts, map(problem.grid, "mnk")
        grids = {r: mask.blocks for r, mask in problem.masks.items() if mask.block_density < 1}
        weight, input_ = grids.get("weight"), grids.get("input")
        return cls(
            (problem.block["m"], problem.block["n"], problem.block["k"]),
            depth,
            np.broadcast_to(grids.get("output", True), (layouts, rows, columns)),
            None if weight is None else np.broadcast_to(weight, (layouts, rows, depth)),
            None if input_ is None else np.broadcast_to(input_.mT, (layouts, columns, depth)),
        )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        layouts, rows, columns = self.output.shape
        return layouts, rows, columns, self.depth

    @property
    def skips_k(self) -> bool:
        return self.weight is not None or self.input is not None

    @functools.cached_property
    def packed_operands(self) -> tuple[Bits | None, ...]:
        return tuple(None if grid is None else packed(grid) for grid in (self.weight, self.input))

    @functools.cached_property
    def needed(self) -> int:
        """How many blocks."""
        if not self.skips_k:
            return int(np.count_nonzero(self.output)) * self.depth
        grids = {"mn": self.output, "mk": self.weight, "nk": self.input}
        masks = {
            axes: Mask((grid.shape[1], grid.shape[2]), (1, 1), grid)
            for axes, grid in grids.items()
            if grid is not None and not grid.all()
        }
        return round(joint_density(masks) * self.output.size * self.depth)

    def dense(self) -> "Work":
        return Work(self.block, self.depth, np.broadcast_to(True, self.output.shape))

    def coarser(self, heads: int = 1, m: int = 1, n: int = 1, k: int = 1) -> "Work":
        """With so many layouts and blocks as one, which is needed if any of them is."""
        return Work(
            (self.block[0] * m, self.block[1] * n, self.block[2] * k),
            -(-self.depth // k),
            pooled(self.output, heads, m, n),
            None if self.weight is None else pooled(self.weight, heads, m, k),
            None if self.input is None else pooled(self.input, heads, n, k),
        )


def pooled(grid: Grid, *factors: int) -> Grid:
    for axis, factor in enumerate(factors):
        if factor > 1:
            lines = np.moveaxis(grid, axis, 0)
            merged = lines[::factor].copy(order="K")
            for offset in range(1, min(factor, len(lines))):
                merged[: len(lines[offset::factor])] |= lines[offset::factor]
            grid = np.moveaxis(merged, 0, axis)
    return grid
