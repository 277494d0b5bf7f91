"""Finds a file's format from its content, because names are often wrong."""

import re
from typing import Any

from numpy.typing import NDArray

from orchestrator.errors import UsageError
from orchestrator.masks.mask import Pair
from orchestrator.masks.readers import arrays, matrix_market, smtx, table
from orchestrator.masks.readers.content import decode, read
from orchestrator.masks.readers.sparse import Sparse


def read_matrix(path: str, array: str | None, shape: Pair | None) -> Sparse | NDArray[Any]:
    """`array` picks from an .npz file, and `shape` is for sparse arrays that come without one."""
    content = read(path)
    if content.startswith(b"PK"):
        return arrays.read_npz(content, array, shape)
    if array is not None:
        raise UsageError(f"array={array}, but it is not an .npz file")
    if content.startswith(b"\x93NUMPY"):
        return arrays.read_npy(content)
    if content.startswith(b"\x80"):
        raise UsageError("it is a pickle, which could run code: save the mask with numpy.save")
    text, name = decode(content), path.lower().removesuffix(".gz")
    if matrix_market.BANNER.match(text):
        return matrix_market.read(text)
    if name.endswith(".smtx"):
        return smtx.read(text)
    if name.endswith(".mtx"):
        raise UsageError("it does not start with %%MatrixMarket")
    if re.match(r"\s*\{", text):
        raise UsageError("it is a JSON object; a DeepSpeed config needs mask=deepspeed")
    return table.read(text)
