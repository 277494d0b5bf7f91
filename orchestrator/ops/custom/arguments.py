"""The arguments of a user's kernel: what they are like, apart from the values of their arrays."""

import importlib
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from orchestrator.ops.base import ITEM_BYTES, Shape
from orchestrator.util.arrays import as_numpy, dtype_name, element_strides, is_tensor
from orchestrator.util.callables import Unkeyed
from orchestrator.util.errors import UsageError

Home = Literal["numpy", "cpu", "cuda"]  # The last two are torch's devices.


@dataclass(frozen=True)
class ArrayLayout:
    """An array without its values. To the function of a grid, it looks like one of NumPy's."""

    shape: Shape
    type_name: str
    element_strides: Shape | None  # None if it is contiguous.
    home: Home

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("size", "ndim", "dtype", "itemsize", "nbytes"):
            return getattr(np.broadcast_to(np.empty((), self.type_name), self.shape), name)
        raise AttributeError(f"a launch knows an array's shape and dtype, and not its {name}")

    def __str__(self) -> str:
        strides = f" with the strides {self.element_strides}" if self.element_strides else ""
        return f"{self.type_name}{list(self.shape)}{strides}"

    def as_meta_tensor(self) -> Any:
        torch = importlib.import_module("torch")
        tensor = torch.empty(self.shape, dtype=getattr(torch, self.type_name), device="meta")
        if self.element_strides is None:
            return tensor
        return tensor.new_empty_strided(self.shape, self.element_strides)


@dataclass(frozen=True)
class Values:
    """An array as NumPy's, which any process can unpickle, with the layout that it had."""

    layout: ArrayLayout
    held: np.ndarray | Unkeyed

    @property
    def array(self) -> np.ndarray:
        return self.held.value if isinstance(self.held, Unkeyed) else self.held


@dataclass(frozen=True)
class Alias:
    """An argument that is the very array of an output."""

    output: str


@dataclass(frozen=True)
class Arguments:
    """All of one call."""

    names: tuple[str, ...]
    arrays: dict[str, ArrayLayout]
    aliases: dict[str, str]
    constants: dict[str, Any]

    @staticmethod
    def of(args: Mapping[str, object]) -> "Arguments":
        """`args` are `normalised`."""
        arrays = {name: v.layout for name, v in args.items() if isinstance(v, Values)}
        aliases = {name: v.output for name, v in args.items() if isinstance(v, Alias)}
        constants = {n: v for n, v in args.items() if n not in arrays and n not in aliases}
        return Arguments(tuple(args), arrays, aliases, constants)

    @property
    def passed(self) -> tuple[str, ...]:
        """Those that the kernel gets. The others are for its reference and its baseline."""
        return tuple(name for name in self.names if not name.startswith("_"))

    def buffer_of(self, name: str) -> str | None:
        """None for a constant."""
        return self.aliases.get(name, name if name in self.arrays else None)

    def with_arrays(self, array_of: Callable[[str], Any]) -> dict[str, Any]:
        """Each argument's value, given that of each buffer."""
        arrays = {name: array_of(name) for name in self.arrays}
        return {n: arrays[b] if (b := self.buffer_of(n)) else self.constants[n] for n in self.names}

    def described(self) -> dict[str, str]:
        shown = self.with_arrays(lambda name: str(self.arrays[name]))
        shown |= {name: repr(plain(value)) for name, value in self.constants.items()}
        return shown | {name: f"the array {output}" for name, output in self.aliases.items()}


def plain(value: Any) -> Any:
    """NumPy's scalars as Python's."""
    return value.item() if isinstance(value, np.generic) else value


def normalised(args: object, written: Collection[str]) -> dict[str, object]:
    """With `Values` or an `Alias` for each array. Nothing is copied on the CPU."""
    if not isinstance(args, Mapping):
        kind = type(args).__name__
        raise UsageError(f"args should be a dict by name, in the kernel's order, and is a {kind}")
    found: dict[str, object] = {}
    arrays = {}
    for name, value in args.items():
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise UsageError(f"args has the key {name!r}, which is no name for an argument")
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            value = (
                value if is_tensor(value) else importlib.import_module("torch").from_dlpack(value)
            )
        if isinstance(value, np.ndarray) or is_tensor(value):
            arrays[name], value = value, Values(_layout(name, value), as_numpy(value))
        elif not (isinstance(value, Values | Alias) or _is_constant(value)):
            raise UsageError(
                f"args has {name} as a {type(value).__name__}: pass an array of NumPy or torch, "
                "a number, a text, a dtype or None"
            )
        found[name] = value
    for output, other in itertools.product(arrays.keys() & written, arrays):
        a, b = _addresses(arrays[output]), _addresses(arrays[other])
        if output == other or _home(arrays[output]) == "cuda" != _home(arrays[other]):
            continue
        if a.__array_interface__ == b.__array_interface__ and other not in written:
            found[other] = Alias(output)
        elif np.shares_memory(a, b):
            raise UsageError(
                f"the output {output} shares memory with {other}: pass one array for both, "
                "with one of them as the output, or arrays that lie apart"
            )
    return found


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    is_dtype = isinstance(value, np.dtype) or type(value).__name__ == "dtype"
    return is_dtype or isinstance(plain(value), int | float | str | None)


def _home(array: Any) -> Home:
    return "numpy" if not is_tensor(array) else "cpu" if array.is_cpu else "cuda"


def _layout(name: str, array: Any) -> ArrayLayout:
    dtype, shape = dtype_name(array), tuple(array.shape)
    if dtype not in ITEM_BYTES:
        remedy = "pass a view of it as floats" if "complex" in dtype else "convert it"
        raise UsageError(f"{name} is {dtype}: {remedy}. The types are {', '.join(ITEM_BYTES)}")
    if is_tensor(array) and (str(array.layout) != "torch.strided" or array.is_meta):
        raise UsageError(f"{name} should be a dense tensor with values: pass its parts as arrays")
    if array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous:
        return ArrayLayout(shape, dtype, None, _home(array))
    if not is_tensor(array) and any(step < 0 or step % array.itemsize for step in array.strides):
        raise UsageError(f"{name} has a stride that is negative or splits an element: pass a copy")
    return ArrayLayout(shape, dtype, element_strides(array), _home(array))


def _addresses(array: Any) -> np.ndarray:
    """An array that lies where this one does, on whatever device. It must never be read."""
    size = ITEM_BYTES[dtype_name(array)]
    start = array.data_ptr() if is_tensor(array) else array.ctypes.data
    interface = {
        "version": 3,
        "data": (start or size, True),  # An empty tensor has no address.
        "typestr": f"<u{size}",
        "shape": tuple(array.shape),
        "strides": tuple(size * step for step in element_strides(array)),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
