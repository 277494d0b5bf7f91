"""Ops that a user's Python file defines: what they share, and `op=custom`.

docs/own-kernels.md and docs/expressions.md say what the file holds.
"""

import functools
import importlib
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

from orchestrator.masks.base import MaskSource
from orchestrator.masks.patterns import Absent
from orchestrator.ops.base import Array, DType, Operand, Problem, Shape, Size
from orchestrator.ops.reference import Reference, Upload, whole_reference
from orchestrator.ops.unmasked import Declared
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.sources import bundled, importer_of, line_of, place_in_module
from orchestrator.util.sources.importer import Importer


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
            if name not in known and parameter.default is parameter.empty:
                raise self.error(f"{function} takes {name}, and there is only {', '.join(known)}")
        return functools.partial(self.get(function), **{n: known[n] for n in takes if n in known})

    def call(self, function: str, known: Mapping[str, Any]) -> Any:
        call = self.bound(function, known)
        with self.running():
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
    def running(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # The code is the user's, and may raise anything.
            text = error.msg if isinstance(error, SyntaxError) else str(error).strip()
            message = f"{type(error).__name__}: {text}"
            if place := place_in_module(error, self.source):
                message = f"{place}: {message}"
            raise self.error(message, line_of(error, self.source)) from error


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


class Custom(UserOp):
    """Whatever a user's file with a Triton kernel says."""

    name = "custom"
    family = "custom"

    path: str

    def model_post_init(self, context: object) -> None:
        self._file = KernelFile.read(self.path).with_modules()
        self._take_sizes(self._file.get("SIZES", {}))

    def key_fields(self) -> dict[str, object]:
        return super().key_fields() | {"path": self._file.source}  # Where it lies doesn't count.

    @property
    def kind(self) -> str:
        return Path(self.path).name

    @property
    def has_library(self) -> bool:
        return self._file.get("baseline") is not None

    @property
    def has_roofline(self) -> bool:
        return False  # What it computes with is not known.

    def shapes(self) -> dict[str, Shape]:
        found = self._file.call("shapes", self.sizes)
        found = self._file.table("shapes(...)", found, is_shape, "a tuple of positive sizes")
        return {name: tuple(map(int, shape)) for name, shape in found.items()}

    @property
    def output(self) -> str:
        """The name of the one tensor that the reference doesn't take."""
        left = [name for name in self.shapes() if name not in self._file.takes("reference")]
        if len(left) != 1:
            raise self._file.error(
                "reference should take all tensors but the output, and it leaves out "
                + (", ".join(left) or "none")
            )
        if left != ["O"] and "O" in self.shapes():
            raise self._file.error("only the output may be named O")
        return left[0]

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        for group, source in sources.items():
            if not isinstance(source, Absent):
                raise UsageError(f"op=custom has no {group}: use {group}=none")
        known = self.sizes | self.input_shapes()
        for function in ("reference", *(["baseline"] if self.has_library else [])):
            self._file.bound(function, known)
        self.tolerance("float32")
        self.flops(self.problem(Absent(), "float32"))
        return {}

    def operands(self, dtype: DType) -> dict[str, Operand]:
        inputs = {name: Operand(shape, dtype) for name, shape in self.shapes().items()}
        output = Operand(inputs.pop(self.output).shape, dtype, "output")
        return inputs | {"O": output}

    def tolerance(self, dtype: str) -> float:
        return self._file.tolerance() or super().tolerance(dtype)

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        torch = importlib.import_module("torch")
        copies = {name: torch.asarray(array, copy=True) for name, array in inputs.items()}
        whole, shape = self._file.call("reference", self.sizes | copies), self.result_shape()
        if not torch.is_tensor(whole) or whole.shape != shape:
            gave = tuple(whole.shape) if torch.is_tensor(whole) else type(whole).__name__
            raise self._file.error(f"reference should give a tensor of {shape}, and gave {gave}")
        whole = whole.double().reshape(self.output_shape())
        return whole_reference(whole.numpy() if whole.is_cpu else whole, upload)

    def flops(self, problem: Problem) -> float | None:
        if self._file.get("flops") is None:
            return None
        flops = self._file.call("flops", self.sizes)
        if not isinstance(flops, int | float) or not 0 <= flops < math.inf:
            raise self._file.error(f"flops should give a number, and gave {flops!r}")
        return flops
