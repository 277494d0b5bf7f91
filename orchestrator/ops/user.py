"""Ops that a user's Python file defines: what `op=custom` and `op=expr` share.

docs/own-kernel-files.md and docs/expressions.md say what the file holds.
"""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, PrivateAttr

from orchestrator.ops.base import Array, Problem, Role, Size
from orchestrator.ops.custom.mask_arrays import FORMS
from orchestrator.ops.unmasked import Declared
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.sources import bundled, importer_of, line_of, place_in_module
from orchestrator.util.sources.importer import Importer
from orchestrator.util.sources.triton_kernels import is_kernel, layers


@dataclass(frozen=True)
class KernelFile:
    """It travels as text. Whatever is wrong with it is a `UsageError` that names the place."""

    name: str
    source: str
    # It reads the user's modules from the disk, until `with_modules` puts them in `source`.
    reader: Importer | None = field(default=None, kw_only=True)

    @staticmethod
    @per_sweep  # A sweep keeps one text, even if the file is edited meanwhile.
    def read(path: str) -> "KernelFile":
        file = Path(path).expanduser()
        try:
            # As Python reads it: with any mark at its start, declared encoding and line ends.
            source = decode_source(file.read_bytes())
        except OSError as error:
            raise UsageError(f"op.path={path}: cannot read it: {error.strerror}") from error
        except (SyntaxError, UnicodeError) as error:
            raise UsageError(f"op.path={path}: it is not Python text in UTF-8: {error}") from error
        return KernelFile(path, source, reader=Importer(source, file.resolve()))

    @staticmethod
    @per_sweep
    def of_text(name: str, source: str) -> "KernelFile":
        """It imports as a file in the current folder would."""
        return KernelFile(name, source, reader=Importer(source, Path.cwd() / name))

    @property
    def importer(self) -> Importer:
        return self.reader or importer_of(self.source)

    def with_modules(self) -> Self:
        """Once it has run, with the user's modules that it imports as part of its text."""
        self.names()
        return replace(self, source=bundled(self.importer), reader=None)

    def error(self, message: str, line: int | None = None) -> UsageError:
        return UsageError(f"{self.name}{f', line {line}' if line else ''}: {message}")

    def names(self) -> dict[str, Any]:
        """Its globals, once it has run."""
        with self.running():
            return vars(self.importer.module())

    def unset(self) -> Collection[str]:
        """The config's keys that its functions are not given."""
        return ()

    def get(self, name: str, default: Any = None) -> Any:
        return self.names().get(name, default)

    def takes(self, function: str) -> Mapping[str, inspect.Parameter]:
        if not callable(found := self.get(function)):
            raise self.error(f"it has no function {function}")
        return inspect.signature(found).parameters

    def bound(self, function: str, known: Mapping[str, Any]) -> Callable[[], Any]:
        """The function with those of the known values that it names."""
        takes = self.takes(function)
        for name, parameter in takes.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                return functools.partial(self.get(function), **known)
            if name not in known and parameter.default is parameter.empty:
                raise self.error(f"{function} takes {name}, and there is only {', '.join(known)}")
        return functools.partial(self.get(function), **{n: known[n] for n in takes if n in known})

    def call(self, function: str, known: Mapping[str, Any]) -> Any:
        call = self.bound(function, known)
        with self.running(function):
            return call()

    def table(self, what: str, value: object, fits: Callable[[Any], bool], expected: str) -> Any:
        """`value`, if it is a dict of names with values that fit."""
        if not isinstance(value, dict):
            raise self.error(f"{what} should be a dict, and is {value!r}")
        for name, entry in value.items():
            if not isinstance(name, str) or not fits(entry):
                raise self.error(f"{what} has {name!r}: {entry!r}, which should be {expected}")
        return value

    def tolerance(self) -> float | None:
        limit = self.get("TOLERANCE")
        if limit is not None and not (isinstance(limit, float) and 0 < limit < 0.5):
            raise self.error(f"TOLERANCE should be over 0 and under 0.5, and is {limit!r}")
        return limit

    @contextmanager
    def running(self, function: str = "") -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # The code is the user's, and may raise anything.
            text = error.msg if isinstance(error, SyntaxError) else str(error).strip()
            message = f"{type(error).__name__}: {text}"
            if place := place_in_module(error, self.source):
                message = f"{place}: {message}"
            if (line := line_of(error, self.source)) is None and function:
                message = f"{function} raised {message}"
            raise self.error(message, line) from error


