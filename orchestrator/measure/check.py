"""Compares a whole output with the op's float64 reference."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import StageError, Status
from orchestrator.masks.mask import Mask
from orchestrator.measure.bench import Bench
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.base import Layout

# Of the relative norm error overall; one block may have twice as much. Rounding the output costs
# at most half of this in the 16-bit types. TF32 errs by 3e-4, so it fails as float32.
TOLERANCE = {"float32": 3e-5, "float16": 1e-3, "bfloat16": 8e-3}
# A few elements can be near zero by cancellation, so an error is held against at least this
# share of their typical size.
_SMALLEST_NORM = 0.25
_STRIP_ROWS = 256
_PIECE_ELEMENTS = 2**22


@dataclass(frozen=True)
class _Piece:
    """Some blocks of some matrices, as (matrices, blocks, block rows, block columns)."""

    matrices: range
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    areas: Array  # How many elements of each block count. The others must be zero.
    expected: Array
    actual: Array


def relative_error(
    bench: Bench, problem: Problem, layout: Layout, inputs: dict[str, Array], output: Array
) -> float:
    """The relative norm error. Raises `wrong_result` if it, or any one block's, is too large."""
    tolerance = TOLERANCE[problem.dtype]
    floor = (_SMALLEST_NORM * problem.op.output_scale(problem)) ** 2
    total_error = total_norm = 0.0
    for piece in _pieces(bench, problem, layout, inputs, output):
        with np.errstate(invalid="ignore", over="ignore"):
            errors = ((piece.actual - piece.expected) ** 2).sum((2, 3))
        norms = (piece.expected**2).sum((2, 3)).clip(min=floor * piece.areas)
        good = errors <= (2 * tolerance) ** 2 * norms  # False for NaN.
        if not good.all():
            matrix, block = divmod(int((good * 1).argmin()), good.shape[1])
            worst, norm = float(errors[matrix, block]), float(norms[matrix, block])
            fault = (
                "holds NaN or infinity, or was not written"
                if not math.isfinite(worst)
                else f"has a relative error of {math.sqrt(worst / norm):.2g}, "
                f"over the limit of {2 * tolerance:.2g}"
                if norm
                else "should be zero"
            )
            place = f"({piece.rows[block]}, {piece.columns[block]})"
            message = f"block {place} of matrix {piece.matrices[matrix]} {fault}"
            raise StageError(Status.WRONG_RESULT, message)
        total_error += float(errors.sum())
        total_norm += float(norms.sum())
    error = math.sqrt(total_error / total_norm) if total_norm else 0.0
    if error > tolerance:
        message = f"the output has a relative error of {error:.2g}, over the limit of {tolerance}"
        raise StageError(Status.WRONG_RESULT, message)
    return error


def _pieces(
    bench: Bench, problem: Problem, layout: Layout, inputs: dict[str, Array], output: Array
) -> Iterator[_Piece]:
    """Walk strips of rows, with only the columns that they use, so memory stays bounded."""
    matrices, m, n = problem.op.output_shape()
    bm, bn, layouts = problem.block["m"], problem.block["n"], problem.layouts
    grid = layout.stored(problem)
    mask = Mask((m, n), (bm, bn), grid) if layout is Layout.MATRIX else problem.masks["output"]
    step, slot = max(1, _STRIP_ROWS // bm), 0
    for head, top in itertools.product(range(layouts), range(0, grid.shape[1], step)):
        strip = grid[head, top : top + step]
        used = np.flatnonzero(strip.any(axis=0))
        if not used.size:
            continue
        i, j = np.nonzero(strip[:, used])
        rows = np.arange(top * bm, min(m, (top + len(strip)) * bm))
        columns = (used[:, None] * bn + np.arange(bn)).ravel()
        columns = columns[columns < n]
        kept = mask.at(np.ravel_multi_index((head % mask.heads, top + i, used[j]), grid.shape))
        areas = np.count_nonzero(kept, axis=(1, 2))
        on_device = [bench.upload(array) for array in (rows, columns, i, j, areas, kept)]
        padded = (len(strip), bm, len(used), bn)
        batch = max(1, _PIECE_ELEMENTS // math.prod(padded))
        for first in range(0, problem.repeats, batch):
            some = slice(first * layouts + head, (first + batch) * layouts, layouts)
            expected = problem.op.reference(inputs, some, *on_device[:2])
            if layout is Layout.MATRIX:
                dense = bench.float64(output[some, top * bm : top * bm + len(rows)])
                actual = _blocks(bench, dense, padded, *on_device[2:4])
            else:
                actual = bench.float64(output[first : first + batch, slot : slot + len(i)])
            expected = _blocks(bench, expected, padded, *on_device[2:4])
            expected *= on_device[5]
            yield _Piece(range(matrices)[some], top + i, used[j], on_device[4], expected, actual)
        slot += len(i)


def _blocks(bench: Bench, dense: Array, padded: tuple[int, ...], i: Array, j: Array) -> Array:
    """Blocks (i, j) of a stack of matrices, with zeros where they stick out."""
    count, height, width = dense.shape
    shape = (count, padded[0] * padded[1], padded[2] * padded[3])
    if shape != (count, height, width):
        whole = bench.float64(bench.full(math.prod(shape), 0, "float32")).reshape(shape)
        whole[:, :height, :width] = dense
        dense = whole
    return dense.reshape(count, *padded).swapaxes(2, 3)[:, i, j]
