"""The functions of an export, which each target wraps."""

import dataclasses
import re
from dataclasses import dataclass

from orchestrator.ops.base import ITEM_BYTES, Shape, span_of
from orchestrator.runtime.buffers import OPERANDS, PREPARED, BufferLayout
from orchestrator.runtime.package import Package

_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
_C_TYPES |= dict.fromkeys(("bool", "float8_e4m3fn", "float8_e5m2"), "uint8_t")
_TF_TYPES = {"float32": "float", "float64": "double", "float16": "half"}


@dataclass(frozen=True)
class Argument:
    """An array that an exported function takes."""

    identifier: str  # It is no keyword and no macro in any of the languages.
    label: str
    shape: Shape
    dtype: str
    base: int
    is_written: bool = False
    strides: Shape | None = None

    @property
    def count(self) -> int:
        """With the gaps between strided elements."""
        return span_of(self.shape, self.strides)

    @property
    def size(self) -> int:
        return self.count * ITEM_BYTES[self.dtype]

    @property
    def c_type(self) -> str:
        return _C_TYPES.get(self.dtype, f"{self.dtype}_t")

    @property
    def tf_type(self) -> str:
        return _TF_TYPES.get(self.dtype, self.dtype)


@dataclass(frozen=True)
class Function:
    """A function of the C library. It takes its inputs, and then the outputs that it fills."""

    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]  # Without those that it updates, which are inputs.
    has_workspace: bool = True

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.inputs, *self.outputs


def functions_of(package: Package, buffers: BufferLayout) -> list[Function]:
    """`run` comes first."""
    signature, arguments = package.signature, list[Argument]()
    for index, operand in enumerate(signature.operands):
        label, is_input = re.sub("[^A-Za-z0-9_]", "_", operand.name), operand in signature.inputs
        identifier = f"{'in' if is_input else 'out'}_{label.lower()}"
        if not is_input and operand == signature.output:
            identifier = label = "out"
        while any(identifier == other.identifier for other in arguments):
            identifier += str(index)
        described = operand.shape, operand.dtype, OPERANDS + index, operand in signature.outputs
        arguments.append(Argument(identifier, label, *described, operand.strides))
    count = len(signature.inputs)
    inputs, outputs = tuple(arguments[:count]), tuple(arguments[count:])
    functions = [Function("run", inputs, outputs)]
    if package.build.manifest.setup:
        static = tuple(a for a, o in zip(inputs, signature.inputs, strict=True) if o.static)
        prepared = Argument("prepared", "prepared", (buffers.prepared_bytes,), "uint8", PREPARED)
        made = dataclasses.replace(prepared, is_written=True)
        functions.append(Function("prepare", static, (made,), has_workspace=False))
        functions.append(Function("run_prepared", (prepared, *inputs), outputs))
    return functions
