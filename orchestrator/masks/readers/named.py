"""Finds a matrix among named arrays: a dense one, or the parts of a sparse one."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Pair
from orchestrator.masks.readers.content import choose, listed
from orchestrator.masks.readers.sparse import Sparse, from_coo, from_csr, integers
from orchestrator.util.errors import UsageError

# What the index arrays of a sparse matrix may be called after their prefix, by kind.
_INDICES: dict[str, list[tuple[str, ...]]] = {
    "csr": [
        ("indptr", "indices"),
        ("crow_indices", "col_indices"),
        ("row_offsets", "column_indices"),
        ("row_ptr", "col_idx"),
        ("row_ptr", "col_ind"),
        ("rowptr", "col"),
    ],
    "coo": [("row", "col"), ("rows", "cols"), ("rows", "columns"), ("row_indices", "col_indices")],
    "stacked": [("coords",), ("indices",), ("edge_index",)],
    "diagonals": [("offsets", "data")],
}
_VALUES = ("data", "values", "value", "vals", "val")
_SHAPES = ("shape", "size", "dense_shape")

Loader = Callable[..., np.ndarray | None]


def pick(
    axes: dict[str, int],
    member: Callable[[str], np.ndarray],
    wanted: str | None,
    shape: Pair | None,
) -> Sparse | np.ndarray:
    """`axes` has each array's number of axes by its name, and `member` loads one."""
    sparse = _sparse_groups(list(axes))
    taken = {p + end for p, (_, ends) in sparse.items() for end in (*ends, *_VALUES)}
    dense = [name for name in axes if name not in taken and axes[name] > 1]
    prefixes = {prefix.strip("_./-") or "sparse": prefix for prefix in sparse}
    if not prefixes and not dense:
        raise UsageError(f"none of its arrays is a matrix, CSR or COO: {listed(list(axes))}")
    if wanted and wanted not in dense and wanted.strip("_./-") in prefixes:
        wanted = wanted.strip("_./-")
    if (choice := choose([*prefixes, *dense], wanted)) in dense:
        return member(choice)
    prefix = prefixes[choice]

    def load(*ends: str) -> np.ndarray | None:
        return next((member(prefix + end) for end in ends if prefix + end in axes), None)

    return _sparse(load, *sparse[prefix], shape)


def _sparse_groups(names: list[str]) -> dict[str, tuple[str, tuple[str, ...]]]:
    """By prefix, the kind of matrix and the names of its index arrays."""
    groups: dict[str, tuple[str, tuple[str, ...]]] = {}
    taken: set[str] = set()
    for kind, spellings in _INDICES.items():
        for ends in spellings:
            for prefix in (n.removesuffix(ends[0]) for n in names if n.endswith(ends[0])):
                members = {prefix + end for end in ends}
                # Alone, such a name could be anything.
                known = len(ends) > 1 or any(prefix + end in names for end in _SHAPES + _VALUES)
                if members <= set(names) - taken and (known or ends == ("edge_index",)):
                    groups.setdefault(prefix, (kind, ends))
                    taken |= members
    return groups


def _sparse(load: Loader, kind: str, ends: tuple[str, ...], shape: Pair | None) -> Sparse:
    if (stored := load(*_SHAPES)) is not None:
        if len(sides := integers(stored, "shape")) != 2:
            raise UsageError(f"its shape is {sides.tolist()}, and a sparse mask has two axes")
        shape = int(sides[0]), int(sides[1])
    if shape is None or min(shape) < 1:
        raise UsageError("its sparse arrays have no shape: give one, as with shape=[512,512]")
    indices = [array for end in ends if (array := load(end)) is not None]
    values, label = load(*_VALUES), load("format")
    form = "" if label is None else str(label.astype("U").flat[0])
    if kind == "stacked":
        pairs = indices[0]
        if pairs.ndim != 2 or 2 not in pairs.shape or (pairs.shape == (2, 2) and not form):
            raise UsageError(
                f"its {ends[0]} of shape {pairs.shape} is not plainly rows and columns"
            )
        rows, columns = pairs if len(pairs) == 2 else pairs.T
        return from_coo(shape, rows, columns, values)
    if kind == "coo":
        return from_coo(shape, indices[0], indices[1], values)
    if kind == "diagonals":
        return _diagonals(shape, integers(indices[0], "offsets"), indices[1])
    if form == "csc" or (not form and shape[0] != shape[1] == indices[0].size - 1):
        flipped = from_csr((shape[1], shape[0]), indices[0], indices[1], values)
        return Sparse(shape, flipped.columns, flipped.rows, flipped.values)
    if values is not None and values.ndim == 3 and values.shape[1] and values.shape[2]:
        _, height, width = values.shape
        blocks = from_csr((shape[0] // height, shape[1] // width), indices[0], indices[1], None)
        if len(values) != len(blocks.rows):
            raise UsageError(f"it has {len(values)} blocks of values for {len(blocks.rows)} places")
        block, y, x = np.nonzero(values)
        rows, columns = blocks.rows[block] * height + y, blocks.columns[block] * width + x
        return from_coo(shape, rows, columns, values[block, y, x])
    return from_csr(shape, indices[0], indices[1], values)


def _diagonals(shape: Pair, offsets: NDArray[np.int64], values: np.ndarray) -> Sparse:
    if values.ndim != 2 or len(values) != len(offsets):
        raise UsageError("it should have a row of values for each of its offsets")
    diagonal, columns = np.nonzero(values[:, : shape[1]])
    rows = columns - offsets[diagonal]
    inside = (rows >= 0) & (rows < shape[0])
    return from_coo(shape, rows[inside], columns[inside], values[diagonal, columns][inside])
