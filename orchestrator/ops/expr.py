"""`op=expr`: a user's tensor expression, before and after it has run."""

import ast
import functools
import json
import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import numpy as np
from pydantic import Field, PrivateAttr, field_validator

from orchestrator.masks.base import MaskSource
from orchestrator.ops.base import COMPUTED_DTYPES, Array, DType, Operand, Problem, Shape
from orchestrator.ops.reference import Reference, Upload, whole_reference
from orchestrator.ops.user import KernelFile, UserOp, is_shape
from orchestrator.util.caches import per_sweep
from orchestrator.util.component import Settings
from orchestrator.util.errors import UsageError
from orchestrator.util.imports import with_tvm
from orchestrator.util.sources import bundle, run_script


def input_name(index: int) -> str:
    """A function's own name for an input, whatever the user calls it."""
    return f"in{index}"


class Input(NamedTuple):
    """An input of an expression, with the range of its values if it has one."""

    name: str  # The user's.
    shape: Shape | None  # A config may leave it to the code.
    dtype: str
    range: tuple[float, float] | None


@dataclass(frozen=True)
class Script(KernelFile):
    """Code that runs with TVM, the sizes and the config's inputs at hand."""

    values: str  # The sizes and `dtype` as JSON, which unlike a tuple tells 1 from 1.0.
    declared: tuple[Input, ...]

    def names(self) -> dict[str, Any]:
        return run(self)[0]


@dataclass(frozen=True)
class Expression:
    """All that the other processes need of it, so that only a reference runs the code again."""

    function: str  # The unscheduled PrimFunc as JSON, with names that follow from its structure.
    structural_hash: int
    inputs: dict[str, Input]  # By the function's names for them, in its order.
    user_order: tuple[str, ...]  # The same names as the user listed them.
    output: Operand
    dtype: str | None  # Of its first operand that has a type of the key `dtype`.
    flops: float | None
    tolerance: float
    note: str | None
    has_reference: bool
    has_baseline: bool


@functools.partial(per_sweep, most=8)
def run(script: Script) -> tuple[dict[str, Any], list[object]]:
    """Its globals, and the values of its statements."""
    names = with_tvm(f"{__package__}.tracing", bfloat16_arrays=True).predefined_names(script)
    with script.running():
        return names, run_script(script.source, names, script.importer)


class InputKeys(Settings):
    """The keys under `op.inputs.NAME`."""

    shape: list[int | str] | None = None  # Null where the code makes the placeholder itself.
    dtype: str | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None


