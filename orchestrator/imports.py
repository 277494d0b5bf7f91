"""Imports a module that needs TVM."""

import importlib
import os
import sys
from types import ModuleType


def with_tvm(module: str) -> ModuleType:
    """TVM imports torch wherever it is installed. That takes seconds, and gets us nothing."""
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    else:  # Then TVM would compile an extension for it.
        os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    try:
        return importlib.import_module(module)
    finally:
        if hidden:
            del sys.modules["torch"]