def is_value(value: object) -> bool:
    """Whether it can stand in a result file."""
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def is_shape(value: object) -> bool:
    return isinstance(value, tuple | list) and all(
        isinstance(size, numbers.Integral) and int(size) > 0 for size in value
    )


class UserOp(Declared):
    """Its further keys are sizes of the code's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Any] = Field(init=False)

    seq_len: Size
    batch: Size
    heads: Size
    head_dim: Size
    _file: KernelFile = PrivateAttr()

    @property
    def file(self) -> KernelFile:
        return self._file

    @property
    def sizes(self) -> dict[str, Any]:
        """All that the code's functions may name, beside parameters and tensors."""
        unset = self._file.unset()
        return {name: value for name, value in self.all_sizes.items() if name not in unset}

    @property
    def all_sizes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in UserOp.model_fields} | self.__pydantic_extra__

    def bound(self, function: str, inputs: dict[str, Array]) -> Callable[[], Any]:
        return self.file.bound(function, self.sizes | inputs)

    def _take_sizes(self, table: object, also_known: Collection[str] = ()) -> None:
        """`table` is the code's SIZES."""
        file = self._file
        own = file.table("SIZES", table, is_value, "a number or a text")
        for name in sorted(own.keys() & type(self).model_fields.keys()):
            raise file.error(f"SIZES has {name}, which the config's key of that name sets")
        for name, value in self.__pydantic_extra__.items():
            if name not in own and name not in also_known:
                known = ", ".join(own) or "nothing"
                raise UsageError(f"unknown key op.{name}: SIZES in {file.name} has {known}")
            if not is_value(value):
                raise UsageError(f"op.{name}={value}: should be a number or a text")
        # As fields, the defaults reach the results too.
        self.__pydantic_extra__.update(own | self.__pydantic_extra__)


class OwnKernel(UserOp):
    """An op whose code has its kernel too."""

    name = "custom"
    family = "custom"

    path: str

    def key_fields(self) -> dict[str, object]:
        return super().key_fields() | {"path": self._file.source}  # Where it lies doesn't count.

    @property
    def roles(self) -> dict[str, Role]:  # type: ignore[override]
        """It has a mask if `args` asks for one. Like a weight's, that packs no output."""
        file = self._file
        is_made = self.has_args and callable(file.get("args"))
        takes = file.takes("args").keys() - self.sizes.keys() if is_made else set()
        return {"mask": "weight"} if takes & FORMS.keys() else {}

    @property
    def kernel_name(self) -> str:
        """A file's only Triton kernel may have any name."""
        names = [name for name, value in self._file.names().items() if is_kernel(value)]
        is_named = self.has_args and self._file.get("kernel") is not None
        return names[0] if len(names) == 1 and not is_named else "kernel"

    @property
    def decorators(self) -> list[Any]:
        """A Triton kernel's, from the outermost down to `@triton.jit`. Other kernels have none."""
        return layers(self._file.get(self.kernel_name))

    @property
    def has_args(self) -> bool:
        return self._file.get("shapes") is None and self._file.get("args") is not None

    @property
    def kind(self) -> str:
        return Path(self.path).name

    @property
    def has_library(self) -> bool:
        return self._file.get("baseline") is not None

    @property
    def has_roofline(self) -> bool:
        return False  # What it computes with is not known.

    def flops(self, problem: Problem) -> float | None:
        if (flops := self._file.get("flops")) is None:
            return None
        if callable(flops):
            flops = self._file.call("flops", {"density": problem.density} | self.launch_values())
        if not isinstance(flops, numbers.Real) or not 0 <= float(flops) < math.inf:
            raise self._file.error(f"flops should give a number, and gave {flops!r}")
        return float(flops)

    def launch_values(self, as_tensors: bool = False) -> dict[str, Any]:
        """What the functions that need no array's values may name, beside the parameters."""
        return self.sizes
