"""A user's file with a Triton kernel. docs/own-kernels.md says what it holds."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.sources import line_of, module_of


@dataclass(frozen=True)
class KernelFile:
    """It travels as text. Whatever is wrong with it is a `UsageError` that names the place."""

    name: str
    source: str

    @staticmethod
    @functools.cache  # A sweep keeps one text, even if the file is edited meanwhile.
    def read(path: str) -> "KernelFile":
        try:
            # As Python reads it: with any mark at its start, declared encoding and line ends.
            return KernelFile(path, decode_source(Path(path).expanduser().read_bytes()))
        except OSError as error:
            raise UsageError(f"op.path={path}: cannot read it: {error.strerror}") from error
        except (SyntaxError, UnicodeError) as error:
            raise UsageError(f"op.path={path}: it is not Python text in UTF-8: {error}") from error

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.name}: {message}")

    def get(self, name: str, default: Any = None) -> Any:
        with self._running():
            return getattr(module_of(self.source), name, default)

    def takes(self, function: str) -> Mapping[str, inspect.Parameter]:
        if not callable(found := self.get(function)):
            raise self.error(f"it has no function {function}")
        return inspect.signature(found).parameters

    def bound(self, function: str, known: Mapping[str, Any]) -> Callable[[], Any]:
        """The function with those of the known values that it names."""
        takes = self.takes(function)
        for name, parameter in takes.items():
            if name not in known and parameter.default is parameter.empty:
                raise self.error(f"{function} takes {name}, and there is only {', '.join(known)}")
        return functools.partial(self.get(function), **{n: known[n] for n in takes if n in known})

    def call(self, function: str, known: Mapping[str, Any]) -> Any:
        call = self.bound(function, known)
        with self._running():
            return call()

    def table(self, what: str, value: object, fits: Callable[[Any], bool], wish: str) -> Any:
        """`value`, if it is a dict of names with values that fit."""
        if not isinstance(value, dict):
            raise self.error(f"{what} should be a dict, and is {value!r}")
        for name, entry in value.items():
            if not isinstance(name, str) or not fits(entry):
                raise self.error(f"{what} has {name!r}: {entry!r}, which should be {wish}")
        return value

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # The code is the user's, and may raise anything.
            line = line_of(error, self.source)
            text = error.msg if isinstance(error, SyntaxError) else error
            place = f"{self.name}, line {line}" if line else self.name
            raise UsageError(f"{place}: {type(error).__name__}: {text}") from error


def is_value(value: object) -> bool:
    """Whether it can stand in a result file."""
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def is_shape(value: object) -> bool:
    return isinstance(value, tuple | list) and all(
        isinstance(size, numbers.Integral) and int(size) > 0 for size in value
    )
