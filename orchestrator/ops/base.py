"""The interface of an op, and the problem that it poses."""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from orchestrator.component import Component
from orchestrator.keys import digest
from orchestrator.masks.base import Mask, Pattern

Array = Any  # A NumPy array or a torch tensor; ops use only what the two have in common.
Shape = tuple[int, ...]
DType = Literal["float32", "float16", "bfloat16"]
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

Size = Annotated[int, Field(gt=0, le=2**30)]
BlockSide = Annotated[int, Field(gt=0, le=4096)]


@dataclass(frozen=True, eq=False)
class Problem:
    op: "Op"
    dtype: DType
    sizes: dict[str, int]  # By axis. Queries and keys are the axes m and n.
    block: dict[str, int]  # By axis.
    masks: dict[Literal["weight", "input", "output"], Mask]

    @functools.cached_property
    def key(self) -> str:
        return digest(self.op, self.dtype, self.sizes, self.block, self.masks)

    @property
    def density(self) -> float:
        return math.prod(mask.density for mask in self.masks.values())

    @property
    def block_density(self) -> float:
        return math.prod(mask.block_density for mask in self.masks.values())


class Op(Component):
    """An op at one size. Its output is a stack of matrices."""

    # Back ends find their kernels by this name.
    name: ClassVar[str]
    # Operands that stay the same from call to call. Only these may be packed outside the timer.
    static_operands: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def problem(self, pattern: Pattern, dtype: DType) -> Problem: ...

    @abstractmethod
    def input_shapes(self) -> dict[str, Shape]: ...

    @abstractmethod
    def output_shape(self) -> tuple[int, int, int]:
        """Matrices, rows and columns of the output, were it dense."""

    @abstractmethod
    def reference(
        self, inputs: dict[str, Array], matrices: slice, rows: Array, columns: Array
    ) -> Array:
        """The dense output at the given rows and columns, from float64 inputs."""

    @abstractmethod
    def output_scale(self) -> float:
        """The typical magnitude of an output element, for inputs of unit variance."""

    @abstractmethod
    def flops(self, problem: Problem) -> float:
        """The useful work of one call: what the masks drop doesn't count."""

    @abstractmethod
    def bytes_moved(self, problem: Problem) -> float:
        """The bytes of the inputs and of the useful output."""
