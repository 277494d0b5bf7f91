"""What the ops without a mask share."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from orchestrator.masks.base import MaskSource
from orchestrator.masks.mask import Pair
from orchestrator.ops.base import (
    Array,
    DType,
    Lines,
    Op,
    Operand,
    Problem,
    Reference,
    Role,
    Shape,
    Upload,
)
from orchestrator.util.errors import UsageError


class Unmasked(Op):
    """An op that takes no mask."""

    roles: ClassVar[dict[str, Role]] = {}

    @property
    def has_roofline(self) -> bool:
        return True

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        return {}

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        _, m, n = self.output_shape()
        sizes = {"m": m, "n": n} | self.further_sizes()
        return Problem(self, dtype, sizes, dict(zip("mn", unmasked_block(m), strict=True)), {})

    def further_sizes(self) -> dict[str, int]:
        """Beside the output's rows and columns."""
        return {}

    def bytes_moved(self, problem: Problem) -> float:
        return sum(one.nbytes for one in (*problem.inputs.values(), *problem.outputs.values()))


class Declared(Unmasked):
    """An op that lists its operands: any inputs and outputs, each with a dtype of its own."""

    @abstractmethod
    def operands(self, dtype: DType) -> dict[str, Operand]: ...

    @property
    def static_operands(self) -> frozenset[str]:
        return frozenset(self._shapes("static"))

    def input_shapes(self) -> dict[str, Shape]:
        return self._shapes("input", "static", "inout")

    def output_shape(self) -> tuple[int, int, int]:
        return as_matrix(self.result_shape())

    def result_shape(self) -> Shape:
        if not (shapes := self._shapes("output", "inout")):
            raise UsageError(f"op={self.name} has no operand with the role output or inout")
        return next(iter(shapes.values()))

    def _shapes(self, *roles: str) -> dict[str, Shape]:
        operands = self.operands("float32").items()
        return {name: tuple(one.shape) for name, one in operands if one.role in roles}


def unmasked_block(rows: int) -> Pair:
    """The 256 elements that the check judges together, in a matrix of so many rows."""
    return min(rows, 16), 256 // min(rows, 16)


def as_matrix(shape: Shape) -> tuple[int, int, int]:
    """A tensor of any rank as a stack of one matrix, whose columns are its last axis."""
    return 1, math.prod(shape[:-1]), math.prod(shape[-1:])


def whole_reference(whole: Array, upload: Upload) -> Reference:
    """From an output that is computed at once, as a stack of matrices."""

    def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
        return whole[matrices, upload(rows)][:, :, upload(columns)]

    squares = (whole * 1.0) ** 2
    finite = squares[squares < math.inf]  # With hard inputs, not all need be.
    return Reference(at, math.sqrt(finite.mean()) if len(finite) else 1)
