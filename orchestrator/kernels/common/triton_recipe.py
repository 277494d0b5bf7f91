"""What it takes, beside the source, to compile and launch a Triton kernel."""

import ast
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.kernels.common.space import Value

OPTIONS = ("num_warps", "num_stages", "maxnreg")  # Parameters of the compiler, not of the kernel.
SOURCE_FILE = "kernel.py"
RECIPE_FILE = "recipe.json"
_IMPORT = re.compile(r"^from orchestrator\.kernels\.(\S+)_kernel import (\([^)]*\)|.*)\n", re.M)

# KiB of shared memory that a thread block may ask for. Those left out have 99, or 64 on AMD.
_SHARED_KIB = {"sm_70": 96, "sm_75": 64, "sm_80": 163, "sm_87": 163}
_SHARED_KIB |= dict.fromkeys(("sm_90", "sm_100", "sm_103", "sm_110"), 227) | {"gfx950": 160}


@dataclass(frozen=True)
class Recipe:
    """An argument that is in none of the three tables has its default, or else is None."""

    kernel: str
    grid: tuple[int, int, int]
    tensors: dict[str, str] = field(default_factory=dict)  # Their dtypes.
    scalars: dict[str, Value] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # As `scalars.encoded` has them.
    options: dict[str, int] = field(default_factory=dict)
    buffer_names: dict[str, str] = field(default_factory=dict)  # Where they aren't the tensors'.
    types: dict[str, str] = field(default_factory=dict)  # Of the scalars that are annotated.
    at_each_call: tuple[str, ...] = ()  # Scalars whose value here only shows their alignment.

    def buffers(self, arguments: Iterable[str]) -> tuple[str, ...]:
        """The harness's names for these. A scalar makes way for a buffer of its name."""
        names = {name: f"{name}.scalar" for name in self.buffer_names.values()} | self.buffer_names
        return tuple(names.get(name, name) for name in arguments)


def options_of(params: Mapping[str, Value]) -> dict[str, int]:
    return {name: int(params[name]) for name in OPTIONS if name in params}


@functools.cache
def source_of(kernel: str) -> str:
    """One file. In place of an import from another kernel's module, it has that module's text."""
    text = (Path(__file__).parents[1] / f"{kernel}_kernel.py").read_text(encoding="utf-8")
    return _IMPORT.sub(lambda found: source_of(found[1].replace(".", "/")), text)


@functools.cache
def parameters_of(source: str, kernel: str) -> list[str]:
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return [arg.arg for node in functions if node.name == kernel for arg in node.args.args]


def shared_limit(arch: str) -> int:
    return 1024 * _SHARED_KIB.get(arch, 64 if arch.startswith("gfx") else 99)
