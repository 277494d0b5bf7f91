"""The functions of an export, which each target wraps."""

import math
import re
from dataclasses import dataclass

from orchestrator.export.package import Package
from orchestrator.export.wiring import OPERANDS, PREPARED, Wiring
from orchestrator.ops.base import ITEM_BYTES, Shape

_C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
_TF_TYPES = {"float32": "float", "float64": "double", "float16": "half"}


@dataclass(frozen=True)
class Argument:
    identifier: str  # It is no keyword and no macro in any of the languages.
    label: str
    shape: Shape
    dtype: str
    base: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)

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
    name: str
    inputs: tuple[Argument, ...]
    output: Argument
    has_workspace: bool = True

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.inputs, self.output


def functions_of(package: Package, wiring: Wiring) -> list[Function]:
    """`run` comes first."""
    signature, inputs = package.signature, list[Argument]()
    for index, operand in enumerate(signature.inputs):
        label = re.sub("[^A-Za-z0-9_]", "_", operand.name)
        identifier = f"in_{label.lower()}"
        while any(identifier == other.identifier for other in inputs):
            identifier += str(index)
        inputs.append(Argument(identifier, label, operand.shape, operand.dtype, OPERANDS + index))
    shape, dtype = signature.output.shape, signature.output.dtype
    output = Argument("out", "out", shape, dtype, OPERANDS + len(inputs))
    functions = [Function("run", tuple(inputs), output)]
    if package.build.manifest.setup:
        static = tuple(a for a, o in zip(inputs, signature.inputs, strict=True) if o.static)
        prepared = Argument("prepared", "prepared", (wiring.prepared_bytes,), "uint8", PREPARED)
        functions.append(Function("prepare", static, prepared, has_workspace=False))
        functions.append(Function("run_prepared", (prepared, *inputs), output))
    return functions
