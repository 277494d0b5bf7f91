"""The interface of an op, and the problem that it poses."""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from orchestrator.masks.base import MaskSource
from orchestrator.masks.entries import EntryMask
from orchestrator.masks.joint import joint_density
from orchestrator.masks.mask import Mask, Pair
from orchestrator.masks.patterns import Absent
from orchestrator.ops.hard_inputs import HardInputs, scaled_and_shifted
from orchestrator.ops.reference import FLOAT64_TOLERANCE, TOLERANCE, Reference, Upload
from orchestrator.util.attachments import Attachment
from orchestrator.util.component import Component
from orchestrator.util.errors import UsageError
from orchestrator.util.keys import digest

Array = Any  # A NumPy array or a torch tensor; ops use only what the two have in common.
Shape = tuple[int, ...]
DType = Literal["float32", "float16", "bfloat16"]
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8}
ITEM_BYTES |= {"int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8}
COMPUTED_DTYPES = tuple(ITEM_BYTES)  # A user's own kernel may take the others too.
ITEM_BYTES |= {"bool": 1, "uint16": 2, "uint32": 4, "uint64": 8}
ITEM_BYTES |= {"float8_e4m3fn": 1, "float8_e5m2": 1}


Role = Literal["weight", "input", "output"]
AXES: dict[Role, str] = {"weight": "mk", "input": "kn", "output": "mn"}

Size = Annotated[int, Field(gt=0, le=2**30)]
BlockSide = Annotated[int, Field(gt=0, le=4096)]


def span_of(shape: Shape, strides: Shape | None) -> int:
    """The elements from an array's first to its last, with the gaps between them."""
    if strides is None or 0 in shape:
        return math.prod(shape)
    return 1 + sum((side - 1) * step for side, step in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Operand:
    """An array that an op reads or writes.

    A `static` input stays the same from call to call, so a kernel may prepare it untimed. An
    `inout` is an output that a call reads too: it is accumulated into, or updated in place.
    """

    shape: Shape
    dtype: str
    role: Literal["input", "static", "output", "inout"] = "input"
    label: str = ""  # What a caller calls it, where that is not its name among the buffers.
    strides: Shape | None = None  # In elements, unless it is contiguous.

    def __post_init__(self) -> None:
        if self.dtype not in ITEM_BYTES:
            raise UsageError(f"an operand is {self.dtype}: choose from {', '.join(ITEM_BYTES)}")
        if self.role not in ("input", "static", "output", "inout"):
            raise UsageError(f"an operand is {self.role}: choose input, static, output or inout")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True, eq=False)
class Problem:
    """An op at one size and dtype, with its masks. It is all that a kernel must compute."""

    op: "Op"
    dtype: DType
    sizes: dict[str, int]  # By axis. Queries and keys are the axes m and n.
    block: dict[str, int]  # By axis.
    masks: dict[Role, Mask]
    formula: str | None = None  # The mask as arithmetic, for a back end that can use that.

    @functools.cached_property
    def key(self) -> str:
        return digest(self.op, self.dtype, self.sizes, self.block, self.masks, self.formula)

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        return self.op.operands(self.dtype)

    @property
    def inputs(self) -> dict[str, Operand]:
        """The operands that a call reads."""
        return {name: one for name, one in self.operands.items() if one.role != "output"}

    @property
    def outputs(self) -> dict[str, Operand]:
        """The operands that a call writes. A plan's layout and an output mask are the first's."""
        return {name: one for name, one in self.operands.items() if "out" in one.role}

    @property
    def output_dtype(self) -> str:
        """Of the first output."""
        return next(iter(self.outputs.values())).dtype

    @property
    def layouts(self) -> int:
        """How many different masks the matrices have."""
        return max((mask.layouts for mask in self.masks.values()), default=1)

    @property
    def by_entry(self) -> bool:
        """Whether its masked operand or output holds only the kept elements, in row-major order."""
        return any(isinstance(mask, EntryMask) for mask in self.masks.values())

    def matrices_of(self, layout: int) -> range:
        """Matrix b has layout b % layouts, unless attention's mask differs by sequence alone."""
        if any(mask.heads == 1 < mask.batch for mask in self.masks.values()):
            return range(layout * self.repeats, (layout + 1) * self.repeats)
        return range(layout, self.repeats * self.layouts, self.layouts)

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
        if not any(mask.partial.size for mask in self.masks.values()):
            return self.useful_share
        whole = {AXES[role]: Mask(m.shape, m.block, m.blocks) for role, m in self.masks.items()}
        return joint_density(whole)

    def grid(self, axis: str) -> int:
        """The number of blocks along an axis."""
        return -(-self.sizes[axis] // self.block[axis])


class Op(Component):
    """An op at one size. Planners see its first output as a stack of matrices."""

    # Its kernels bear its name, and back ends find them by its family.
    name: ClassVar[str]
    family: ClassVar[str]
    # The config groups that it takes masks from.
    roles: ClassVar[dict[str, Role]] = {}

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
        return not self.roles

    @property
    def attachment(self) -> Attachment | None:
        """What a process that measures it needs, and is too large to travel with each job."""
        return None

    def preferring_blocks(self) -> "Op":
        """The op for a back end or plan that has no use for a mask that is stored by entry."""
        return self

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        """The values that masks of a fixed size demand of its fields."""
        return {}

    def fixed_sizes(self, sources: Mapping[str, MaskSource], of_scores: bool) -> dict[str, int]:
        """The batch, heads and sizes that masks demand of an op with fields such as `block_m`.

        In an array `of_scores`, a single row or column stands for all, as in torch's attention.
        """
        sizes: dict[str, tuple[int, str]] = {}
        for group, source in sources.items():
            if isinstance(source, Absent):
                continue
            if group not in self.roles:
                raise UsageError(f"op={self.name} has no {group}: use op=masked_matmul")
            down, across = tuple(AXES[self.roles[group]])
            block = getattr(self, f"block_{down}"), getattr(self, f"block_{across}")
            for extent in (leaf.extent(block) for leaf in source.leaves()):
                for axis, size in zip(("batch", "heads", down, across), extent, strict=False):
                    if not size or (size == 1 and of_scores and extent.is_array):
                        continue
                    other, by = sizes.setdefault(axis, (size, group))
                    if other != size and by == group:
                        both = f"{other} and {size} for op.{axis}"
                        raise UsageError(f"the parts of the mask differ in size: {both}")
                    if other != size:
                        raise UsageError(f"{by} sets op.{axis}={other}, but {group} sets {size}")
        return {axis: size for axis, (size, _) in sizes.items()}

    @abstractmethod
    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        """Masks are named by their config groups."""

    @abstractmethod
    def input_shapes(self) -> dict[str, Shape]: ...

    def operands(self, dtype: DType) -> dict[str, Operand]:
        """In the order of a call. By default they are `input_shapes` and one output, `O`."""
        inputs = {
            name: Operand(shape, dtype, "static" if name in self.static_operands else "input")
            for name, shape in self.input_shapes().items()
        }
        return inputs | {"O": Operand(self.result_shape(), dtype, "output")}

    def make_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """New values for the inputs that standard normal ones don't suit, such as indices."""
        return {}

    def derived_inputs(
        self, problem: Problem, inputs: dict[str, Array], upload: Upload
    ) -> dict[str, Array]:
        """The inputs that follow from the others, as a backward pass needs the forward one's."""
        return {}

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        """Further inputs for the check. Those of `make_inputs` stay as the op made them."""
        varying = {name: one for name, one in problem.inputs.items() if one.role != "static"}
        names = [name for name, operand in varying.items() if "float" in operand.dtype]
        return scaled_and_shifted(names, problem.dtype)

    def input_masks(self, problem: Problem) -> dict[str, Mask]:
        """For each input that loses elements, a mask that lies as its matrices do."""
        return {}

    @abstractmethod
    def output_shape(self) -> tuple[int, int, int]:
        """Matrices, rows and columns of the first output, were it dense."""

    def result_shape(self) -> Shape:
        """The same elements in the shape that a caller expects."""
        return self.output_shape()

    def note(self) -> str | None:
        """What a reader of its results must know."""
        return None

    def output_block(self, problem: Problem) -> Pair:
        """What the check judges by itself."""
        return problem.block["m"], problem.block["n"]

    def tolerance(self, dtype: str) -> float:
        """The relative error that an output of this type may have. Integers must be exact."""
        return 0 if "float" not in dtype else TOLERANCE.get(dtype, FLOAT64_TOLERANCE)

    @abstractmethod
    def reference(
        self, problem: Problem, inputs: dict[str, Array], upload: Upload
    ) -> Reference | Mapping[str, Reference | Array]:
        """The right value of the only output, or of each output by its name.

        The inputs are masked. One that the batch shares has a matrix for each mask layout. Floats
        are float64, except where hard inputs ask whether it is right in their own dtypes.
        """

    @abstractmethod
    def flops(self, problem: Problem) -> float | None:
        """The useful work of one call, if known: what the masks drop doesn't count."""

    def bytes_moved(self, problem: Problem) -> float:
        """The bytes of the inputs and of the outputs that the masks keep."""
        return sum(one.nbytes for one in (*problem.inputs.values(), *problem.outputs.values()))
