"""Matrix products with masks: SDDMM, SpMM, a pruned linear layer, and the general case."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, Literal

from orchestrator.masks.algebra import transposed
from orchestrator.masks.base import MaskSource
from orchestrator.masks.entries import EntryMask, by_entry
from orchestrator.masks.mask import (
    MOST_BLOCKS,
    MOST_PARTIAL_ELEMENTS,
    Mask,
    Pair,
    Stack,
    check_patterns,
    grid_shape,
)
from orchestrator.masks.normal import with_layouts
from orchestrator.masks.patterns import Absent
from orchestrator.ops import entry_reference
from orchestrator.ops.base import AXES, Array, BlockSide, DType, Op, Problem, Role, Shape, Size
from orchestrator.ops.hard_inputs import HardInputs, large_values
from orchestrator.ops.reference import Lines, Reference, Upload, unmasked_block
from orchestrator.util.errors import UsageError

# The block along an axis that no mask divides.
_FREE_BLOCK = 16
_LARGEST_DENSE = 2**26  # Elements. A matrix of up to so many is stored whole, however sparse.
_LEAST_FILL = 1 / 32
_OPERANDS: dict[str, Role] = {"W": "weight", "I": "input", "O": "output"}


class MaskedMatmul(Op):
    """O = ((W ∘ Wmask) · (I ∘ Imask)ᵀ) ∘ Omask for each of batch x heads."""

    name = "masked_matmul"
    family = "masked_matmul"
    roles: ClassVar[dict[str, Role]] = {
        "weight_mask": "weight",
        "input_mask": "input",
        "mask": "output",
    }

    batch: Size
    heads: Size
    m: Size
    n: Size
    k: Size
    block_m: BlockSide = _FREE_BLOCK
    block_n: BlockSide = _FREE_BLOCK
    block_k: BlockSide = _FREE_BLOCK
    shared_w: bool = False
    shared_i: bool = False
    static_w: bool = False

    @property
    def static_operands(self) -> frozenset[str]:
        return frozenset("W" if self.static_w else "")

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        return self.fixed_sizes(sources, of_scores=list(self.roles.values()) == ["output"])

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        masks: dict[Role, Mask] = {}
        for group, source in ({"mask": mask} | others).items():
            if not isinstance(source, Absent):
                axes = AXES[role := self.roles[group]]
                shape, sides = self._along(axes), self._along(axes, "block_")
                grid_shape(shape, sides, most=MOST_BLOCKS)
                masks[role] = source.mask(shape, sides, Stack(self.batch, self.heads, MOST_BLOCKS))
        if any(found.batch > 1 for found in masks.values()):
            masks = {role: self._for_each_matrix(found) for role, found in masks.items()}
        block = {"m": _FREE_BLOCK, "n": _FREE_BLOCK, "k": self.k}
        for role, found in masks.items():
            block.update(zip(AXES[role], found.block, strict=True))
            grid_shape(found.shape, found.block, found.layouts, MOST_BLOCKS)
            check_patterns(found.partial.size, found.block)
        sizes = self.model_dump(include={"batch", "heads", "m", "n", "k"})
        problem = Problem(self, dtype, sizes, block, masks)
        grid_shape((self.m, self.n), (block["m"], block["n"]), problem.layouts, MOST_BLOCKS)
        return problem

    def _for_each_matrix(self, mask: Mask) -> Mask:
        """A product's kernels know no batch, so to them each matrix is a head."""
        if mask.layouts == 1:
            return mask
        grid_shape(mask.shape, mask.block, self.batch * self.heads, MOST_BLOCKS)
        return dataclasses.replace(with_layouts(mask, self.batch, self.heads), batch=1)

    def _along(self, axes: str, prefix: str = "") -> Pair:
        return getattr(self, prefix + axes[0]), getattr(self, prefix + axes[1])

    def input_shapes(self) -> dict[str, Shape]:
        stack = (self.batch * self.heads,)
        return {
            "W": (*(() if self.shared_w else stack), self.m, self.k),
            "I": (*(() if self.shared_i else stack), self.n, self.k),
        }

    def input_masks(self, problem: Problem) -> dict[str, Mask]:
        return {
            name: transposed(mask) if name == "I" else mask
            for name in "WI"
            if (mask := problem.masks.get(_OPERANDS[name])) and mask.density < 1
        }

    def output_shape(self) -> tuple[int, int, int]:
        return self.batch * self.heads, self.m, self.n

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        return [large_values("I", problem.dtype, self.k)]

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        def lines(name: str, shared: bool, matrices: slice, which: Lines) -> Array:
            stack = inputs[name].reshape(-1, *inputs[name].shape[-2:])
            if shared:
                count = len(range(*matrices.indices(self.batch * self.heads)))
                return stack[matrices.start % len(stack), upload(which)][None][[0] * count]
            return stack[matrices, upload(which)]

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            w = lines("W", self.shared_w, matrices, rows)
            return w @ lines("I", self.shared_i, matrices, columns).swapaxes(1, 2)

        densities = (mask.density for role, mask in problem.masks.items() if role != "output")
        at_entries = entry_reference.sampled(problem, inputs["W"], inputs["I"], upload)
        return Reference(at, math.sqrt(self.k * math.prod(densities)), at_entries=at_entries)

    def flops(self, problem: Problem) -> float:
        return 2 * self.k * math.prod(self.output_shape()) * problem.useful_share

    def bytes_moved(self, problem: Problem) -> float:
        kept = {name: problem.masks.get(role) for name, role in _OPERANDS.items()}
        return sum(problem.operands[n].nbytes * (m.density if m else 1) for n, m in kept.items())