class Expr(UserOp):
    """A user's tensor expression. Only the op of a problem is traced, and knows its tensors."""

    name = "expr"
    family = "expr"

    path: str | None = None
    text: str | None = None
    inputs: dict[str, InputKeys] = Field(default_factory=dict)
    _expression: Expression = PrivateAttr()

    @field_validator("inputs", mode="before")
    @classmethod
    def _shapes_alone(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {
            n: {"shape": keys} if not isinstance(keys, dict) else keys for n, keys in given.items()
        }

    def model_post_init(self, context: object) -> None:
        if (self.path is None) == (self.text is None):
            raise UsageError("op=expr takes either op.path or op.text")
        self._file = (
            KernelFile.of_text("op.text", textwrap.dedent(self.text or ""))
            if self.path is None
            else KernelFile.read(self.path)
        )
        sides = [side for keys in self.inputs.values() for side in keys.shape or ()]
        words = re.findall(r"\w+", " ".join([self._file.source, *map(str, sides)]))
        self._take_sizes(self._literal("SIZES"), also_known=words)

    def key_fields(self) -> dict[str, object]:
        """Equal expressions are one op, however they are written."""
        expression = self._expression
        key_fields: dict[str, object] = {
            "structure": expression.structural_hash,
            "ranges": [tensor.range for tensor in expression.inputs.values()],
            "tolerance": expression.tolerance,
        }
        if expression.has_reference or expression.has_baseline:
            others = (s for s in self._tree().body if getattr(s, "name", "") != "expression")
            names = [tensor.name for tensor in expression.inputs.values()]
            key_fields["code"] = [ast.dump(statement) for statement in others], names, self.sizes
            key_fields["modules"] = bundle.split(self._file.source)[1]
        return key_fields

    @property
    def expression(self) -> Expression:
        return self._expression

    @property
    def kind(self) -> str:
        return Path(self.path).name if self.path else self.name

    @property
    def has_library(self) -> bool:
        return self._expression.has_baseline

    @property
    def has_roofline(self) -> bool:
        return self._expression.dtype is not None

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        traced = self.model_copy()
        declared = tuple(self._declared(name, keys, dtype) for name, keys in self.inputs.items())
        values = json.dumps(self.sizes | {"dtype": dtype})
        file = self._file
        script = Script(file.name, file.source, values, declared, reader=file.reader)
        traced._expression = with_tvm(f"{__package__}.tracing", bfloat16_arrays=True).trace(script)
        traced._file = script.with_modules()
        # The code may have types of its own, whatever the key `dtype` says.
        return super(Expr, traced).problem(mask, cast(DType, traced._expression.dtype or dtype))

    def operands(self, dtype: DType) -> dict[str, Operand]:
        expression = self._expression
        tensors = {key: expression.inputs[key] for key in expression.user_order}
        inputs = {key: Operand(t.shape or (), t.dtype, label=t.name) for key, t in tensors.items()}
        return inputs | {"O": expression.output}

    def make_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """An input that has a range is uniform in it, without its end."""
        made: dict[str, np.ndarray] = {}
        for key, (_, shape, dtype, span) in self._expression.inputs.items():
            if span and "int" in dtype:
                made[key] = rng.integers(math.ceil(span[0]), math.ceil(span[1]), shape or ())
            elif span:
                made[key] = rng.uniform(*span, shape or ())
        return made

    def tolerance(self, dtype: str) -> float:
        return self._expression.tolerance

    def note(self) -> str | None:
        return self._expression.note

    def bound(self, function: str, inputs: dict[str, Array]) -> Callable[[], Any]:
        named = {tensor.name: inputs[name] for name, tensor in self._expression.inputs.items()}
        return super().bound(function, named)

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        expression, file = self._expression, self._file
        arrays = {name: _on_host(inputs[name]) for name in expression.inputs}
        widened = all(a.dtype == "float64" or a.dtype.kind in "iu" for a in arrays.values())
        if expression.has_reference:
            call = self.bound("reference", arrays)
            with file.running():
                whole = np.asarray(call(), dtype=np.float64)
            if whole.shape != expression.output.shape:
                expected = f"reference should give an array of {expression.output.shape}"
                raise file.error(f"{expected}, and gave {whole.shape}")
        else:
            functions = with_tvm(f"{__package__}.functions", bfloat16_arrays=True)
            whole = functions.evaluate(expression.function, list(arrays.values()), widened)
        if not np.isfinite(whole).all():
            raise file.error(
                "the reference has NaN or infinity; op.inputs.NAME.range limits an input's values"
            )
        return whole_reference(upload(whole.reshape(self.output_shape())), upload)

    def flops(self, problem: Problem) -> float | None:
        return self._expression.flops

    def _tree(self) -> ast.Module:
        try:
            return ast.parse(self._file.source)
        except (SyntaxError, ValueError) as error:  # The latter: a null byte.
            message, line = getattr(error, "msg", error), getattr(error, "lineno", None)
            raise self._file.error(f"SyntaxError: {message}", line) from error

    def _literal(self, name: str) -> object:
        """It is read without running the code, which needs these values."""
        for statement in self._tree().body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                try:
                    return ast.literal_eval(statement.value)
                except (ValueError, TypeError) as error:
                    message = f"{name} should be a dict of plain values"
                    raise self._file.error(message, statement.lineno) from error
        return {}

    def _declared(self, name: str, keys: InputKeys, dtype: DType) -> Input:
        key = f"op.inputs.{name}"
        if not name.isidentifier() or name in self.sizes:
            raise UsageError(f"{key}: it should have a Python name that no size has")
        shape = keys.shape and [self.sizes.get(str(side), side) for side in keys.shape]
        if shape is not None and not is_shape(shape):
            known = ", ".join(self.sizes)
            raise UsageError(f"{key}.shape={keys.shape}: should have positive sizes, or {known}")
        if (keys.dtype or dtype) not in COMPUTED_DTYPES:
            raise UsageError(f"{key}.dtype={keys.dtype}: choose from {', '.join(COMPUTED_DTYPES)}")
        if keys.dtype and shape is None:
            raise UsageError(f"{key} has a dtype, and needs a shape")
        if keys.range and keys.range[0] >= keys.range[1]:
            raise UsageError(f"{key}.range={keys.range}: its end should be above its start")
        span = (keys.range[0], keys.range[1]) if keys.range else None
        sides = None if shape is None else tuple(map(int, shape))
        return Input(name, sides, keys.dtype or dtype, span)


def _on_host(array: Array) -> np.ndarray:
    """A copy. NumPy has bfloat16 from TVM's ml_dtypes, which torch doesn't convert to."""
    if isinstance(array, np.ndarray):
        return array.copy()
    copy: np.ndarray = (array.double() if array.is_floating_point() else array).cpu().numpy()
    return copy.astype(str(array.dtype).removeprefix("torch."))
