"""Layernorm and softmax, which work on each row of a tensor by itself."""

import math
from abc import abstractmethod
from typing import Annotated, Self

from pydantic import Field, model_validator

from orchestrator.ops.base import Array, DType, Operand, Problem, Shape, Size
from orchestrator.ops.hard_inputs import LARGE_MEAN, LOWEST, Arrays, HardInputs
from orchestrator.ops.reference import Lines, Reference, Upload, as_matrix, whole_reference
from orchestrator.ops.unmasked import Unmasked

_LONGEST_ROW = 2**30


class RowOp(Unmasked):
    """An op on a tensor whose last axes make a row."""

    family = "rows"

    shape: Annotated[list[Size], Field(min_length=1)] | None
    # These only decide a shape that is null.
    batch: Size = Field(default=1, exclude=True)
    heads: Size = Field(default=1, exclude=True)
    seq_len: Size = Field(default=1, exclude=True)

    @model_validator(mode="after")
    def _settle_shape(self) -> Self:
        vars(self)["shape"] = self.shape or self.usual_shape()  # So the results have it.
        if not 0 < self.row_axes <= len(self.dims):
            raise ValueError(f"a shape of {self.shape} has no {self.row_axes} axes")
        if max(self.output_shape()) > _LONGEST_ROW:
            raise ValueError(f"a shape of {self.shape} has over 2^30 rows or columns")
        return self

    @abstractmethod
    def usual_shape(self) -> list[int]: ...

    @property
    def row_axes(self) -> int:
        """How many of the last axes make one row."""
        return 1

    @property
    def dims(self) -> Shape:
        return tuple(self.shape or ())

    def input_shapes(self) -> dict[str, Shape]:
        return {"X": self.dims}

    def result_shape(self) -> Shape:
        return self.dims

    def output_shape(self) -> tuple[int, int, int]:
        return 1, math.prod(self.dims[: -self.row_axes]), math.prod(self.dims[-self.row_axes :])


class Layernorm(RowOp):
    """O = (X - mean) / sqrt(variance + eps) * gamma + beta, over the last `axes` axes.

    With `stats` it also gives each row's `mean`, and `rstd` = 1 / sqrt(variance + eps), in float32.
    """

    name = "layernorm"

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


_SMALLEST_FLOAT16 = 2**-24


class Softmax(RowOp):
    """Over the last axis."""

    name = "softmax"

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
