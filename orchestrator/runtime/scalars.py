"""The types of a kernel's scalar arguments, by Triton's names for them."""

import importlib
import struct
from typing import Any

import numpy as np

# Each type's code for `struct`. A bf16 is the upper half of an fp32.
_INTEGERS = {"u1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q"}
_INTEGERS |= {"u8": "B", "u16": "H", "u32": "I", "u64": "Q"}
_FLOATS = {"fp16": "e", "bf16": "f", "fp32": "f", "fp64": "d"}
TYPES = (*_INTEGERS, *_FLOATS)


def converted(kind: str, value: object) -> float:
    """As a Python number of that kind. Raises ValueError where the type can't hold it."""
    if kind not in TYPES:
        raise ValueError(f"a scalar's type should be one of {', '.join(TYPES)}")
    if not isinstance(value, int | float):
        raise ValueError("it should be a number")
    if kind in _FLOATS:
        try:
            bits(kind, value)
        except OverflowError:
            raise ValueError("it is too large for that type") from None
        return float(value)
    width = int(kind[1:])
    low = -(2 ** (width - 1)) if kind.startswith("i") else 0
    if not low <= value < low + 2**width or value != int(value):
        raise ValueError(f"it should be a whole number from {low} to {low + 2**width - 1}")
    return int(value)


def number(kind: str, value: float | str) -> float:
    return float(value) if kind in _FLOATS else int(value)


def bits(kind: str, given: float | str) -> int:
    """As from Triton's launcher, where an fp32 overflows to infinity and a bf16 is cut off."""
    code, value = (_INTEGERS | _FLOATS)[kind], number(kind, given)
    if kind in _FLOATS:
        with np.errstate(over="ignore"):
            value = float(np.float32(value) if code == "f" else value)
    word = int.from_bytes(struct.pack(f"<{code}", value), "little")
    return word >> 16 if kind == "bf16" else word


def unannotated_type(value: float) -> str:
    """The type that Triton's JIT gives a number."""
    if isinstance(value, float):
        return "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"


def encoded(constant: Any) -> Any:
    """A Triton kernel's constant as JSON can hold it."""
    constant = constant.item() if isinstance(constant, np.generic) else constant
    if type(constant).__name__ == "constexpr":
        return encoded(constant.value)
    if isinstance(constant, tuple):
        return list(map(encoded, constant))
    if type(constant).__module__.startswith("triton.") and type(constant).__name__ == "dtype":
        return {"dtype": constant.name}
    if not isinstance(constant, int | float | str | None):
        raise TypeError("a constant should be a number, a text, None, or a dtype of Triton's")
    return constant


def decoded(constant: Any) -> Any:
    if isinstance(constant, dict):
        return importlib.import_module("triton.language").dtype(constant["dtype"])
    return tuple(map(decoded, constant)) if isinstance(constant, list) else constant
