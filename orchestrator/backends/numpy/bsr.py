"""A weight in blocks, with NumPy's BLAS or with SciPy's BSR matrices."""

import itertools
from collections.abc import Callable

import numpy as np

from orchestrator.backends.library import blocks
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import Problem
from orchestrator.runtime.launcher import Call, Returning

ROUTINES = "gemm", "bsr"
_LEAST_GEMM_ROWS = 4  # SciPy's plain loops win only where a block has fewer.

Weight = Callable[[np.ndarray], np.ndarray]  # From I as k x n to a matrix of O.


def default_routine(problem: Problem) -> str:
    return ROUTINES[problem.block["m"] < _LEAST_GEMM_ROWS]


def bind(problem: Problem, buffers: dict[str, np.ndarray], routine: str) -> Call:
    mask, matrices = problem.masks["weight"], len(buffers["O"])
    weights: dict[int, Weight] = {}
    for layout in range(mask.heads):
        values, kept = blocks.packed(
            blocks.of_layout(buffers["W"], layout, mask.heads), mask, layout
        )
        own = [(_gemms if routine == "gemm" else _bsr)(mask, layout, x * kept) for x in values]
        weights.update(zip(range(layout, matrices, mask.heads), itertools.cycle(own)))
    inputs = np.broadcast_to(buffers["I"], (matrices, *buffers["I"].shape[-2:]))
    return Returning(lambda: [weights[b](inputs[b].T) for b in range(matrices)])


def _bsr(mask: Mask, layout: int, values: np.ndarray) -> Weight:
    from scipy.sparse import bsr_array

    pointers, _, columns = blocks.structure(mask, layout)
    product: Weight = bsr_array((values, columns, pointers), mask.shape).__matmul__
    return product


def _gemms(mask: Mask, layout: int, values: np.ndarray) -> Weight:
    """One for each block row: its kept blocks side by side, times their part of I."""
    pointers, _, columns = blocks.structure(mask, layout)
    (height, depth), spans = mask.block, [slice(*ends) for ends in itertools.pairwise(pointers)]
    rows = [(values[span].swapaxes(0, 1).reshape(height, -1), columns[span]) for span in spans]

    def product(dense: np.ndarray) -> np.ndarray:
        n = dense.shape[1]
        cells = np.ascontiguousarray(dense).reshape(-1, depth, n)
        out = np.empty((len(rows), height, n), dense.dtype)
        for target, (weights, used) in zip(out, rows, strict=True):
            np.matmul(weights, cells.take(used, axis=0).reshape(-1, n), out=target)
        return out

    return product
