import math
from typing import ClassVar

from orchestrator.ops.base import Array, DType, Lines, Problem, Reference, Upload
from orchestrator.ops.rows import RowOp

_SMALLEST_FLOAT16 = 2**-24


class Softmax(RowOp):
    """Over the last axis."""

    name: ClassVar[str] = "softmax"

    def usual_shape(self) -> list[int]:
        return [self.batch, self.heads, self.seq_len, self.seq_len]

    def tolerance(self, dtype: DType) -> float:
        """The values of a long row are subnormal in float16, and rounding them costs more."""
        rounding = _SMALLEST_FLOAT16 * self.dims[-1] / 4 if dtype == "float16" else 0
        return min(0.25, max(super().tolerance(dtype), rounding))

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        x = inputs["X"].reshape(self.output_shape())

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            weights = math.e ** x[:, upload(rows)]  # Such inputs can't overflow a float64.
            return (weights / weights.sum(2)[..., None])[:, :, upload(columns)]

        return Reference(at, 1 / self.dims[-1])

    def flops(self, problem: Problem) -> float:
        """Each element is compared, shifted, raised, summed and scaled."""
        return 5 * math.prod(self.dims)
