"""The copies of an operand that come before a product."""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.kernels.common.program import Program
from orchestrator.kernels.common.tvm_recipe import Operands, recipe_for
from orchestrator.kernels.masked_matmul.tvm_pack_kernel import Packing, pack
from orchestrator.kernels.masked_matmul.tvm_product import Sizes, Strided
from orchestrator.kernels.masked_matmul.tvm_slice_kernel import slice_operand
from orchestrator.masks.base import Indices
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import copies
from orchestrator.planning.bands import Bands
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.planners import Layout
from orchestrator.util.devices import Device

_ROWS = {"W": "m", "I": "n"}  # Each operand's axis of rows.


class Packed(NamedTuple):
    """What a product in bands reads."""

    buffers: dict[str, str]
    operands: Operands
    packing: Packing
    i: Strided


def sizes_of(problem: Problem, layout: Layout = Layout.MATRIX) -> Sizes:
    (m, n, k), block = (problem.sizes[axis] for axis in "mnk"), problem.block
    packed = layout is not Layout.MATRIX
    return Sizes(m, n, k, block["m"], block["n"], problem.layouts, problem.repeats, packed)


def readable(
    program: Program,
    problem: Problem,
    device: Device,
    name: str,
    mask: Mask | None,
    in_pieces: bool,
) -> tuple[str, Strided]:
    """The buffer that a kernel reads: the operand itself, or a copy that is masked and padded."""
    *stack, rows, k = problem.op.input_shapes()[name]
    if not mask and not (in_pieces and k % copies.ROW_ALIGNMENT):
        return name, Strided(math.prod(stack), k)
    layouts = mask.heads if mask else 1
    count, whole = max(math.prod(stack), layouts), np.array([[[0, 0, 0], [layouts, rows, k]]])
    (buffer,) = add_slices(program, problem, device, name, mask, whole, layouts, count)
    return buffer, Strided(count, copies.padded(k))


def packed(
    program: Program, problem: Problem, device: Device, bands: Bands, pieces: Indices
) -> Packed:
    """Add the steps before a product in bands."""
    on_gpu, dtype, sizes = device.kind == "cuda", problem.dtype, sizes_of(problem)
    masks = {"W": bands.mask_to_apply(problem), "I": problem.op.input_masks(problem).get("I")}
    (w_buffer, w), (i_buffer, i) = (
        readable(program, problem, device, *entry, on_gpu) for entry in masks.items()
    )
    count = problem.repeats if w.matrices > problem.layouts else 1
    packing = Packing(bands.band, bands.grain, len(pieces), count)
    size = count * len(pieces) * bands.band * bands.grain
    own = {"source": (w.matrices * sizes.m * w.pitch, dtype), "target": (size, dtype)}
    tables = {"pieces": pieces, "lines": bands.lines, "layouts": bands.layouts}
    recipe = recipe_for(
        pack, "pack_W", own, tables, sizes=sizes, w=w, packing=packing, on_gpu=on_gpu
    )
    program.reserve("W_packed", size, ITEM_BYTES[dtype], [])
    args, once = {"source": w_buffer, "target": "W_packed"}, "W" in problem.op.static_operands
    program.add("pack_W", recipe.source, tables=tables, args=args, once=once, recipe=recipe)
    counts = {"W": size, "I": i.matrices * sizes.n * i.pitch}
    counts["O"] = math.prod(problem.op.output_shape())
    operands = {name: (count, dtype) for name, count in counts.items()}
    return Packed({"W": "W_packed", "I": i_buffer}, operands, packing, i)


def add_slices(
    program: Program,
    problem: Problem,
    device: Device,
    operand: str,
    mask: Mask | None,
    spans: BoxArray,
    layouts: int,
    matrices: int,
) -> list[str]:
    """Add the step that copies and masks spans of an operand. Returns each copy's buffer."""
    shape, name = problem.op.input_shapes()[operand], f"slice_{operand}"
    slices = copies.slices(spans, matrices // layouts)
    tables = slices.tables | (copies.bitmaps(mask) if mask else {})
    recipe = recipe_for(
        slice_operand,
        name,
        {"source": (math.prod(shape), problem.dtype), "target": (slices.size, problem.dtype)},
        tables,
        shape=(math.prod(shape[:-2]), *shape[-2:]),
        block=(problem.block[_ROWS[operand]], problem.block["k"]),
        layouts=layouts,
        repeats=matrices // layouts,
        on_gpu=device.kind == "cuda",
    )
    target = f"{operand}_slices"
    views = program.reserve(target, slices.size, ITEM_BYTES[problem.dtype], slices.parts)
    once = operand in problem.op.static_operands
    args = {"source": operand, "target": target}
    program.add(name, recipe.source, tables=tables, args=args, once=once, recipe=recipe)
    return views
