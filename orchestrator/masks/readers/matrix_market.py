"""Matrix Market, through SciPy."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.masks.readers.sparse import Sparse, from_coo
from orchestrator.util.errors import UsageError

# As people write it. SciPy takes only the standard spelling.
BANNER = re.compile(r"^\s*%+\s*MatrixMarket", re.IGNORECASE)


def read(text: str) -> Sparse | NDArray[Any]:
    from scipy.io import mminfo, mmread

    if not BANNER.match(text):
        raise UsageError("it does not start with %%MatrixMarket")
    text = BANNER.sub("%%MatrixMarket", text, count=1)
    banner, _, rest = text.partition("\n")
    body = re.sub(r"(?m)^[ \t]*%.*$", "", rest)  # Blank lines stay, for the numbers in messages.
    # SciPy reads as much of a number as it understands, and would take 0,5 for a zero.
    if odd := re.search(r"[^\s\d.eE+-]", re.sub(r"(?i)inf(inity)?|nan", "", body)):
        raise UsageError(f"it has {odd[0]!r} among its numbers")
    content = f"{banner}\n{body}\n".encode()
    try:
        rows, columns, entries, form, _, symmetry = mminfo(io.BytesIO(content))
        if symmetry != "general" and rows != columns:
            raise UsageError(f"it is {symmetry}, but not square")
        if form == "array":
            entries = rows * columns
            if symmetry != "general":
                entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        # SciPy allocates for what the header promises, and fills some missing values with zeros.
        if entries != (found := len(re.findall(r"(?m)^[ \t]*\S", body)) - 1):
            raise UsageError(f"it promises {entries} entries, and has {found}: is it cut short?")
        if not rows or not columns:
            return np.empty((0, 0))
        matrix = mmread(io.BytesIO(content), spmatrix=False)
    except (ValueError, OverflowError, RuntimeError) as error:
        raise UsageError(f"it is not valid Matrix Market: {error}") from error
    if isinstance(matrix, np.ndarray):
        return matrix
    return from_coo((rows, columns), matrix.row, matrix.col, matrix.data)
