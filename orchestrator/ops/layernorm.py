import math
from typing import ClassVar

from pydantic import Field

from orchestrator.ops.base import (
    Array,
    DType,
    Lines,
    Operand,
    Problem,
    Reference,
    Shape,
    Size,
    Upload,
)
from orchestrator.ops.hard_inputs import LARGE_MEAN, Arrays, HardInputs
from orchestrator.ops.rows import RowOp
from orchestrator.ops.unmasked import as_matrix, whole_reference


class Layernorm(RowOp):
    """O = (X - mean) / sqrt(variance + eps) * gamma + beta, over the last `axes` axes.

    With `stats` it also gives each row's `mean`, and `rstd` = 1 / sqrt(variance + eps), in float32.
    """

    name: ClassVar[str] = "layernorm"

    head_dim: Size = Field(default=1, exclude=True)
    axes: Size = 1
    eps: float = Field(default=1e-5, ge=1e-30, le=1e30)  # It is added in float32.
    gamma: bool = True
    beta: bool = True
    stats: bool = False

    def usual_shape(self) -> list[int]:
        return [self.batch, self.seq_len, self.heads * self.head_dim]

    @property
    def row_axes(self) -> int:
        return self.axes

    def input_shapes(self) -> dict[str, Shape]:
        weights = [name for name in ("gamma", "beta") if getattr(self, name)]
        return super().input_shapes() | dict.fromkeys(weights, self.dims[-self.axes :])

    def operands(self, dtype: DType) -> dict[str, Operand]:
        by_row = Operand(self.dims[: -self.axes], "float32", "output")
        return super().operands(dtype) | dict.fromkeys(("mean", "rstd") * self.stats, by_row)

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        def shift(arrays: Arrays) -> None:
            arrays["X"] += LARGE_MEAN[problem.dtype]

        def flatten(arrays: Arrays) -> None:
            # Any other constant has a rounded mean, whose error a small eps would magnify.
            arrays["X"].reshape(self.output_shape()[1:])[::2] = 0

        return [HardInputs("a large mean", shift), HardInputs("constant rows", flatten)]

    def reference(
        self, problem: Problem, inputs: dict[str, Array], upload: Upload
    ) -> dict[str, Reference | Array]:
        x = inputs["X"].reshape(self.output_shape())
        gamma = inputs["gamma"].reshape(-1) if self.gamma else 1
        beta = inputs["beta"].reshape(-1) if self.beta else 0

        def stats(rows: Array) -> tuple[Array, Array]:
            mean = rows.mean(2)[..., None]
            return mean, (((rows - mean) ** 2).mean(2)[..., None] + self.eps) ** -0.5

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            mean, rstd = stats(some := x[:, upload(rows)])
            return ((some - mean) * rstd * gamma + beta)[:, :, upload(columns)]

        output = {"O": Reference(at, math.sqrt(1 / (1 + self.eps) + self.beta))}
        if not self.stats:
            return output
        mean, rstd = (part.reshape(as_matrix(self.dims[: -self.axes])) for part in stats(x))
        # A mean is near zero by cancellation, so its error is held against a row's deviation.
        return output | {"mean": whole_reference(mean, upload)._replace(scale=1), "rstd": rstd}

    def flops(self, problem: Problem) -> float:
        """Each element is summed, centred, squared, summed and scaled, and then weighted."""
        return (5 + self.gamma + self.beta) * math.prod(self.dims)
