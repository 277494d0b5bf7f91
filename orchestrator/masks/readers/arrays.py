"""NumPy's .npy and .npz, and finding a dense or a sparse matrix among named arrays."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from orchestrator.masks.mask import Pair
from orchestrator.masks.readers.content import check_size, choose, listed
from orchestrator.masks.readers.sparse import Sparse, from_coo, from_csr, integers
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
