"""What the ops without a mask share."""

from abc import abstractmethod

from orchestrator.masks.base import MaskSource
from orchestrator.ops.base import DType, Op, Operand, Problem, Shape
from orchestrator.ops.reference import as_matrix, unmasked_block
from orchestrator.util.errors import UsageError


class Unmasked(Op):
    """An op that takes no mask."""

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        _, m, n = self.output_shape()
        sizes = {"m": m, "n": n} | self.further_sizes()
        return Problem(self, dtype, sizes, dict(zip("mn", unmasked_block(m), strict=True)), {})

    def further_sizes(self) -> dict[str, int]:
        """Beside the output's rows and columns."""
        return {}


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
