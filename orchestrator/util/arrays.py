"""Views of one memory for NumPy and for torch, also in the floats that NumPy itself lacks."""

import importlib
import sys
from typing import Any

import numpy as np

_OF_ML_DTYPES = "bfloat16", "float8_e4m3fn", "float8_e5m2"


def dtype_name(array: Any) -> str:
    dtype = array.dtype
    name = dtype if isinstance(dtype, np.dtype) else getattr(dtype, "name", dtype)
    return str(name).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _OF_ML_DTYPES:
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def is_tensor(value: object) -> bool:
    return hasattr(value, "data_ptr") and hasattr(value, "is_cpu")


def as_numpy(array: Any) -> np.ndarray:
    """A GPU's tensor is copied."""
    if not is_tensor(array):
        return np.asarray(array)
    if (name := str(array.dtype).removeprefix("torch.")) not in _OF_ML_DTYPES:
        return array.numpy(force=True)  # type: ignore[no-any-return]
    bits = getattr(importlib.import_module("torch"), f"int{8 * array.element_size()}")
    return np.asarray(array.detach().view(bits).numpy(force=True)).view(numpy_dtype(name))


def as_torch(array: np.ndarray) -> Any:
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    if array.dtype.isbuiltin != 2:
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, dtype_name(array)))


def element_strides(array: Any) -> tuple[int, ...]:
    """With 0 for an axis of one element, whose stride means nothing."""
    steps = array.stride() if is_tensor(array) else [s // array.itemsize for s in array.strides]
    return tuple(step * (side > 1) for step, side in zip(steps, array.shape, strict=True))


def assign(target: Any, source: Any) -> None:
    """Where the target repeats an element along an axis, it gets the source's first."""
    once = tuple(slice(None if step else 1) for step in element_strides(target))
    target[(*once, ...)] = source[(*once, ...)]
