"""Runs Python source that came as text, so that no process needs its file or its modules."""

import ast
import re
import traceback
from collections.abc import Iterable
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.util.sources import bundle
from orchestrator.util.sources.importer import Importer, file_name, registered

_IMPORTERS: dict[str, Importer] = {}  # By their bundles.


def importer_of(source: str) -> Importer:
    if source not in _IMPORTERS:
        _IMPORTERS[source] = Importer(source)
    return _IMPORTERS[source]


def bundled(importer: Importer) -> str:
    """Its file with its modules. This process need not run that text again."""
    source = importer.bundled()
    _IMPORTERS.setdefault(source, importer)
    return source


def module_of(source: str) -> ModuleType:
    return importer_of(source).module()


def run_file(path: str) -> dict[str, Any]:
    """The globals of a file that is needed in this process only. It can import those beside it."""
    file = Path(path).expanduser().absolute()
    module = Importer(decode_source(file.read_bytes()), file.resolve()).module(str(file))
    return vars(module)


def run_script(source: str, names: dict[str, Any], importer: Importer) -> list[object]:
    """Run it with these globals. Returns the values that top-level statements have or assign."""
    file, values = registered(bundle.split(source)[0].text), []
    names |= importer.globals()
    with importer.running():
        for statement in ast.parse(source, file).body:
            if isinstance(statement, ast.Expr):
                values.append(eval(compile(ast.Expression(statement.value), file, "eval"), names))
                continue
            exec(compile(ast.Module([statement], []), file, "exec", dont_inherit=True), names)
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                values.append(names[statement.targets[0].id])
    return values


def line_of(error: BaseException, source: str) -> int | None:
    """The last line of the source that the error passed through."""
    file = _file(source)
    return next((line for name, line in reversed(_places(error)) if name == file), None)


def place_in_module(error: BaseException, source: str) -> str | None:
    """Where the error arose, if that is in one of the user's modules that the source imports."""
    for file, line in reversed(_places(error)):
        if file == _file(source):
            break
        if module := re.fullmatch(r"([\w.]+)_[0-9a-f]{12}\.py", file):
            return f"module {module[1]}, line {line}"
    return None


def last_line(stack: Iterable[traceback.FrameSummary], source: str) -> int | None:
    file = _file(source)
    lines = [frame.lineno for frame in stack if frame.filename == file]
    return lines[-1] if lines else None


def _places(error: BaseException) -> list[tuple[str, int | None]]:
    places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    return places


def _file(source: str) -> str:
    return file_name(bundle.split(source)[0].text)
