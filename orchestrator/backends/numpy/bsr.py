"""A weight in blocks, with NumPy's BLAS or with SciPy's BSR matrices."""

import itertools
from collections.abc import Callable

import numpy as np

from orchestrator.backends.library import blocks
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import Problem
from orchestrator.runtime.launcher import Call, Returning

ROUTINES = "gemm", "bsr"
_STRIP = 16

Weight = Callable[[np.ndarray], np.ndarray]  # From a matrix of I to one of O.


def default_routine(problem: Problem) -> str:
    """SciPy's BSR product is plain loops, and takes up to 30 times as long."""
    return "bsr" if problem.block["m"] == 1 else "gemm"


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
    return Returning(lambda: [weights[b](inputs[b]) for b in range(matrices)])


def transposed(matrix: np.ndarray) -> np.ndarray:
    """A contiguous copy. In one go, NumPy would miss the cache with each element."""
    copy = np.empty(matrix.shape[::-1], matrix.dtype)
    for top in range(0, len(matrix), _STRIP):
        copy[:, top : top + _STRIP] = matrix[top : top + _STRIP].T
    return copy


def _bsr(mask: Mask, layout: int, values: np.ndarray) -> Weight:
    from scipy.sparse import bsr_array

    pointers, _, columns = blocks.structure(mask, layout)
    weight = bsr_array((values, columns, pointers), mask.shape)
    return lambda dense: weight @ transposed(dense)


def _gemms(mask: Mask, layout: int, values: np.ndarray) -> Weight:
    """One for each block row: its kept blocks side by side, times their part of I."""
    pointers, _, columns = blocks.structure(mask, layout)
    (height, depth), spans = mask.block, [slice(*ends) for ends in itertools.pairwise(pointers)]
    rows = [(values[span].swapaxes(0, 1).reshape(height, -1), columns[span]) for span in spans]

    def product(dense: np.ndarray) -> np.ndarray:
        n = len(dense)
        cells = transposed(dense).reshape(-1, depth, n)
        out = np.empty((len(rows), height, n), dense.dtype)
        for target, (weights, used) in zip(out, rows, strict=True):
            np.matmul(weights, cells.take(used, axis=0).reshape(-1, n), out=target)
        return out

    return product
