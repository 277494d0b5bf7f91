import math
from typing import ClassVar

from orchestrator.masks.base import Pattern
from orchestrator.ops.base import ITEM_BYTES, Array, BlockSide, DType, Op, Problem, Shape, Size


class Sddmm(Op):
    """O = W · Iᵀ for each of batch x heads, at the blocks that the output mask keeps."""

    name: ClassVar[str] = "sddmm"

    batch: Size
    heads: Size
    m: Size
    n: Size
    k: Size
    block_m: BlockSide
    block_n: BlockSide

    def problem(self, pattern: Pattern, dtype: DType) -> Problem:
        return Problem(
            op=self,
            dtype=dtype,
            sizes=self.model_dump(include={"batch", "heads", "m", "n", "k"}),
            block={"m": self.block_m, "n": self.block_n},
            masks={"output": pattern.mask((self.m, self.n), (self.block_m, self.block_n))},
        )

    def input_shapes(self) -> dict[str, Shape]:
        matrices = self.batch * self.heads
        return {"W": (matrices, self.m, self.k), "I": (matrices, self.n, self.k)}

    def output_shape(self) -> tuple[int, int, int]:
        return self.batch * self.heads, self.m, self.n

    def reference(
        self, inputs: dict[str, Array], matrices: slice, rows: Array, columns: Array
    ) -> Array:
        return inputs["W"][matrices, rows] @ inputs["I"][matrices, columns].swapaxes(1, 2)

    def output_scale(self) -> float:
        return math.sqrt(self.k)

    def flops(self, problem: Problem) -> float:
        return 2 * self.k * math.prod(self.output_shape()) * problem.density

    def bytes_moved(self, problem: Problem) -> float:
        read = sum(math.prod(shape) for shape in self.input_shapes().values())
        written = math.prod(self.output_shape()) * problem.density
        return (read + written) * ITEM_BYTES[problem.dtype]
