"""Finds the modules that a user's code imports, and tells them from installed libraries."""

import ast
import importlib.util
import pkgutil
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path

from orchestrator.util.caches import per_sweep

# A checkout of one of these on PYTHONPATH is still a library.
_LIBRARIES = {"orchestrator", "hydra_plugins", "numpy", "torch", "triton", "tvm", "tvm_ffi"}
_IMPORT_FUNCTIONS = {"import_module", "__import__"}


@dataclass(frozen=True)
class UserModule:
    """A module that is not a library's, and where it lies."""

    name: str
    file: Path | None  # A namespace package has none.
    folders: tuple[str, ...] = ()  # A package's, which hold its modules.

    @property
    def package(self) -> str:
        """What its relative imports count from."""
        return self.name if self.folders else self.name.rpartition(".")[0]


def find(name: str, path: Sequence[str], own: str = "") -> UserModule | None:
    """The module that Python would import with `path` as `sys.path`, unless it is a library's.

    Nothing is run. The package `own` counts as the user's even where it is installed.
    """
    top, *inner = name.split(".")
    if top in sys.stdlib_module_names or top in _LIBRARIES:
        return None
    spec = PathFinder.find_spec(top, list(path)) or _found_by_hook(top)
    module = _module(top, spec)
    if module is None or (top != own and _is_library(module)):
        return None
    for part in inner:
        spec = PathFinder.find_spec(part, list(module.folders))
        if (module := _module(f"{module.name}.{part}", spec)) is None:
            return None
    return module


@per_sweep
def is_off_the_path(name: str) -> bool:
    """Whether a file has been run as this module, which no other process could import."""
    top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
    if not str(file).endswith(".py") or top in sys.stdlib_module_names or top in _LIBRARIES:
        return False
    return not (PathFinder.find_spec(top) or _found_by_hook(top))


def imported_names(source: str | bytes, module: UserModule) -> Iterator[str]:
    """All that the source may import, also inside functions that have not run.

    A package comes before its modules. Some of the names may be attributes, and no modules.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Importing it will report this.
        return
    for node in ast.walk(tree):
        for name in _names(node, module):
            parts = name.split(".")
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


@per_sweep
def imported_by(name: str) -> tuple[UserModule, ...]:
    """An imported module, and the user's modules that it brings along, by name."""
    file = getattr(sys.modules.get(name), "__file__", None)
    top = name.partition(".")[0]
    if not file or top in _LIBRARIES:
        return ()
    folders = tuple(getattr(sys.modules[name], "__path__", ()))
    return reached_from(UserModule(name, Path(file), folders))


def reached_from(first: UserModule | None) -> tuple[UserModule, ...]:
    """That module, and the user's modules that it imports."""
    if first is None:
        return ()
    waiting, top = [first], first.name.partition(".")[0]
    found: dict[str, UserModule | None] = {first.name: first}
    while waiting:
        module = waiting.pop()
        source = module.file.read_bytes() if module.file else b""
        for other in (module.name.rpartition(".")[0], *imported_names(source, module)):
            if other and other not in found:
                found[other] = brought = find(other, sys.path, own=top)
                waiting += [brought] if brought else []
    return tuple(module for _, module in sorted(found.items()) if module)


def _names(node: ast.AST, module: UserModule) -> list[str]:
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            if not (base := _absolute("." * node.level + (node.module or ""), module)):
                return []
            return [f"{base}.{alias.name}" for alias in node.names]
        case ast.Call(ast.Name(id=function) | ast.Attribute(attr=function), [name, *_]) if (
            function in _IMPORT_FUNCTIONS
        ):
            if isinstance(name, ast.Constant) and isinstance(name.value, str):
                return list(filter(None, [_absolute(name.value, module)]))
            # The name is computed, so it may be that of any module in the same folder.
            beside = pkgutil.iter_modules([str(module.file.parent)] if module.file else [])
            return [f"{module.package}.{other.name}".lstrip(".") for other in beside]
    return []


def _absolute(name: str, module: UserModule) -> str | None:
    try:
        return importlib.util.resolve_name(name, module.package)
    except ImportError:
        return None


def _found_by_hook(name: str) -> ModuleSpec | None:
    """An editable install may have a finder of its own, and no entry in `sys.path`."""
    hooks = (f for f in sys.meta_path if f is not PathFinder and hasattr(f, "find_spec"))
    specs = (hook.find_spec(name, None) for hook in hooks)
    return next(filter(None, specs), None)


def _module(name: str, spec: ModuleSpec | None) -> UserModule | None:
    if spec is None:
        return None
    folders = tuple(spec.submodule_search_locations or ())
    if spec.origin is None:
        return UserModule(name, None, folders) if folders else None
    file = Path(spec.origin).absolute()
    return UserModule(name, file, folders) if file.suffix == ".py" and file.is_file() else None


def _is_library(module: UserModule) -> bool:
    """Whether it is installed, or has compiled parts, which cannot travel as text."""
    places = [Path(folder) for folder in module.folders] or [module.file or Path()]
    installed = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}
    for root in (place.parent for place in places):
        # `pip install --target` leaves its records in any folder.
        if root in installed or root.name.endswith("-packages") or _lists(root, module.name):
            return True
    compiled = (file for place in places if module.file for file in place.rglob("*.so"))
    return any(file.name.endswith(tuple(EXTENSION_SUFFIXES[:-1])) for file in compiled)


@per_sweep
def _lists(root: Path, name: str) -> bool:
    """Whether a distribution in this folder has installed the module."""
    starts = (f"\n{name}/".encode(), f"\n{name}.py,".encode())
    records = (b"\n" + record.read_bytes() for record in root.glob("*.dist-info/RECORD"))
    return any(start in record for record in records for start in starts)
