import math
from typing import ClassVar

from orchestrator.ops.base import Array, Lines, Problem, Reference, Upload
from orchestrator.ops.hard_inputs import LARGE_MEAN, LOWEST, Arrays, HardInputs
from orchestrator.ops.rows import RowOp

_SMALLEST_FLOAT16 = 2**-24


class Softmax(RowOp):
    """Over the last axis."""

    name: ClassVar[str] = "softmax"

    def usual_shape(self) -> list[int]:
        return [self.batch, self.heads, self.seq_len, self.seq_len]

    def tolerance(self, dtype: str) -> float:
        """The values of a long row are subnormal in float16, and rounding them costs more."""
        rounding = _SMALLEST_FLOAT16 * self.dims[-1] / 4 if dtype == "float16" else 0
        return min(0.25, max(super().tolerance(dtype), rounding))

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        def rows_of(arrays: Arrays) -> Array:
            return arrays["X"].reshape(self.output_shape()[1:])

        def scale(arrays: Arrays) -> None:
            arrays["X"] *= 1024

        def shift(arrays: Arrays) -> None:
            rows_of(arrays)[::2] -= LARGE_MEAN[problem.dtype]
            rows_of(arrays)[1::2] += LARGE_MEAN[problem.dtype]

        def mask(arrays: Arrays) -> None:
            rows = rows_of(arrays)
            rows[::2] = rows[1::2, : self.dims[-1] // 2] = LOWEST[problem.dtype]

        return [
            HardInputs("large scores", scale),
            HardInputs("a large mean", shift),
            HardInputs("rows of the lowest finite value", mask),
        ]

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        x = inputs["X"].reshape(self.output_shape())

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            some = x[:, upload(rows)]
            top = some.amax(2) if hasattr(some, "amax") else some.max(2)  # torch's, or NumPy's.
            weights = math.e ** (some - top[..., None])
            return (weights / weights.sum(2)[..., None])[:, :, upload(columns)]

        return Reference(at, 1 / self.dims[-1])

    def flops(self, problem: Problem) -> float:
        """Each element is compared, shifted, raised, summed and scaled."""
        return 5 * math.prod(self.dims)
