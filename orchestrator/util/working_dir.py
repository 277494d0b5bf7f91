"""What travels to a cluster's nodes once: kernelsweep, plugins, and what templates include.

Kernels with their modules, templates and masks need no place in it. They travel inside the jobs.
"""

import functools
import importlib.util
import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from orchestrator.util.errors import UsageError
from orchestrator.util.keys import PACKAGE

# It replaces the first slash of a driver's path. Folders keep their neighbours, so that
# `#include "../other.h"` finds its file.
_ROOT = "kernelsweep-folders/_"
_INDEX = "kernelsweep-folders.json"  # What was copied whole.
_MOST_BYTES = 400 * 2**20  # Ray's limit is a little above.
_LEFT_OUT_BY_RAY = r"(\.?venv|\.git|__pycache__)(?=/|$)"  # So a copy gets another name.


def located(path: str) -> str:
    """One of a back end's paths on this node. If nothing was sent, this is the driver's machine."""
    return copy_of(path) if path in (_index() or ()) else path


def copy_of(path: str) -> str:
    """Where this node has a file of the driver, if that has travelled."""
    return path if _index() is None else f"{PACKAGE.parent}/{_mirrored(path)}"


def original(path: str) -> str:
    """The reverse of `copy_of`."""
    if _index() is None or is_nodes_own(path):
        return path
    inner = "/" + path.removeprefix(f"{PACKAGE.parent}/{_ROOT}")
    return re.sub(f"/%{_LEFT_OUT_BY_RAY}", r"/\1", inner)


def is_nodes_own(path: str) -> bool:
    """Whether the file is neither the driver's nor a copy of that."""
    return _index() is not None and not path.startswith(f"{PACKAGE.parent}/{_ROOT}")


def pack(
    into: Path, modules: Iterable[str], paths: Mapping[Path, bool], warn: Callable[[str], None]
) -> None:
    """`modules` are those of the sweep's components, and `paths` those of its back ends."""
    room, index = _MOST_BYTES, []
    places = [(_mirrored(os.path.normpath(path)), path) for path in paths]
    places.sort(key=lambda place: not paths[place[1]])
    for name, source in [(PACKAGE.name, PACKAGE), *_sources(modules), *places]:
        copies = {into / name / file.relative_to(source): file for file in files_in(source)}
        copies = {copy: file for copy, file in copies.items() if not copy.exists()}
        size = sum(file.stat().st_size for file in copies.values())
        if size > room:
            message = f"{source} is too large to send to the nodes (over {room >> 20} MiB)"
            if paths.get(source):
                raise UsageError(message)
            warn(f"{message}, so they need it installed")
            continue
        room -= size
        index += [str(source)] if source in paths else []
        for copy, file in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    (into / _INDEX).write_text(json.dumps(index))


def files_in(source: Path) -> Iterator[Path]:
    """All but hidden ones. Links to folders are followed, unless they lead back."""
    if source.is_file():
        yield source
    for folder, inner, names in os.walk(source, followlinks=True):
        above = {path.resolve() for path in (Path(folder), *Path(folder).parents)}
        inner[:] = [name for name in inner if name[0] != "." and name != "__pycache__"]
        inner[:] = [name for name in inner if Path(folder, name).resolve() not in above]
        paths = (Path(folder, name) for name in names if name[0] != ".")
        yield from (path for path in paths if path.is_file())


@functools.cache
def _index() -> frozenset[str] | None:
    file = PACKAGE.parent / _INDEX
    return frozenset(json.loads(file.read_bytes())) if file.is_file() else None


def _mirrored(path: str) -> str:
    return _ROOT + re.sub(f"/{_LEFT_OUT_BY_RAY}", r"/%\1", path)[1:]


def _sources(modules: Iterable[str]) -> list[tuple[str, Path]]:
    """Their packages, and whatever has been imported from beside one that isn't installed."""
    tops = {name.partition(".")[0] for name in modules} - {PACKAGE.name}
    installed = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib")}
    roots = {path.parent for top in tops for path in _paths(top)} - installed
    roots = {root for root in roots if not root.name.endswith("-packages")}
    for name in list(sys.modules):
        if "." not in name and any(path.parent in roots for path in _paths(name)):
            tops.add(name)
    tops -= {PACKAGE.name, "__main__", "hydra_plugins"}
    return [(path.name, path) for top in sorted(tops) for path in _paths(top)]


def _paths(module: str) -> list[Path]:
    if module in sys.modules:
        spec = getattr(sys.modules[module], "__spec__", None)
    else:  # Only a worker will import it.
        spec = importlib.util.find_spec(module)
    if spec is None:
        return []
    found = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return [Path(path).absolute() for path in found]
