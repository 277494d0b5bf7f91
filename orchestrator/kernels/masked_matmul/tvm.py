"""The masked product, as one launch over tiles or as a dense product for each box.

No product kernel looks at an operand's mask. Where the tiles would reach elements that a mask
drops, a copy with zeros in their place is made first.
"""

import math
import time
from types import ModuleType

import numpy as np

from orchestrator.kernels.common import simd
from orchestrator.kernels.common.dtypes import no_bfloat16, not_on_a_cpu
from orchestrator.kernels.common.program import MAIN, Program, Written
from orchestrator.kernels.common.space import Params, Space
from orchestrator.kernels.common.tvm_recipe import recipe_for
from orchestrator.kernels.masked_matmul import (
    compressed,
    schedule_cpu,
    schedule_cuda,
    tvm_banded,
    tvm_bitmap,
    tvm_csr,
    tvm_panels,
    tvm_sampled,
)
from orchestrator.kernels.masked_matmul.tvm_combine_kernel import combine
from orchestrator.kernels.masked_matmul.tvm_empty_kernel import nothing
from orchestrator.kernels.masked_matmul.tvm_operands import add_slices, readable, sizes_of
from orchestrator.kernels.masked_matmul.tvm_product import Product
from orchestrator.masks.mask import MOST_BLOCKS
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import copies
from orchestrator.planning.finer import in_blocks
from orchestrator.planning.planners import (
    Bitmap,
    Boxes,
    Compressed,
    Dense,
    FinerTiles,
    Plan,
    Planner,
    Tiles,
    needs_compression,
)
from orchestrator.planning.tiles import Tiler, Tiling
from orchestrator.util.devices import Device

_FLAG_BIT = MOST_BLOCKS.bit_length()


def unsupported(problem: Problem, device: Device) -> str | None:
    if reason := not_on_a_cpu(problem, device):
        return reason
    return no_bfloat16(device) if problem.dtype == "bfloat16" else None


def unsupported_plan(problem: Problem, device: Device, planner: Planner) -> str | None:
    if isinstance(planner, Bitmap) and (device.kind != "cuda" or device.capability < 80):
        return "plan=bitmap needs an NVIDIA GPU, from sm_80 on"
    if not isinstance(planner, Compressed) and needs_compression(problem):
        return f"backend tvm has no plan {planner.name} for this problem: use plan=auto"
    return None


def format_of(plan: str, is_sampled: bool = False) -> ModuleType:
    """The module that plans and launches it. compressed.py says what these have in common."""
    return tvm_sampled if is_sampled else tvm_bitmap if plan == Bitmap.name else tvm_csr


def space(problem: Problem, device: Device, planner: Tiles | Compressed) -> Space:
    if isinstance(planner, Compressed):
        own = format_of(planner.name, "output" in problem.masks)
        found: Space = own.space(compressed.Sizes.of(problem), device)
        return found
    problem = _as_planned(problem, planner)
    if device.kind == "cpu":
        return simd.space(device)
    if tvm_banded.suits(problem, device, planner, work := planner.work(problem)):
        return tvm_banded.space(work)
    return schedule_cuda.space(problem, work, device)


def shortlist(problem: Problem, device: Device, planner: Tiles | Compressed) -> list[Params]:
    if isinstance(planner, Compressed):
        return space(problem, device, planner).spread()
    problem = _as_planned(problem, planner)
    if device.kind == "cpu":
        return simd.shortlist(device)
    if tvm_banded.suits(problem, device, planner, work := planner.work(problem)):
        return tvm_banded.shortlist(work)
    return schedule_cuda.shortlist(problem, work)


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    program = Program()
    chosen: Params = {}
    if isinstance(planner, Boxes):
        _boxed(program, problem, device, planner)
        plan = planner.plan(problem, program.tables)
    elif isinstance(planner, Compressed):
        plan, chosen = _compressed(program, problem, device, planner, params)
    else:
        assert isinstance(planner, Tiles)
        planned = _as_planned(problem, planner)
        plan, chosen = tiled(program, planned, device, planner, params)
        if planned is not problem:
            plan.stats["skipped_work"] = 1 - planned.block_share
    if not program.steps:
        recipe = recipe_for(nothing, problem.op.name, {}, {}, on_gpu=device.kind == "cuda")
        program.add(MAIN, recipe.source, recipe=recipe)
    return plan, program, chosen


def _as_planned(problem: Problem, planner: Tiles) -> Problem:
    return in_blocks(problem, planner.block) if isinstance(planner, FinerTiles) else problem


def _compressed(
    program: Program, problem: Problem, device: Device, planner: Compressed, params: Params
) -> tuple[Plan, Params]:
    given = {name: int(value) for name, value in params.items()}
    sizes = compressed.Sizes.of(problem)
    own, (mask,) = format_of(planner.name, "output" in problem.masks), problem.masks.values()
    started = time.perf_counter()
    program.tables, numbers = own.plan(mask, sizes, device, given)
    split_ms = (time.perf_counter() - started) * 1e3
    chosen = own.add_call(compressed.Launches(program, sizes, device), numbers, given)
    return planner.plan(problem, program.tables, split_ms), chosen


