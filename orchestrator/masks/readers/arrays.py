"""NumPy's .npy and .npz. The latter may hold dense arrays, SciPy's matrices, or CSR and COO."""

import io
import math
import tokenize
import zipfile
import zlib
from typing import Any

import numpy as np
from numpy.lib import format as npy

from orchestrator.masks.mask import Pair
from orchestrator.masks.readers.content import check_size
from orchestrator.masks.readers.named import pick
from orchestrator.masks.readers.sparse import Sparse
from orchestrator.util.errors import UsageError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def read_npy(content: bytes) -> np.ndarray:
    stream = io.BytesIO(content)
    shape, fortran, dtype = _header(stream)
    if dtype.hasobject:
        raise UsageError("it holds Python objects, and unpickling them could run code")
    check_size(size := math.prod(shape) * dtype.itemsize, f"its array of shape {shape} is")
    if size > (present := len(content) - stream.tell()):
        raise UsageError(f"it is cut short: shape {shape} needs {size} bytes, and it has {present}")
    try:
        return np.ndarray(shape, dtype, content, stream.tell(), order="F" if fortran else "C")
    except ValueError as error:
        raise UsageError(f"its .npy header is damaged: {error}") from error


def _header(stream: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        first = npy.read_magic(stream) == (1, 0)
        return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise UsageError(f"its .npy header is damaged or cut short: {error}") from error


def read_npz(content: bytes, wanted: str | None, shape: Pair | None) -> Sparse | np.ndarray:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _pick(archive, wanted, shape)
    except _DAMAGE as error:
        raise UsageError(f"its zip archive is damaged or cut short: {error}") from error


def _pick(archive: zipfile.ZipFile, wanted: str | None, shape: Pair | None) -> Sparse | np.ndarray:
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise UsageError(
            "it is a zip archive without NumPy arrays. torch's files are pickles, which could "
            "run code: save the mask with numpy.save, or a spreadsheet as CSV"
        )

    def member(name: str) -> np.ndarray:
        check_size(archive.getinfo(f"{name}.npy").file_size, f"unpacked, its {name} is")
        return read_npy(archive.read(f"{name}.npy"))

    axes = {name: len(_header(archive.open(f"{name}.npy"))[0]) for name in names}
    return pick(axes, member, wanted, shape)
