"""What a plan looks like from each mask's side, for its picture. Of several layouts, the first."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Grid
from orchestrator.ops.base import AXES, Problem, Role
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.tiles import Tiling

_MOST_CELLS = 512

Labels = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Projection:
    """Some or all blocks of a mask: whether each is kept, and its box or tile, or else -1."""

    kept: Grid
    labels: Labels


def of_boxes(problem: Problem, boxes: BoxArray) -> dict[Role, Projection]:
    def labels(axes: str, *lines: Labels) -> Labels:
        found = np.full([len(line) for line in lines], -1, dtype=np.int32)
        for label in np.flatnonzero(boxes[:, 0, 0] == 0):
            ends = (boxes[label, :, "hmnk".index(axis)] for axis in axes)
            spans = (slice(*np.searchsorted(at, end)) for at, end in zip(lines, ends, strict=True))
            found[tuple(spans)] = label
        return found

    return {
        role: Projection(kept, labels(AXES[role], *at))
        for role, (kept, at) in _shown(problem).items()
    }


def of_tiles(problem: Problem, tiling: Tiling) -> dict[Role, Projection]:
    """On an operand's side, each row or column shows one of the tiles that it is part of."""
    tiles = np.flatnonzero(tiling.layouts == 0).astype(np.int32)
    _, height, width, _ = tiling.work.shape
    rows, cols = tiling.rows[tiles], tiling.cols[tiles]  # Their -1 lands on one spare line.

    def along_k(members: Labels, size: int, lines: Labels, depths: Labels) -> Labels:
        owners = np.full(size + 1, -1, dtype=np.int32)
        owners[members] = tiles[:, None]
        owners = owners[lines]
        found = np.full((len(lines), len(depths)), -1, dtype=np.int32)
        steps = depths * problem.block["k"] // tiling.work.block[2]
        some = owners[owners >= 0]
        found[owners >= 0] = np.where(tiling.k_blocks(some)[:, steps], some[:, None], -1)
        return found

    projections = {}
    for role, (kept, (down, across)) in _shown(problem).items():
        if role == "weight":
            labels = along_k(rows, height, down, across)
        elif role == "input":
            labels = along_k(cols, width, across, down).T
        else:
            labels = np.full((height + 1, width + 1), -1, dtype=np.int32)
            labels[rows[:, :, None], cols[:, None, :]] = tiles[:, None, None]
            labels = labels[np.ix_(down, across)]
        projections[role] = Projection(kept, labels)
    return projections


def _shown(problem: Problem) -> dict[Role, tuple[Grid, tuple[Labels, Labels]]]:
    """For each mask, the blocks that are shown, and their rows and columns."""
    shown = {}
    for role, axes in AXES.items():
        if role in problem.masks or (role == "output" and not problem.masks):
            at = sample(problem.grid(axes[0])), sample(problem.grid(axes[1]))
            mask = problem.masks.get(role)
            everything = np.ones([len(line) for line in at], dtype=bool)
            shown[role] = mask.blocks[0][np.ix_(*at)] if mask else everything, at
    return shown


def sample(size: int) -> Labels:
    """Unevenly spaced, or a periodic mask could look full or empty."""
    count = min(size, _MOST_CELLS)
    edges = np.arange(count + 1) * size // count
    return np.array(edges[:-1] + np.arange(count) * 0.618034 % 1 * np.diff(edges), dtype=np.int32)
