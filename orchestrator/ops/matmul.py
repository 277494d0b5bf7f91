import math
from typing import ClassVar, Literal

from orchestrator.ops.base import Array, Lines, Problem, Reference, Shape, Size, Upload
from orchestrator.ops.hard_inputs import HardInputs, large_values
from orchestrator.ops.unmasked import Unmasked


class Matmul(Unmasked):
    """O = A · B for each of batch x heads. A `T` in the layout stores that operand transposed."""

    name: ClassVar[str] = "matmul"
    family: ClassVar[str] = "matmul"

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
