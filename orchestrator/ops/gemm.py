"""The dense products: matmul, and convolution."""

import itertools
import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from orchestrator.masks.mask import Pair
from orchestrator.ops.base import Array, Problem, Shape, Size
from orchestrator.ops.hard_inputs import HardInputs, large_values
from orchestrator.ops.reference import Lines, Reference, Upload
from orchestrator.ops.unmasked import Unmasked


class Matmul(Unmasked):
    """O = A · B for each of batch x heads. A `T` in the layout stores that operand transposed."""

    name = "matmul"
    family = "matmul"

    batch: Size
    heads: Size
    m: Size
    n: Size
    k: Size
    layout: Literal["NN", "NT", "TN", "TT"] = "NN"

    def is_transposed(self, operand: str) -> bool:
        return self.layout["AB".index(operand)] == "T"

    def factors(self, arrays: dict[str, Array]) -> list[Array]:
        """Views of A as m x k and of B as k x n."""
        return [arrays[n].swapaxes(1, 2) if self.is_transposed(n) else arrays[n] for n in "AB"]

    def further_sizes(self) -> dict[str, int]:
        return {"k": self.k}

    def input_shapes(self) -> dict[str, Shape]:
        sides = {"A": (self.m, self.k), "B": (self.k, self.n)}
        return {
            name: (self.batch * self.heads, *pair[:: -1 if self.is_transposed(name) else 1])
            for name, pair in sides.items()
        }

    def output_shape(self) -> tuple[int, int, int]:
        return self.batch * self.heads, self.m, self.n

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        return [large_values("A", problem.dtype, self.k)]

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        a, b = self.factors(inputs)

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            return (a[matrices, upload(rows)] @ b[matrices])[:, :, upload(columns)]

        return Reference(at, math.sqrt(self.k))

    def flops(self, problem: Problem) -> float:
        return 2 * self.k * math.prod(self.output_shape())


Margin = Annotated[int, Field(ge=0, le=2**30)]
_TWO = Field(min_length=2, max_length=2)
_MOST_PIXELS = 2**30


class Conv2d(Unmasked):
    """The cross-correlation of X in NCHW with W in OIHW. An output matrix is channels x pixels."""

    name = "conv2d"
    family = "conv2d"

    batch: Size
    in_channels: Size
    out_channels: Size
    height: Size
    width: Size
    # One number for both axes, or one for the height and one for the width.
    kernel: Size | Annotated[list[Size], _TWO] = 3
    stride: Size | Annotated[list[Size], _TWO] = 1
    padding: Margin | Annotated[list[Margin], _TWO] = 1
    dilation: Size | Annotated[list[Size], _TWO] = 1
    groups: Size = 1

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            channels = f"{self.in_channels} and {self.out_channels} channels"
            raise ValueError(f"groups={self.groups} should divide both the {channels}")
        if min(self.image) < 1:
            raise ValueError(
                f"kernel={self.kernel} with dilation={self.dilation} is larger than "
                f"{self.height} x {self.width} with padding={self.padding}"
            )
        if max(math.prod(self.image), self.height * self.width) > _MOST_PIXELS:
            raise ValueError("an image may have 2^30 pixels")
        return self

    def pair(self, key: str) -> Pair:
        value = getattr(self, key)
        return (value, value) if isinstance(value, int) else (value[0], value[1])

    @property
    def image(self) -> Pair:
        """The output's height and width."""
        (ky, kx), (sy, sx) = self.pair("kernel"), self.pair("stride")
        (py, px), (dy, dx) = self.pair("padding"), self.pair("dilation")
        height = (self.height + 2 * py - dy * (ky - 1) - 1) // sy + 1
        return height, (self.width + 2 * px - dx * (kx - 1) - 1) // sx + 1

    @property
    def depth(self) -> int:
        """The terms of one output."""
        return self.in_channels // self.groups * math.prod(self.pair("kernel"))

    def further_sizes(self) -> dict[str, int]:
        return {"k": self.depth}

    def input_shapes(self) -> dict[str, Shape]:
        return {
            "X": (self.batch, self.in_channels, self.height, self.width),
            "W": (self.out_channels, self.in_channels // self.groups, *self.pair("kernel")),
        }

    def output_shape(self) -> tuple[int, int, int]:
        return self.batch, self.out_channels, math.prod(self.image)

    def result_shape(self) -> Shape:
        return self.batch, self.out_channels, *self.image

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        return [large_values("X", problem.dtype, self.depth)]

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        x = inputs["X"].reshape(self.batch, self.groups, -1, self.height * self.width)
        w = inputs["W"].reshape(self.groups, -1, *inputs["W"].shape[1:])
        (sy, sx), (py, px), (dy, dx) = map(self.pair, ("stride", "padding", "dilation"))

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            total: Array = 0
            for ky, kx in itertools.product(*map(range, self.pair("kernel"))):
                down = columns // self.image[1] * sy + ky * dy - py
                across = columns % self.image[1] * sx + kx * dx - px
                inside = (down >= 0) & (down < self.height) & (across >= 0) & (across < self.width)
                taps = x[matrices][..., upload((down * self.width + across) * inside)]
                total = total + w[..., ky, kx] @ (taps * upload(inside))
            return total.reshape(-1, self.out_channels, len(columns))[:, upload(rows)]

        return Reference(at, math.sqrt(self.depth))

    def flops(self, problem: Problem) -> float:
        return 2 * self.depth * math.prod(self.output_shape())
