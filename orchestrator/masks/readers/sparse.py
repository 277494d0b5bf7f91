"""Stored entries: from index arrays, which are checked, and from DLMC's .smtx."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.mask import Pair
from orchestrator.util.errors import UsageError


@dataclass(frozen=True)
class Sparse:
    """A matrix as the row, column and value of each stored entry."""

    shape: Pair
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    values: np.ndarray


def integers(array: np.ndarray, what: str) -> NDArray[np.int64]:
    whole = array.dtype.kind in "iu" or (
        array.dtype.kind == "f" and np.isfinite(array).all() and (array == array.round()).all()
    )
    if array.ndim != 1 or not whole:
        raise UsageError(f"its {what} should be a list of whole numbers")
    with np.errstate(invalid="ignore"):
        return array.astype(np.int64)


def from_coo(
    shape: Pair, rows: np.ndarray, columns: np.ndarray, values: np.ndarray | None
) -> Sparse:
    rows, columns = integers(rows, "rows"), integers(columns, "columns")
    values = np.ones(len(rows), dtype=bool) if values is None else values
    if not rows.shape == columns.shape == values.shape:
        raise UsageError(
            f"it has {len(rows)} rows, {len(columns)} columns and {values.size} values "
            "for its entries, which should be equally many"
        )
    for what, indices, size in (("row", rows, shape[0]), ("column", columns, shape[1])):
        if (outside := indices[(indices < 0) | (indices >= size)]).size:
            raise UsageError(f"it has an entry in {what} {outside[0]}, outside 0 to {size - 1}")
    return Sparse(shape, rows, columns, values)


def from_csr(
    shape: Pair, offsets: np.ndarray, columns: np.ndarray, values: np.ndarray | None
) -> Sparse:
    offsets = integers(offsets, "offsets")
    if len(offsets) != shape[0] + 1:
        raise UsageError(f"it has {len(offsets)} offsets, and {shape[0]} rows need one more")
    if offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
        raise UsageError("its offsets should start at 0 and never fall")
    if offsets[-1] != columns.size:
        raise UsageError(
            f"its offsets promise {offsets[-1]} entries, and it has {columns.size}: "
            "is it cut short?"
        )
    return from_coo(shape, np.repeat(np.arange(shape[0]), np.diff(offsets)), columns, values)


def read(text: str) -> Sparse:
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > 3:
        raise UsageError(f"it has {len(lines)} lines, and .smtx has three")
    header, offsets, columns = (
        _numbers(n, line) for n, line in enumerate([*lines, "", "", ""][:3])
    )
    if len(header) != 3 or (header < 0).any():
        raise UsageError("its first line should be: rows, columns, entries")
    rows, width, entries = map(int, header)
    if len(columns) != entries:
        raise UsageError(f"it promises {entries} entries, and has {len(columns)}: is it cut short?")
    return from_csr((rows, width), offsets, columns, None)


def _numbers(number: int, line: str) -> NDArray[np.int64]:
    try:
        return np.array(line.replace(",", " ").split(), dtype=np.int64)
    except (ValueError, OverflowError) as error:
        raise UsageError(f"line {number + 1} should hold whole numbers only: {error}") from error
