"""What the ops without a mask share."""

import math
from collections.abc import Mapping
from typing import ClassVar

from orchestrator.masks.base import MaskSource
from orchestrator.ops.base import (
    ITEM_BYTES,
    Array,
    DType,
    Lines,
    Op,
    Problem,
    Reference,
    Role,
    Shape,
    Upload,
)


class Unmasked(Op):
    roles: ClassVar[dict[str, Role]] = {}

    @property
    def has_roofline(self) -> bool:
        return True

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        return {}

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        _, m, n = self.output_shape()
        rows = min(m, 16)
        sizes = {"m": m, "n": n} | self.further_sizes()
        return Problem(self, dtype, sizes, {"m": rows, "n": 256 // rows}, {})

    def further_sizes(self) -> dict[str, int]:
        """Beside the output's rows and columns."""
        return {}

    def bytes_moved(self, problem: Problem) -> float:
        inputs = sum(
            math.prod(shape) * ITEM_BYTES[self.input_values(name, problem.dtype).dtype]
            for name, shape in self.input_shapes().items()
        )
        return inputs + math.prod(self.output_shape()) * ITEM_BYTES[problem.output_dtype]


def as_matrix(shape: Shape) -> tuple[int, int, int]:
    """A tensor of any rank as a stack of one matrix, whose columns are its last axis."""
    return 1, math.prod(shape[:-1]), math.prod(shape[-1:])


def whole_reference(whole: Array, upload: Upload) -> Reference:
    """From an output that is computed at once, as a stack of matrices."""

    def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
        return whole[matrices, upload(rows)][:, :, upload(columns)]

    squares = whole**2
    finite = squares[squares < math.inf]  # With hard inputs, not all need be.
    return Reference(at, math.sqrt(finite.mean()) if len(finite) else 1)