def tiled(
    program: Program, problem: Problem, device: Device, planner: Tiles, params: Params
) -> tuple[Plan, Params]:
    given = {name: int(value) for name, value in params.items()}
    work = planner.work(problem)
    if device.kind == "cpu" and tvm_panels.suits(problem, planner, work):
        return tvm_panels.write(program, problem, device, planner, work, given)
    # Parameters without a band are those of the other kernels.
    if ("band" in given or not given) and tvm_banded.suits(problem, device, planner, work):
        return tvm_banded.write(program, problem, device, planner, work, given)
    in_pieces = device.kind == "cuda" and schedule_cuda.is_deep(problem, work)
    if in_pieces and work.skips_k:
        work = work.coarser(k=copies.ROW_ALIGNMENT // math.gcd(work.block[2], copies.ROW_ALIGNMENT))
    tiler = Tiler(work)

    def cut(rows: int, columns: int) -> Tiling:
        return tiler.tiling(*planner.shape(work, rows, columns))

    if device.kind == "cpu":
        schedule = schedule_cpu.choose(work, cut, device, given)
    else:
        schedule = schedule_cuda.choose(problem, work, cut, device, given)
    tiling, layout = schedule.tiling, planner.layout(problem)
    tables, split_ms = tiling.tables(), tiler.elapsed_ms
    if not len(tiling):
        return planner.plan(problem, tiling, {}, split_ms), {}

    masks = {name: copies.mask_to_apply(problem, tiling, name) for name in "WI"}
    (w_buffer, w), (i_buffer, i) = (
        readable(program, problem, device, *entry, in_pieces) for entry in masks.items()
    )
    tables |= copies.output_bitmaps(problem, layout)
    if "kinds" in tables and device.kind == "cuda":
        # A slot also says whether its block is whole, dropped or partly filled, which spares a
        # GPU a load that waits for another.
        flags = tables["kinds"].clip(max=2)[tables["slots"]] << _FLAG_BIT
        tables["slots"] = np.where(tables["slots"] < 0, -1, tables["slots"] | flags)
    shape = layout.shape(problem)
    operands = {
        "W": (w.matrices * problem.sizes["m"] * w.pitch, problem.dtype),
        "I": (i.matrices * problem.sizes["n"] * i.pitch, problem.dtype),
        "O": (math.prod(shape), problem.output_dtype),
    }
    product = Product(sizes_of(problem, layout), w, i, work.block[2], shape[1], _FLAG_BIT)
    constants = {"p": product, **schedule.constants}
    recipe = recipe_for(schedule.kernel, problem.op.name, operands, tables, **constants)
    buffers = {"W": w_buffer, "I": i_buffer}
    program.add(MAIN, recipe.source, dict(schedule.choice), tables, buffers, recipe=recipe)
    return planner.plan(problem, tiling, program.tables, split_ms), dict(schedule.choice)


def _boxed(program: Program, problem: Problem, device: Device, planner: Boxes) -> None:
    boxes, layout = planner.boxes, planner.layout(problem)
    stored = layout.stored(problem)
    if not stored.any():
        return
    masks, matrices = problem.op.input_masks(problem), problem.op.output_shape()[0]
    extents = copies.in_elements(problem, boxes)
    slices = {
        name: add_slices(
            program, problem, device, name, masks.get(name), spans, problem.layouts, matrices
        )
        for name, spans in (("W", extents[:, :, [0, 1, 3]]), ("I", extents[:, :, [0, 2, 3]]))
        if len(boxes)
    }
    sums = copies.sums(problem, boxes, stored)
    dtype = "float32" if copies.sums_partials(problem) else problem.dtype
    size = max(sums.size, copies.ROW_ALIGNMENT)
    products = program.reserve("products", size, ITEM_BYTES[dtype], sums.parts)
    for index, box in enumerate(boxes):
        part = copies.box_problem(problem, box)
        name = "box_{batch}x{m}x{n}x{k}".format_map(part.sizes)
        if name not in program.kernels:
            program.define(name, write(part, device, Dense(), {})[1])
        program.run(name, {"W": slices["W"][index], "I": slices["I"][index], "O": products[index]})
    tables = sums.tables | copies.output_bitmaps(problem, layout)
    operands = {"products": (size, dtype), "O": (math.prod(layout.shape(problem)), problem.dtype)}
    constants = {"sizes": sizes_of(problem, layout), "on_gpu": device.kind == "cuda"}
    recipe = recipe_for(combine, "combine", operands, tables, **constants)
    program.add("combine", recipe.source, tables=tables, recipe=recipe)
