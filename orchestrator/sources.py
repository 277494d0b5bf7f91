"""Runs Python source that came as text, so that no process needs its file."""

import linecache
import sys
import traceback
from types import ModuleType

from orchestrator.keys import digest


def module_of(source: str) -> ModuleType:
    """Triton, torch's compiler and tracebacks all find its lines under `__file__`."""
    name = _name(source)
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = file = f"{name}.py"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        sys.modules[name] = module
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def line_of(error: BaseException, source: str) -> int | None:
    """The last line of the source that the error passed through."""
    file = f"{_name(source)}.py"
    if isinstance(error, SyntaxError) and error.filename == file:
        return error.lineno
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    return lines[-1] if lines else None


def _name(source: str) -> str:
    return f"kernel_{digest(source)[:12]}"
