"""Keeps large libraries cheap: imports them without their extras, and spares them collections."""

import atexit
import gc
import importlib
import os
import sys
from types import ModuleType


def without(module: str, *optional: str) -> ModuleType:
    hidden = [] if module in sys.modules else [name for name in optional if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]


def with_tvm(module: str, bfloat16_arrays: bool = False) -> ModuleType:
    """TVM would import torch and compile an extension for it, and spend a second on ml_dtypes."""
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    return without(module, "torch", *() if bfloat16_arrays else ["ml_dtypes"])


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
