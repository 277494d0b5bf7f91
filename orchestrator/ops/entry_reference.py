"""References of products by entry. Their memory grows with the entries, never with the area."""

import functools
import sys
import warnings
from collections.abc import Callable

import numpy as np

from orchestrator.masks.entries import EntryMask, by_entry
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.reference import Lines, Upload

At = Callable[[slice, Lines, Lines], Array]
_ELEMENTS_AT_ONCE = 2**18


def weighted(problem: Problem, w: Array, i: Array, upload: Upload) -> At:
    """Of SpMM, where `w` holds the entries' values and `i` is k x n."""
    mask, matrices = by_entry(problem.masks["weight"]), problem.op.output_shape()[0]

    @functools.cache
    def whole(matrix: int) -> Array:
        values, dense = w if w.ndim == 1 else w[matrix], i if i.ndim == 2 else i[matrix]
        return sparse_matrix(mask, values) @ dense

    def at(some: slice, rows: Lines, columns: Lines) -> Array:
        numbers = range(matrices)[some]
        found = upload(np.zeros((len(numbers), len(rows), len(columns))))
        for place, matrix in enumerate(numbers):
            found[place] = whole(matrix)[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return found

    return at


def sampled(problem: Problem, w: Array, i: Array, upload: Upload) -> At:
    """Of SDDMM, for a run of entries."""
    m, k, layouts = problem.sizes["m"], problem.sizes["k"], problem.layouts
    step = max(1, _ELEMENTS_AT_ONCE * (1 if isinstance(w, np.ndarray) else 64) // k)

    @functools.cache
    def lines() -> tuple[np.ndarray, ...]:
        mask = by_entry(problem.masks["output"])
        return *np.divmod(mask.entry_rows(), m), mask.columns

    def at(some: slice, _: Lines, entries: Lines) -> Array:
        repeats = np.arange(problem.repeats)[some, None]
        found = upload(np.zeros((len(repeats), 1, len(entries))))
        for start in range(0, len(entries), step):
            layout, row, column = (own[entries[start : start + step]] for own in lines())
            matrix = upload(repeats * layouts + layout)
            left, right = (
                x[upload(line)] if x.ndim == 2 else x[matrix, upload(line)]
                for x, line in ((w, row), (i, column))
            )
            found[:, 0, start : start + step] = (left * right).sum(-1)
        return found

    return at


def sparse_matrix(mask: EntryMask, values: Array) -> Array:
    """SciPy's or torch's, as the values are. It shares their memory."""
    if isinstance(values, np.ndarray):
        from scipy.sparse import csr_array

        matrix = csr_array((values, mask.columns, mask.offsets), mask.shape)
        matrix.data = values  # SciPy copies a small part of a larger array.
        return matrix
    torch = sys.modules["torch"]
    indices = (torch.asarray(own, device=values.device) for own in (mask.offsets, mask.columns))
    with warnings.catch_warnings(action="ignore"):  # That sparse tensors are in beta.
        return torch.sparse_csr_tensor(*indices, values, mask.shape, check_invariants=False)
