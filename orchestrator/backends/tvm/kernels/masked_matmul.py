"""The masked product, as one launch over tiles or as a dense product for each box.

No product kernel looks at an operand's mask. Where the tiles would reach elements that a mask
drops, a copy with zeros in their place is made first.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from orchestrator.backends import simd
from orchestrator.backends.base import Params, Space
from orchestrator.backends.dtypes import no_bfloat16, not_on_a_cpu
from orchestrator.backends.program import MAIN, Program
from orchestrator.backends.tvm.kernels import schedule_cpu, schedule_cuda
from orchestrator.backends.tvm.templates import render
from orchestrator.devices import Device
from orchestrator.masks.mask import MOST_BLOCKS, Mask
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import copies
from orchestrator.planning.base import Layout, Plan, Planner
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.planners import Boxes, Dense, Tiles
from orchestrator.planning.tiles import Tiler, Tiling

_ROWS = {"W": "m", "I": "n"}  # Each operand's axis of rows.
_FLAG_BIT = MOST_BLOCKS.bit_length()


def unsupported(problem: Problem, device: Device) -> str | None:
    if reason := not_on_a_cpu(problem, device):
        return reason
    return no_bfloat16(device) if problem.dtype == "bfloat16" else None


def space(problem: Problem, device: Device, planner: Tiles) -> Space:
    if device.kind == "cpu":
        return simd.space(device)
    return schedule_cuda.space(problem, planner.work(problem), device)


def shortlist(problem: Problem, device: Device, planner: Tiles) -> list[Params]:
    if device.kind == "cpu":
        return simd.shortlist(device)
    return schedule_cuda.shortlist(problem, planner.work(problem))


def write(
    problem: Problem, device: Device, planner: Planner, params: Params
) -> tuple[Plan, Program, Params]:
    program = Program()
    chosen: Params = {}
    if isinstance(planner, Boxes):
        _boxed(program, problem, device, planner)
        plan = planner.plan(problem, program.tables)
    else:
        assert isinstance(planner, Tiles)
        plan, chosen = tiled(program, problem, device, planner, params)
    if not program.steps:
        source = render("nothing", name=problem.op.name, on_gpu=device.kind == "cuda")
        program.add(MAIN, source)
    return plan, program, chosen


def tiled(
    program: Program, problem: Problem, device: Device, planner: Tiles, params: Params
) -> tuple[Plan, Params]:
    given = {name: int(value) for name, value in params.items()}
    started = time.perf_counter()
    work = planner.work(problem)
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
    tables = tiling.tables()
    split_ms = (time.perf_counter() - started) * 1e3
    if not len(tiling):
        return planner.plan(problem, tiling, {}, split_ms), {}

    w, i = (_operand(program, problem, device, tiling, name, in_pieces) for name in "WI")
    tables |= copies.output_bitmaps(problem, layout)
    if "kinds" in tables and device.kind == "cuda":
        # A slot also says whether its block is whole, dropped or partly filled, which spares a
        # GPU a load that waits for another.
        flags = tables["kinds"].clip(max=2)[tables["slots"]] << _FLAG_BIT
        tables["slots"] = np.where(tables["slots"] < 0, -1, tables["slots"] | flags)
    shape = layout.shape(problem)
    source = render(
        schedule.template,
        **_output_values(problem, layout),
        **schedule.choice,
        name=problem.op.name,
        operands={
            "W": (w.matrices * problem.sizes["m"] * w.pitch, problem.dtype),
            "I": (i.matrices * problem.sizes["n"] * i.pitch, problem.dtype),
            "O": (math.prod(shape), problem.output_dtype),
        },
        w_count=w.matrices,
        w_pitch=w.pitch,
        i_count=i.matrices,
        i_pitch=i.pitch,
        tables=tables,
        out_dtype=problem.output_dtype,
        blocks=shape[1],
        flag_bit=_FLAG_BIT,
        bk=work.block[2],
        tiles=len(tiling),
        tile_rows=tiling.height,
        tile_cols=tiling.width,
    )
    program.add(MAIN, source, dict(schedule.choice), tables, {"W": w.buffer, "I": i.buffer})
    return planner.plan(problem, tiling, program.tables, split_ms), dict(schedule.choice)


class _Operand(NamedTuple):
    buffer: str
    matrices: int
    pitch: int  # From one row to the next.


def _operand(
    program: Program, problem: Problem, device: Device, tiling: Tiling, name: str, in_pieces: bool
) -> _Operand:
    """What the tiles read: the operand itself, or a copy that is masked and padded."""
    *stack, rows, k = problem.op.input_shapes()[name]
    mask = copies.mask_to_apply(problem, tiling, name)
    if not mask and not (in_pieces and k % copies.ROW_ALIGNMENT):
        return _Operand(name, math.prod(stack), k)
    layouts = mask.heads if mask else 1
    count, whole = max(math.prod(stack), layouts), np.array([[[0, 0, 0], [layouts, rows, k]]])
    (buffer,) = _slice(program, problem, device, name, mask, whole, layouts, count)
    return _Operand(buffer, count, copies.padded(k))


def _boxed(program: Program, problem: Problem, device: Device, planner: Boxes) -> None:
    boxes, layout = planner.boxes, planner.layout(problem)
    stored = layout.stored(problem)
    if not stored.any():
        return
    masks, matrices = problem.op.input_masks(problem), problem.op.output_shape()[0]
    extents = copies.in_elements(problem, boxes)
    slices = {
        name: _slice(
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
    source = render(
        "combine",
        **_output_values(problem, layout),
        name="combine",
        on_gpu=device.kind == "cuda",
        operands={
            "products": (size, dtype),
            "O": (math.prod(layout.shape(problem)), problem.dtype),
        },
        tables=tables,
        products_dtype=dtype,
    )
    program.add("combine", source, tables=tables)


def _slice(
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
    tables = {"patches": slices.patches} | (copies.bitmaps(mask) if mask else {})
    source = render(
        "slice",
        name=name,
        on_gpu=device.kind == "cuda",
        operands={
            "source": (math.prod(shape), problem.dtype),
            "target": (slices.size, problem.dtype),
        },
        tables=tables,
        dtype=problem.dtype,
        repeats=matrices // layouts,
        layout_count=layouts,
        matrices=math.prod(shape[:-2]),
        lines=shape[-2],
        k=shape[-1],
        side=problem.block[_ROWS[operand]],
        bk=problem.block["k"],
    )
    target = f"{operand}_slices"
    views = program.reserve(target, slices.size, ITEM_BYTES[problem.dtype], slices.parts)
    once = operand in problem.op.static_operands
    program.add(name, source, tables=tables, args={"source": operand, "target": target}, once=once)
    return views


def _output_values(problem: Problem, layout: Layout) -> dict[str, object]:
    return {
        **{axis: problem.sizes[axis] for axis in "mnk"},
        "dtype": problem.dtype,
        "bm": problem.block["m"],
        "bn": problem.block["n"],
        "layout_count": problem.layouts,
        "repeats": problem.repeats,
        "packed": layout is not Layout.MATRIX,
    }
