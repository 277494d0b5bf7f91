"""Gives a user's Python file its own copies of the user's modules that it imports.

They live in a package that only this file has, so two files can each have a `helper.py`.
"""

import builtins
import importlib
import importlib.util
import itertools
import linecache
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.util import user_modules
from orchestrator.util.keys import digest
from orchestrator.util.sources import bundle
from orchestrator.util.sources.bundle import ModuleText
from orchestrator.util.user_modules import UserModule

_ASKS_FOR_ITS_PLACE = re.compile(r"\b(__file__|__path__)\b")
_IMPORTERS: dict[str, "Importer"] = {}  # By their packages.


class Importer(Loader):
    """With a `path`, it reads modules from beside that file and from `sys.path`, each once.

    Without one, it has only the modules that `source` carries, and needs no disk.
    """

    def __init__(self, source: str, path: Path | None = None) -> None:
        self._source, self._path = source, path
        self._main, self._carried = bundle.split(source)
        self._read: dict[str, ModuleText] = {}
        self._found: dict[str, UserModule] = {}
        self._ahead: list[str] = []  # Folders that the code itself has put into `sys.path`.
        self._behind: list[str] = []
        self._path_before: list[str] | None = None
        self._module: ModuleType | None = None
        self.package = f"kernelsweep_user_{len(_IMPORTERS)}"
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            __getattr__=lambda name: getattr(importlib, name), import_module=self._import_module
        )
        _IMPORTERS[self.package] = self
        sys.modules[self.package] = package = ModuleType(self.package)
        package.__path__ = []
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        if path:
            importlib.invalidate_caches()

    def __reduce__(self) -> tuple[type["Importer"], tuple[str, Path | None]]:
        return Importer, (self._source, self._path)

    def globals(self) -> dict[str, Any]:
        """What the file's code needs in order to import through this importer."""
        file = self._main_text().path or file_name(self._main.text)
        return {"__builtins__": self.builtins, "__file__": file, "__package__": self.package}

    def module(self, file: str | None = None) -> ModuleType:
        """The file, which runs once. `file` names it in tracebacks."""
        if self._module is None:
            name = f"{self.package}_main"
            sys.modules[name] = module = ModuleType(name)
            vars(module).update(self.globals())
            code = compile(self._main.text, file or registered(self._main.text), "exec", 0, True)
            with self.running():
                exec(code, vars(module))
            self._module = module
        return self._module

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps a folder of modules that the code adds to `sys.path` from other users' files."""
        self._path_before = list(sys.path)
        try:
            yield
        finally:
            self._note_added_folders()
            self._path_before = None
            self._read_the_rest()
            tops = (module for name, module in self._found.items() if "." not in name)
            roots = {Path(place).parent for m in tops for place in m.folders or [str(m.file)]}
            for folder in (*self._ahead, *self._behind):
                if Path(folder).absolute() in roots and folder in sys.path:
                    sys.path.remove(folder)

    def bundled(self) -> str:
        """The file with the modules that it has imported, and those that it may import later."""
        self._read_the_rest()
        return bundle.join(self._main_text(), self._carried | self._read)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        found = self.text_of(name)
        assert found
        file = registered(found.text, name)
        vars(module).update(__builtins__=self.builtins, __file__=found.path or file)
        if found.is_package and found.path:
            module.__path__ = [str(Path(found.path).parent)]
        exec(compile(found.text, file, "exec", dont_inherit=True), vars(module))

    def text_of(self, name: str) -> ModuleText | None:
        """None for a module that is not the user's."""
        if self._path and name not in self._read:
            self._note_added_folders()
            path = [*self._ahead, str(self._path.parent), *sys.path, *self._behind]
            module = user_modules.find(name, path)
            # A file may be named after the library that it imports.
            if module and not (module.file == self._path and name == self._path.stem):
                self._read[name], self._found[name] = _read(module), module
        return self._read.get(name) or self._carried.get(name)

    def _main_text(self) -> ModuleText:
        return _text(self._main.text, self._path) if self._path else self._main

    def _note_added_folders(self) -> None:
        if self._path and (before := self._path_before) is not None:
            ahead = list(itertools.takewhile(lambda folder: folder not in before, sys.path))
            behind = [folder for folder in sys.path if folder not in (*before, *ahead)]
            self._ahead = list(dict.fromkeys([*ahead, *self._ahead]))
            self._behind = list(dict.fromkeys([*self._behind, *behind]))

    def _read_the_rest(self) -> None:
        """A function may import a module only once a worker calls it."""
        waiting = [UserModule("", self._path), *self._found.values()] if self._path else []
        seen = set(self._found)
        while waiting:
            module = waiting.pop()
            text = (self._read.get(module.name, self._main)).text
            for name in user_modules.imported_names(text, module):
                if name not in seen:
                    seen.add(name)
                    try:
                        self.text_of(name)
                    except (OSError, SyntaxError, UnicodeError):  # Importing it will report this.
                        continue
                    waiting += [self._found[name]] if name in self._found else []

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self.text_of(top):
            module = builtins.__import__(name, globals, locals, fromlist or (), level)
            return self._importlib if module is importlib else module
        module = builtins.__import__(f"{self.package}.{name}", fromlist=fromlist or ())
        return module if fromlist else sys.modules[f"{self.package}.{top}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        is_own = self.text_of(name.partition(".")[0])
        return importlib.import_module(f"{self.package}.{name}" if is_own else name)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, own = name.partition(".")
        importer = _IMPORTERS.get(package)
        if importer and own and (found := importer.text_of(own)):
            return ModuleSpec(name, importer, is_package=found.is_package)
        return None


def file_name(text: str, module: str = "kernel") -> str:
    return f"{module}_{digest(text)[:12]}.py"


def registered(text: str, module: str = "kernel") -> str:
    """A file name under which Triton, torch's compiler and tracebacks all find its lines."""
    file = file_name(text, module)
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    return file


def _read(module: UserModule) -> ModuleText:
    text = importlib.util.decode_source(module.file.read_bytes()) if module.file else ""
    return _text(text, module.file, bool(module.folders))


def _text(text: str, file: Path | None, is_package: bool = False) -> ModuleText:
    path = str(file) if file and _ASKS_FOR_ITS_PLACE.search(text) else None
    return ModuleText(text, is_package, path)
