"""Safetensors, through its own library."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize, safe_open

from orchestrator.masks.mask import Pair
from orchestrator.masks.readers.arrays import pick
from orchestrator.masks.readers.content import check_size, plain_file
from orchestrator.masks.readers.sparse import Sparse
from orchestrator.util.errors import UsageError

# NumPy lacks these. They become float32, which holds them exactly.
_NARROW = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES = {
    **_NARROW,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", "BOOL": "?"},
}


def is_safetensors(start: bytes) -> bool:
    """A file starts with its header's length in 8 bytes, and the header is a JSON object."""
    return start[4:9] == b"\0\0\0\0{"


def read(content: bytes, wanted: str | None, shape: Pair | None) -> Sparse | np.ndarray:
    try:
        tensors = dict(sorted(deserialize(content), key=lambda pair: pair[0]))
    except SafetensorError as error:
        raise _damaged(error) from error

    def member(name: str) -> np.ndarray:
        tensor = tensors[name]
        array = np.frombuffer(tensor["data"], _dtype(name, tensor["dtype"]))
        return _widened(array.reshape(tensor["shape"]), tensor["dtype"])

    return pick({name: len(t["shape"]) for name, t in tensors.items()}, member, wanted, shape)


def read_checkpoint(file: Path, wanted: str | None, shape: Pair | None) -> Sparse | np.ndarray:
    """For a file past the limit, of which only the chosen tensor is loaded."""

    def member(name: str) -> np.ndarray:
        code, sides = slices[name].get_dtype(), slices[name].get_shape()
        check_size(math.prod(sides) * _dtype(name, code).itemsize, f"its {name} is")
        if code.startswith("F8"):  # The library gives these to NumPy only as a whole file's bytes.
            raise UsageError(f"its {name} holds {code}: save that tensor to a file of its own")
        return _widened(checkpoint.get_tensor(name), code)

    try:
        with safe_open(file, framework="numpy") as checkpoint:
            slices = {name: checkpoint.get_slice(name) for name in checkpoint.offset_keys()}
            axes = {name: len(slices[name].get_shape()) for name in sorted(slices)}
            return pick(axes, member, wanted, shape)
    except SafetensorError as error:
        raise _damaged(error) from error


def matrices(path: str) -> list[str]:
    """The names of the tensors with two axes. Only the header is read."""
    with plain_file(path) as file, file.open("rb") as stream:
        if not is_safetensors(stream.read(16)):
            raise UsageError("it is not safetensors, so its matrices can't be listed: name them")
    try:
        with safe_open(file, framework="numpy") as checkpoint:
            names = checkpoint.offset_keys()
            return [name for name in names if len(checkpoint.get_slice(name).get_shape()) == 2]
    except SafetensorError as error:
        raise _damaged(error) from error


def _damaged(error: Exception) -> UsageError:
    return UsageError(f"it is safetensors, but damaged or cut short: {error}")


def _dtype(name: str, code: str) -> np.dtype[Any]:
    if code not in _DTYPES:
        raise UsageError(f"its {name} holds {code}, and a mask may hold {', '.join(_DTYPES)}")
    if code in _NARROW:
        import ml_dtypes  # noqa: F401  # It teaches NumPy these names, and takes 0.8 s to load.
    return np.dtype(_DTYPES[code])


def _widened(array: np.ndarray, code: str) -> np.ndarray:
    return array.astype(np.float32) if code in _NARROW else array
