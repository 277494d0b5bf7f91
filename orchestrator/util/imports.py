"""Imports without the optional packages that a library would load, and that we don't use."""

import importlib
import os
import sys
from types import ModuleType


def without(optional: str, module: str) -> ModuleType:
    hidden = optional not in sys.modules and module not in sys.modules
    if hidden:
        sys.modules[optional] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(module)
    finally:
        if hidden:
            del sys.modules[optional]


def with_tvm(module: str) -> ModuleType:
    """TVM imports torch wherever it is installed, and compiles an extension for it."""
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    return without("torch", module)
