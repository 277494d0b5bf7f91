"""Registers the few tensor intrinsics that we use.

A first TuneContext would import all of TVM's, which takes 30 s in each process.
"""

import ast
import functools
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import tvm

_PACKAGE = "tvm.s_tir.tensor_intrin"
_WANTED = re.compile(
    r"WMMA_(SYNC_16x16x16_f16|LOAD_16x16x16_F16_[AB](_TRANS)?_INTRIN|FILL_16x16x16_F"
    r"|STORE_16x16x16_F\d+_SHARED_DYN)"
)

sys.modules.setdefault(_PACKAGE, ModuleType(_PACKAGE))


@functools.cache
def wmma_groups() -> list[dict[str, str]]:
    """For products of float16. TVM can't lower two types in one scope of shared memory."""
    cuda: Any = sys.modules.get(f"{_PACKAGE}.cuda") or _partly_imported()
    return [
        cuda.get_wmma_intrin_group("shared", "shared.dyn", "float16", accumulator, transposed)
        for accumulator in ("float32", "float16")
        for transposed in (False, True)
    ]


def _partly_imported() -> ModuleType:
    path = Path(tvm.__file__).parent / "s_tir" / "tensor_intrin" / "cuda.py"
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [statement for statement in tree.body if _is_needed(statement)]
    module = ModuleType(f"{_PACKAGE}.cuda")
    module.__file__, module.__package__ = str(path), _PACKAGE
    sys.modules[module.__name__] = module
    exec(compile(tree, path, "exec"), vars(module))
    return module


def _is_needed(statement: ast.stmt) -> bool:
    text = ast.unparse(statement) if isinstance(statement, ast.Expr | ast.For) else ""
    return "TensorIntrin.register" not in text or bool(_WANTED.search(text))
