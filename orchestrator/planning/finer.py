"""Finds the blocks that a weight was pruned in, where those are smaller than the problem's."""

import dataclasses
import functools

import numpy as np

from orchestrator.masks.algebra import reblocked
from orchestrator.masks.mask import MOST_BLOCKS, Mask, Pair
from orchestrator.ops.base import Problem
from orchestrator.planning.tiles import pooled
from orchestrator.util.caches import per_sweep

_SAMPLE_ELEMENTS = 2**18
_LEAST_FILL = 0.75  # Of the smaller blocks that are kept.
_MOST_LEFT = 0.75  # Of the work that the problem's own blocks leave.


def finer_block(mask: Mask) -> Pair | None:
    """The largest one that the mask nearly fills where it touches it, if that saves enough work."""
    if not mask.partial.size:
        return None
    places, (height, width) = np.flatnonzero(mask.blocks), mask.block
    count = min(len(places), max(1, _SAMPLE_ELEMENTS // (height * width)))
    sample = mask.at(np.random.default_rng(0).choice(places, count, replace=False))
    elements = mask.layouts * mask.shape[0] * mask.shape[1]

    def suits(block: Pair) -> bool:
        area = block[0] * block[1]
        left = int(np.count_nonzero(pooled(sample, 1, *block))) * area
        is_filled = int(np.count_nonzero(sample)) >= _LEAST_FILL * left
        return is_filled and left <= _MOST_LEFT * sample.size and elements <= area * MOST_BLOCKS

    blocks = [(rows, columns) for rows in _divisors(height) for columns in _divisors(width)]
    largest_first = sorted(blocks[1:], key=lambda block: (-block[0] * block[1], -block[0]))
    return next(filter(suits, largest_first), None)


@functools.partial(per_sweep, most=4)
def in_blocks(problem: Problem, block: Pair) -> Problem:
    """The same product, with its weight's mask in blocks of this size."""
    masks = dict(problem.masks)
    masks["weight"] = reblocked(masks["weight"], block)
    sides = problem.block | {"m": block[0], "k": block[1]}
    return dataclasses.replace(problem, block=sides, masks=masks)


def _divisors(side: int) -> list[int]:
    return [part for part in range(1, side + 1) if side % part == 0]
