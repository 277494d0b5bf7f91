"""Finds a file's format from its content, because names are often wrong."""

import json
import os
import re
from pathlib import Path

import numpy as np

from orchestrator.masks.mask import Pair
from orchestrator.masks.readers import arrays, matrix_market, sparse, table, tensors
from orchestrator.masks.readers.content import choose, decode, is_too_large, plain_file, read
from orchestrator.masks.readers.sparse import Sparse
from orchestrator.util.errors import UsageError


def read_matrix(path: str, array: str | None, shape: Pair | None) -> Sparse | np.ndarray:
    """`array` picks one of several matrices, and `shape` is for sparse arrays without one."""
    if _is_index(path):
        shards = _shards(path)
        array = choose(list(shards), array)
        path = str(Path(path).parent / shards[array])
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


def matrices_of_checkpoint(path: str) -> list[str]:
    """The names of its tensors with two axes, with numbers in their natural order."""
    shards = dict.fromkeys(_shards(path).values()) if _is_index(path) else [Path(path).name]
    names = [name for shard in shards for name in tensors.matrices(str(Path(path).parent / shard))]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda found: found[0].zfill(20), name))


def _is_index(path: str) -> bool:
    return path.lower().endswith(".index.json")


def _shards(path: str) -> dict[str, str]:
    """Of a checkpoint in several files, the file of each tensor."""
    try:
        return {
            name: os.fspath(to) for name, to in json.loads(decode(read(path)))["weight_map"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            "it is no index of a checkpoint, which has a weight_map of files"
        ) from error
