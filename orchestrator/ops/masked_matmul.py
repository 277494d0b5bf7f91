"""Matrix products with masks: SDDMM, SpMM, and the general case."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

from orchestrator.masks.algebra import transposed
from orchestrator.masks.base import MaskSource
from orchestrator.masks.mask import MOST_BLOCKS, Mask, Pair, Stack, check_patterns, grid_shape
from orchestrator.masks.normal import with_layouts
from orchestrator.masks.patterns import Absent
from orchestrator.ops.base import AXES, Array, BlockSide, DType, Op, Problem, Role, Shape, Size
from orchestrator.ops.hard_inputs import HardInputs, large_values
from orchestrator.ops.reference import Lines, Reference, Upload

# The block along an axis that no mask divides.
_FREE_BLOCK = 16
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
        return Reference(at, math.sqrt(self.k * math.prod(densities)))

    def flops(self, problem: Problem) -> float:
        return 2 * self.k * math.prod(self.output_shape()) * problem.useful_share

    def bytes_moved(self, problem: Problem) -> float:
        kept = {name: problem.masks.get(role) for name, role in _OPERANDS.items()}
        return sum(problem.operands[n].nbytes * (m.density if m else 1) for n, m in kept.items())


class Sddmm(MaskedMatmul):
    """O = (W · Iᵀ) ∘ mask."""

    name = "sddmm"
    roles: ClassVar[dict[str, Role]] = {"mask": "output"}


class Spmm(MaskedMatmul):
    """O = (W ∘ mask) · Iᵀ."""

    name = "spmm"
    roles: ClassVar[dict[str, Role]] = {"mask": "weight"}
