"""What travels to a cluster's nodes once: kernelsweep, users' modules, and their include folders.

Kernels, templates and masks need no place in it. They travel inside the jobs.
"""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.keys import PACKAGE

_FOLDERS = "kernelsweep-folders"
_MOST_BYTES = 400 * 2**20  # Ray's limit is a little above.


def located(name: str, original: Path) -> Path:
    """A back end's folder on this node. Without a parcel, this is the driver's machine."""
    copy = PACKAGE.parent / _FOLDERS / name
    return copy if copy.is_dir() else original


def pack(
    into: Path, modules: Iterable[str], folders: Mapping[str, Path], warn: Callable[[str], None]
) -> None:
    """`modules` are those of the sweep's components."""
    room = _MOST_BYTES
    places = [(f"{_FOLDERS}/{name}", folder) for name, folder in folders.items()]
    for name, source in [(PACKAGE.name, PACKAGE), *places, *_sources(modules)]:
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        files = list(_files(source))
        size = sum(file.stat().st_size for file in files)
        if size > room:
            message = f"{source} is too large to send to the nodes (over {room >> 20} MiB)"
            if name.startswith(_FOLDERS):
                raise UsageError(message)
            warn(f"{message}, so they need it installed")
            continue
        room -= size
        for file in files:
            copy = into / name / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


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
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None:
        return []
    found = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return [Path(path).absolute() for path in found]


def _files(source: Path) -> Iterator[Path]:
    if source.is_file():
        yield source
    for folder, inner, names in os.walk(source, followlinks=True):
        inner[:] = [name for name in inner if name[0] != "." and name != "__pycache__"]
        paths = (Path(folder, name) for name in names if name[0] != ".")
        yield from (path for path in paths if path.is_file())
