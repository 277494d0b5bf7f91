"""Turns keyword arguments into a command line. Arrays and callables get names there."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.api.call import overrides_of
from orchestrator.config.arguments import respelt, spelt
from orchestrator.config.compose import PythonValue, PythonValues
from orchestrator.masks.groups import MASK_KEYS
from orchestrator.util import archive
from orchestrator.util.errors import UsageError
from orchestrator.util.files import writable_folder, write_atomically
from orchestrator.util.keys import digest

_MASKS_FOLDER = "kernelsweep-cache/masks"


def command_line(keys: Mapping[str, Any], workdir: Path) -> tuple[list[str], PythonValues]:
    """A list is an axis, and any other value is fixed."""
    arguments, named = [], dict[tuple[str, str], PythonValue]()
    for key, given in keys.items():
        values = list(given) if isinstance(given, list) else [given]
        if not values:
            raise UsageError(f"{key}=[] gives no values")
        for at, value in enumerate(values):
            if key in ("backend", "mask", *MASK_KEYS) and not isinstance(value, str | Mapping):
                values[at] = name = _free_name(value, values)
                named[key, name] = _stand_in(key, name, value, workdir)
        arguments.append(f"{key}={','.join(spelt(value, literal=True) for value in values)}")
    return arguments, named


def _free_name(value: Any, others: list[Any]) -> str:
    if isinstance(value, os.PathLike):
        stem = "file"
    elif callable(value):
        stem = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    else:
        stem = "none" if value is None else "array"
    names = itertools.chain(
        [stem.strip("<>")], (f"{stem.strip('<>')}_{n}" for n in itertools.count(2))
    )
    return next(name for name in names if name not in [o for o in others if isinstance(o, str)])


def _stand_in(key: str, name: str, value: Any, workdir: Path) -> PythonValue:
    function = None
    if key == "backend":
        from orchestrator.util.callables import pickled

        if not callable(value):
            raise TypeError(f"backend should be a back end's name or a callable, not {value!r}")
        keys = {"backend": "numpy", "backend._target_": "orchestrator.backends.function.Function"}
        function = pickled(value, f"backend={name}")
    elif value is None:
        keys = {key: "none"}
    elif callable(value):
        keys, function = {key: "function", f"{key}.function": name}, value
    else:
        path = value if isinstance(value, os.PathLike) else _saved(value, key, workdir)
        keys = {key: "file", f"{key}.path": os.path.abspath(path)}
    return PythonValue(tuple(respelt(overrides_of(keys))), function)


def _saved(mask: Any, key: str, workdir: Path) -> Path:
    array = _as_numpy(mask)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise TypeError(
            f"{key} should be a pattern's name, a path, a function, or an array with two axes"
        )
    path = writable_folder(workdir / _MASKS_FOLDER, "the folder") / f"{digest(array)[:32]}.npz"
    write_atomically(path, archive.npz({"mask": array}), durably=False)
    return path


def _as_numpy(mask: Any) -> np.ndarray:
    """Floats that NumPy cannot save, such as bfloat16, become float32, which holds them exactly."""
    if hasattr(mask, "detach"):
        mask = mask.detach().cpu().to_dense()
        mask = mask.float() if mask.is_floating_point() and mask.element_size() < 4 else mask
    array = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
    is_foreign = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_foreign else array
