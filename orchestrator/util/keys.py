"""Content keys: equal for equal content, on any machine and in any process."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from orchestrator.util.caches import per_sweep

PACKAGE = Path(__file__).parents[1]


def digest(*parts: object) -> str:
    """Hash JSON values, arrays, dataclasses and anything that has a `key` of its own."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        content = hashlib.sha256(np.ascontiguousarray(value).tobytes()).hexdigest()
        return {"array": [value.dtype.str, value.shape, content]}
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "key"):
        return {"key": value.key}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} cannot be part of a key")


def code_digest(paths: Iterable[Path]) -> str:
    """Hash source files, and the source files in folders. Where they lie doesn't count."""
    return digest([_path_digest(path) for path in paths])


@per_sweep
def _path_digest(path: Path) -> str:
    if path.is_dir():
        files = sorted(file for kind in ("*.py", "*.j2") for file in path.rglob(kind))
        return code_digest(file for file in files if not file.name.startswith("."))
    return hashlib.sha256(path.read_bytes()).hexdigest()