class _OneMask(MaskedMatmul):
    """A product whose only masked matrix may be stored by entry, as a graph's is."""

    # By default, where blocks would be nearly empty. "needed" is where they would pass a limit.
    by_entry: bool | Literal["needed"] | None = None

    def preferring_blocks(self) -> "Op":
        return self.model_copy(update={"by_entry": "needed"}) if self.by_entry is None else self

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        if (entries := self._entries(mask)) is None:
            return super().problem(mask, dtype, **others)
        role, op = self.roles["mask"], self
        if role == "weight":
            op = _SpmmByEntry(**dict(self), entries=len(entries.columns))
        block = {"m": 1, "n": _FREE_BLOCK, "k": self.k} | dict.fromkeys(AXES[role], 1)
        sizes = self.model_dump(include={"batch", "heads", "m", "n", "k"})
        return Problem(op, dtype, sizes, block, {role: entries})

    def _entries(self, source: MaskSource) -> EntryMask | None:
        axes = AXES[self.roles["mask"]]
        shape, block = self._along(axes), self._along(axes, "block_")
        if self.by_entry is False or (isinstance(source, Absent) and self.by_entry is not True):
            return None
        if (stored := source.stored_entries(block)) is not None and stored.shape == shape:
            is_wanted = self.by_entry is True or _needs_entries(stored, block, not self.by_entry)
            return stored if is_wanted else None
        if self.by_entry is not True:
            return None
        mask = source.mask(shape, block, Stack(self.batch, self.heads, MOST_BLOCKS))
        if mask.layouts > 1:
            raise UsageError("a mask that is stored by entry must be the same for every matrix")
        return by_entry(mask)

    def output_block(self, problem: Problem) -> Pair:
        return (_FREE_BLOCK, _FREE_BLOCK) if problem.by_entry else super().output_block(problem)


def _needs_entries(mask: EntryMask, block: Pair, if_sparse: bool) -> bool:
    """Whether blocks would pass a limit, or `if_sparse`, be nearly empty in a large matrix."""
    (rows, columns), area = mask.shape, block[0] * block[1]
    if -(-rows // block[0]) * -(-columns // block[1]) > MOST_BLOCKS:
        return True
    if rows * columns <= _LARGEST_DENSE:
        return False
    spanned = mask.touched_blocks(block) * area
    is_sparse = if_sparse and len(mask.columns) < _LEAST_FILL * spanned
    return is_sparse or spanned > MOST_PARTIAL_ELEMENTS


class Sddmm(_OneMask):
    """O = (W · Iᵀ) ∘ mask."""

    name = "sddmm"
    roles: ClassVar[dict[str, Role]] = {"mask": "output"}


class Spmm(_OneMask):
    """O = (W ∘ mask) · Iᵀ."""

    name = "spmm"
    roles: ClassVar[dict[str, Role]] = {"mask": "weight"}

    transposed_i: bool | None = None  # I is k x n, as the features of a graph's nodes are.

    def _entries(self, source: MaskSource) -> EntryMask | None:
        if not self.transposed_i or self.by_entry is True:
            return super()._entries(source)
        if self.by_entry is False:
            raise UsageError("op.transposed_i=true needs W by entry, and op.by_entry is false")
        return self.model_copy(update={"by_entry": True})._entries(source)


class _SpmmByEntry(Spmm):
    """W holds the values of the mask's entries, in row-major order."""

    entries: int

    def input_shapes(self) -> dict[str, Shape]:
        shapes = super().input_shapes()
        sides = (self.k, self.n) if self.transposed_i else (self.n, self.k)
        return {"W": (*shapes["W"][:-2], self.entries), "I": (*shapes["I"][:-2], *sides)}

    def input_masks(self, problem: Problem) -> dict[str, Mask]:
        return {}

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        dense = inputs["I"] if self.transposed_i else inputs["I"].mT
        at = entry_reference.weighted(problem, inputs["W"], dense, upload)
        return Reference(at, math.sqrt(self.entries / self.m), narrows_itself=True)

    def bytes_moved(self, problem: Problem) -> float:
        return sum(one.nbytes for one in problem.operands.values())


class Linear(MaskedMatmul):
    """O = I · (W ∘ mask)ᵀ + bias, with a row for each token, as in `torch.nn.Linear`."""

    name = family = "linear"
    roles: ClassVar[dict[str, Role]] = {"mask": "weight"}

    batch: Literal[1] = 1
    heads: Literal[1] = 1
    shared_w: Literal[True] = True
    shared_i: Literal[True] = True
    static_w: Literal[True] = True

    @property
    def static_operands(self) -> frozenset[str]:
        return frozenset(("W", "bias"))

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        if (sizes := super().fitted(sources)).keys() - {"m", "k"}:
            raise UsageError("op=linear takes one matrix as its mask: pick one with mask.index")
        return sizes

    def input_shapes(self) -> dict[str, Shape]:
        return super().input_shapes() | {"bias": (self.m,)}

    def output_shape(self) -> tuple[int, int, int]:
        return 1, self.n, self.m

    def result_shape(self) -> Shape:
        return self.n, self.m

    def output_block(self, problem: Problem) -> Pair:
        return unmasked_block(self.n)

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        product = super().reference(problem, inputs, upload)

        def at(matrices: slice, tokens: Lines, rows: Lines) -> Array:
            return product.at(matrices, rows, tokens).swapaxes(1, 2) + inputs["bias"][upload(rows)]

        return Reference(at, product.scale)


def has_transposed_i(problem: Problem) -> bool:
    return isinstance(problem.op, Spmm) and bool(problem.op.transposed_i)
