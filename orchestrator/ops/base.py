"""The interface of an op, and the problem that it poses."""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from orchestrator.component import Component
from orchestrator.keys import digest
from orchestrator.masks.base import MaskSource
from orchestrator.masks.joint import joint_density
from orchestrator.masks.mask import Mask

Array = Any  # A NumPy array or a torch tensor; ops use only what the two have in common.
Shape = tuple[int, ...]
DType = Literal["float32", "float16", "bfloat16"]
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

Role = Literal["weight", "input", "output"]
AXES: dict[Role, str] = {"weight": "mk", "input": "kn", "output": "mn"}

Size = Annotated[int, Field(gt=0, le=2**30)]
BlockSide = Annotated[int, Field(gt=0, le=4096)]


@dataclass(frozen=True, eq=False)
class Problem:
    op: "Op"
    dtype: DType
    sizes: dict[str, int]  # By axis. Queries and keys are the axes m and n.
    block: dict[str, int]  # By axis.
    masks: dict[Role, Mask]

    @functools.cached_property
    def key(self) -> str:
        return digest(self.op, self.dtype, self.sizes, self.block, self.masks)

    @property
    def output_dtype(self) -> DType:
        return self.op.output_dtype(self.dtype)

    @property
    def layouts(self) -> int:
        """Matrix b of the batch has layout b % layouts."""
        return max((mask.heads for mask in self.masks.values()), default=1)

    @property
    def repeats(self) -> int:
        """How many matrices have each layout."""
        return self.op.output_shape()[0] // self.layouts

    @property
    def density(self) -> float:
        return math.prod((mask.density for mask in self.masks.values()), start=1.0)

    @property
    def block_density(self) -> float:
        return math.prod((mask.block_density for mask in self.masks.values()), start=1.0)

    @functools.cached_property
    def useful_share(self) -> float:
        """Of the dense work. It differs from `density` where the masks are correlated."""
        return joint_density({AXES[role]: mask for role, mask in self.masks.items()})

    @functools.cached_property
    def block_share(self) -> float:
        """The same where work is skipped by whole blocks only, as kernels do."""
        whole = {AXES[role]: Mask(m.shape, m.block, m.blocks) for role, m in self.masks.items()}
        exact = any(mask.partial.size for mask in self.masks.values())
        return joint_density(whole) if exact else self.useful_share

    def grid(self, axis: str) -> int:
        """The number of blocks along an axis."""
        return -(-self.sizes[axis] // self.block[axis])


class Op(Component):
    """An op at one size. Its output is a stack of matrices."""

    # Its kernels bear its name, and back ends find them by its family.
    name: ClassVar[str]
    family: ClassVar[str]
    # The config groups that it takes masks from.
    roles: ClassVar[dict[str, Role]]

    @property
    def static_operands(self) -> frozenset[str]:
        """Those that stay the same from call to call. Only these may be prepared untimed."""
        return frozenset()

    @abstractmethod
    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        """The values that masks of a fixed size demand of its fields."""

    @abstractmethod
    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        """Masks are named by their config groups."""

    @abstractmethod
    def input_shapes(self) -> dict[str, Shape]: ...

    @abstractmethod
    def input_masks(self, problem: Problem) -> dict[str, Mask]:
        """For each input that loses elements, a mask that lies as its matrices do."""

    @abstractmethod
    def output_shape(self) -> tuple[int, int, int]:
        """Matrices, rows and columns of the output, were it dense."""

    def output_dtype(self, dtype: DType) -> DType:
        return dtype

    @abstractmethod
    def reference(
        self, inputs: dict[str, Array], matrices: slice, rows: Array, columns: Array
    ) -> Array:
        """The dense output at the given rows and columns, for matrices of one layout.

        The inputs are float64 and masked. One that the batch shares has a matrix for each layout
        of its mask.
        """

    @abstractmethod
    def output_scale(self, problem: Problem) -> float:
        """The typical magnitude of an output element, for inputs of unit variance."""

    @abstractmethod
    def flops(self, problem: Problem) -> float:
        """The useful work of one call: what the masks drop doesn't count."""

    @abstractmethod
    def bytes_moved(self, problem: Problem) -> float:
        """The bytes of the inputs and of the output that the masks keep."""
