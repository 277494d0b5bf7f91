"""DLMC's .smtx: a line of `rows, columns, entries`, a line of CSR offsets, a line of columns."""

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.readers.sparse import Sparse, from_csr
from orchestrator.util.errors import UsageError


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
