"""NumPy arrays that start at a multiple of 64 bytes.

TVM's kernels segfault on less, and NumPy promises only 16.
"""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64
_FIRST_BYTE: Any = ctypes.c_char.from_buffer


def address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(_FIRST_BYTE(array))  # This takes a quarter of the time.
    except (TypeError, ValueError):  # It is read-only, strided or empty.
        return array.ctypes.data


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % ALIGNMENT)


def copy(array: np.ndarray) -> np.ndarray:
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result
