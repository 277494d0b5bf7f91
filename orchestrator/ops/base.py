"""The interface of an op, and the problem that it poses."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from orchestrator.component import Component
from orchestrator.errors import UsageError
from orchestrator.keys import digest
from orchestrator.masks.absent import Absent
from orchestrator.masks.base import MaskSource
from orchestrator.masks.joint import joint_density
from orchestrator.masks.mask import Mask, Pair
from orchestrator.ops.hard_inputs import HardInputs, scaled_and_shifted

Array = Any  # A NumPy array or a torch tensor; ops use only what the two have in common.
Shape = tuple[int, ...]
DType = Literal["float32", "float16", "bfloat16"]
# Only an expression has operands of the types beyond DType.
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8}
ITEM_BYTES |= {"int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8}

Lines = NDArray[np.intp]  # Some rows or some columns.
Upload = Callable[[NDArray[Any]], Array]  # Copies to the device.
# Of the relative norm error overall; one block may have twice as much. Rounding the output costs
# at most half of this in the 16-bit types. TF32 errs by 3e-4, so it fails as float32.
TOLERANCE = {"float32": 3e-5, "float16": 1e-3, "bfloat16": 8e-3}

Role = Literal["weight", "input", "output"]
AXES: dict[Role, str] = {"weight": "mk", "input": "kn", "output": "mn"}

Size = Annotated[int, Field(gt=0, le=2**30)]
BlockSide = Annotated[int, Field(gt=0, le=4096)]


class Reference(NamedTuple):
    # The dense output at a run of rows and any columns, for some matrices of one layout.
    at: Callable[[slice, Lines, Lines], Array]
    scale: float  # The typical magnitude of an output element, for inputs of unit variance.


class Values(NamedTuple):
    """What an input is filled with."""

    dtype: str
    range: tuple[float, float] | None = None  # Uniform, without its end. Or else standard normal.


@dataclass(frozen=True, eq=False)
class Problem:
    op: "Op"
    dtype: DType
    sizes: dict[str, int]  # By axis. Queries and keys are the axes m and n.
    block: dict[str, int]  # By axis.
    masks: dict[Role, Mask]
    formula: str | None = None  # The mask as arithmetic, for a back end that can use that.

    @functools.cached_property
    def key(self) -> str:
        return digest(self.op, self.dtype, self.sizes, self.block, self.masks, self.formula)

    @property
    def output_dtype(self) -> str:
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

    @property
    def keeps_nothing(self) -> bool:
        return self.useful_share == 0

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

    @property
    def kind(self) -> str:
        """What is tuned for one op of a kind is a good start for another."""
        return self.name

    @property
    def has_library(self) -> bool:
        """Whether `baseline=library` has anything to compare with."""
        return True

    @property
    def has_roofline(self) -> bool:
        """Whether its times are held against the device's measured peaks."""
        return False

    @abstractmethod
    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        """The values that masks of a fixed size demand of its fields."""

    @abstractmethod
    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        """Masks are named by their config groups."""

    @abstractmethod
    def input_shapes(self) -> dict[str, Shape]: ...

    def input_values(self, name: str, dtype: DType) -> Values:
        return Values(dtype)

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        """Further inputs for the check. An input that has a range of its own keeps to it."""
        free = [n for n in self.input_shapes() if not self.input_values(n, problem.dtype).range]
        names = [name for name in free if name not in self.static_operands]
        return scaled_and_shifted(names, problem.dtype)

    def input_masks(self, problem: Problem) -> dict[str, Mask]:
        """For each input that loses elements, a mask that lies as its matrices do."""
        return {}

    @abstractmethod
    def output_shape(self) -> tuple[int, int, int]:
        """Matrices, rows and columns of the output, were it dense."""

    def result_shape(self) -> Shape:
        """The same elements in the shape that a caller expects."""
        return self.output_shape()

    def argument_names(self) -> dict[str, str]:
        """What a caller calls each input, in the order of a call."""
        return {name: name for name in self.input_shapes()}

    def output_dtype(self, dtype: DType) -> str:
        return dtype

    def note(self) -> str | None:
        """What a reader of its results must know."""
        return None

    def output_block(self, problem: Problem) -> Pair:
        """What the check judges by itself."""
        return problem.block["m"], problem.block["n"]

    def tolerance(self, dtype: DType) -> float:
        return TOLERANCE[dtype]

    @abstractmethod
    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        """The inputs are masked. One that the batch shares has a matrix for each mask layout.

        They are float64, except where hard inputs ask whether it is right in their own dtypes.
        """

    @abstractmethod
    def flops(self, problem: Problem) -> float | None:
        """The useful work of one call, if known: what the masks drop doesn't count."""

    @abstractmethod
    def bytes_moved(self, problem: Problem) -> float:
        """The bytes of the inputs and of the output that the masks keep."""


def fixed_sizes(op: Op, sources: Mapping[str, MaskSource]) -> dict[str, int]:
    """The heads and the axes' sizes that masks demand of an op with fields such as `block_m`."""
    sizes: dict[str, tuple[int, str]] = {}
    for group, source in sources.items():
        if isinstance(source, Absent):
            continue
        if group not in op.roles:
            raise UsageError(f"op={op.name} has no {group}: use op=masked_matmul")
        down, across = tuple(AXES[op.roles[group]])
        extent = source.extent((getattr(op, f"block_{down}"), getattr(op, f"block_{across}")))
        for axis, size in zip(("heads", down, across), extent or (None,) * 3, strict=True):
            if size and sizes.setdefault(axis, (size, group))[0] != size:
                other, by = sizes[axis]
                raise UsageError(f"{by} sets op.{axis}={other}, but {group} sets {size}")
    return {axis: size for axis, (size, _) in sizes.items()}
