"""What the block-sparse (BSR) routines of SciPy and torch have in common."""

import numpy as np

from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import Array, Problem, Role
from orchestrator.planning.planners import Plan, Tiles
from orchestrator.planning.tiles import Tiler


def unsupported(problem: Problem, library: str, roles: tuple[Role, ...]) -> str | None:
    if len(problem.masks) != 1 or next(iter(problem.masks)) not in roles:
        return f"{library} takes one mask, on the {' or the '.join(roles)}: use plan=dense"
    ((role, mask),) = problem.masks.items()
    if role == "weight" and "W" not in problem.op.static_operands:
        return f"{library} needs its weight packed beforehand: set op.static_w=true"
    if mask.shape[0] % mask.block[0] or mask.shape[1] % mask.block[1]:
        return f"{library} needs blocks that divide the matrix"
    return None


def plan(problem: Problem, planner: Tiles) -> Plan:
    """Each block is a tile of its own."""
    tiler = Tiler(work := planner.work(problem))
    tiling = tiler.tiling(1, work.shape[2] if work.skips_k else 1)
    return planner.plan(problem, tiling, {}, tiler.elapsed_ms)


def structure(mask: Mask, layout: int) -> list[Indices]:
    """Of one layout's kept blocks: where each block row starts, their rows, and their columns."""
    kept = mask.blocks[layout]
    pointers = np.r_[0, np.cumsum(kept.sum(axis=1))]
    return [part.astype(np.int32) for part in (pointers, *np.nonzero(kept))]


def packed(weights: Array, mask: Mask, layout: int) -> tuple[Array, Array]:
    """A stack's kept blocks as (matrices, blocks, rows, columns), and their kept elements."""
    _, rows, columns = structure(mask, layout)
    _, down, across = mask.blocks.shape
    cells = weights.reshape(-1, down, mask.block[0], across, mask.block[1]).swapaxes(2, 3)
    places = np.ravel_multi_index((layout, rows, columns), mask.blocks.shape)
    return cells[:, rows, columns], mask.at(places)


def of_layout(array: Array, layout: int, layouts: int) -> Array:
    """The matrices of a stack that have this layout, or the one matrix that the batch shares."""
    return array[None] if array.ndim == 2 else array[layout::layouts]
