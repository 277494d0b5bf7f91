"""Finds a file's format from its content, because names are often wrong."""

import re

import numpy as np

from orchestrator.masks.mask import Pair
from orchestrator.masks.readers import arrays, matrix_market, sparse, table, tensors
from orchestrator.masks.readers.content import decode, is_too_large, plain_file, read
from orchestrator.masks.readers.sparse import Sparse
from orchestrator.util.errors import UsageError


def read_matrix(path: str, array: str | None, shape: Pair | None) -> Sparse | np.ndarray:
    """`array` picks one of several matrices, and `shape` is for sparse arrays without one."""
    with plain_file(path) as file, file.open("rb") as stream:
        if is_too_large(file) and tensors.is_safetensors(stream.read(16)):
            return tensors.read_checkpoint(file, array, shape)
    content = read(path)
    if content.startswith((b"PK\3\4", b"PK\5\6")):
        return arrays.read_npz(content, array, shape)
    if matrix_market.is_tar(content):
        return matrix_market.read(decode(matrix_market.matrix_in(content, array)))
    if tensors.is_safetensors(content):
        return tensors.read(content, array, shape)
    if array is not None:
        raise UsageError(f"array={array}, but it is not .npz, safetensors or .tar.gz")
    if content.startswith(b"\x93NUMPY"):
        return arrays.read_npy(content)
    if content.startswith(b"\x80"):
        raise UsageError("it is a pickle, which could run code: save the mask with numpy.save")
    text, name = decode(content), path.lower().removesuffix(".gz")
    if matrix_market.BANNER.match(text) or name.endswith(".mtx"):
        return matrix_market.read(text)
    if name.endswith(".smtx"):
        return sparse.read(text)
    if re.match(r"\s*\{(?![ \t,;|]*[01]\b)", text):
        raise UsageError("it is a JSON object; a DeepSpeed config needs mask=deepspeed")
    return table.read(text)
