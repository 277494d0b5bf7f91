"""Keeps large libraries cheap: imports them without their extras, and spares them collections."""

import atexit
import gc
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


def freeze_objects() -> None:
    """From now on no collection goes through what exists, which is mostly modules."""
    gc.freeze()  # noqa: TID251
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def _at_exit() -> None:
    """The last collection would take a second, but without it Triton reports leaks on stderr."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()  # noqa: TID251
