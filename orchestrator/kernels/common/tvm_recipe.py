"""What it takes to trace one of TVM's kernels: its function, its buffers and its constants."""

import ast
import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Tables
from orchestrator.util.keys import digest

WRITTEN_FILE = "kernel.py"
_FOLLOWED = "orchestrator.kernels", "orchestrator.planning"  # The latter lays out the tables.

Operands = Mapping[str, tuple[int, str]]  # The number of elements and the dtype of each.


class BufferType(NamedTuple):
    """An operand is flat, and indexed in 64 bits. A table keeps its shape."""

    shape: tuple[int, ...]
    dtype: str
    is_table: bool = False


@dataclass(frozen=True)
class Pointer:
    """A flat buffer of any size, which is aligned only to its elements."""

    element: str


@dataclass(frozen=True)
class Scalar:
    """A number that each call gives."""

    dtype: str

    @property
    def launch_type(self) -> str:
        """Its name among the `TYPES` of runtime/scalars.py, which are Triton's."""
        return {"int32": "i32", "int64": "i64", "float32": "fp32"}[self.dtype]


Parameters = Mapping[str, BufferType | Pointer | Scalar]


@dataclass(frozen=True)
class Recipe:
    """A call of `kernel` with these buffers and constants builds the function `name`."""

    kernel: Callable[..., None]
    name: str
    buffers: Parameters
    constants: dict[str, object]
    code: str  # As `code_of` gave it in the process that wrote the recipe.

    @property
    def key(self) -> str:
        types = list(self.buffers.items())  # Their order counts.
        return digest(self.kernel.__name__, self.name, types, self.constants, self.code)

    @property
    def source(self) -> str:
        """The kernel's module, after a comment with the constants of this build."""
        lines = [f"Built by {self.kernel.__name__}() of {self.kernel.__module__}, with:"]
        lines += [f"  {name} = {value!r}" for name, value in _flat(self.constants)]
        return "".join(f"# {line}\n" for line in lines) + _module(self.kernel.__module__)[0]


def recipe_for(
    kernel: Callable[..., None], name: str, operands: Operands, tables: Tables, **constants: object
) -> Recipe:
    buffers = {own: BufferType((size,), dtype) for own, (size, dtype) in operands.items()}
    buffers |= {own: BufferType(t.shape, t.dtype.name, is_table=True) for own, t in tables.items()}
    return Recipe(kernel, name, buffers, constants, code_of(kernel))


def operands_of(problem: Problem) -> Operands:
    """For a kernel that takes the op's own operands, and a dense output."""
    return {name: (math.prod(one.shape), one.dtype) for name, one in problem.operands.items()}


def code_of(kernel: Callable[..., None]) -> str:
    """A digest of its module, and of what that imports of kernels and planning, even indirectly."""
    texts, waiting = {}, [kernel.__module__]
    while waiting:
        if (name := waiting.pop()) not in texts:
            texts[name], imports = _module(name)
            waiting += imports
    return digest(texts)


@functools.cache
def _module(name: str) -> tuple[str, list[str]]:
    """Its text and its imports. They are read once, as the process goes on running that text."""
    text = inspect.getsource(sys.modules[name])
    imports = [
        module
        for node in ast.parse(text).body
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(_FOLLOWED)
        for module in (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
        if module in sys.modules
    ]
    return text, imports


def _flat(constants: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in constants.items():
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            yield from _flat(fields, f"{prefix}{name}.")
        else:
            yield prefix + name, value
