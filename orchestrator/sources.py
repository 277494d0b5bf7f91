"""Runs Python source that came as text, so that no process needs its file."""

import ast
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from orchestrator.keys import digest


def module_of(source: str) -> ModuleType:
    """Triton, torch's compiler and tracebacks all find its lines under `__file__`."""
    name = _name(source)
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = file = _registered(source)
        sys.modules[name] = module
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def run_script(source: str, names: dict[str, Any]) -> list[object]:
    """Run it with these globals. Returns the values that top-level statements have or assign."""
    file, values = _registered(source), []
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
    file = f"{_name(source)}.py"
    if isinstance(error, SyntaxError) and error.filename == file:
        return error.lineno
    return last_line(traceback.extract_tb(error.__traceback__), source)


def last_line(stack: Iterable[traceback.FrameSummary], source: str) -> int | None:
    file = f"{_name(source)}.py"
    lines = [frame.lineno for frame in stack if frame.filename == file]
    return lines[-1] if lines else None


def _registered(source: str) -> str:
    file = f"{_name(source)}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    return file


def _name(source: str) -> str:
    return f"kernel_{digest(source)[:12]}"
