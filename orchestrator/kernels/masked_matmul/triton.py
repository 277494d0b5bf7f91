"""The launches of a masked product: a copy of each operand that needs one, then the tiles."""

import time

from orchestrator.kernels.common.program import MAIN, Program
from orchestrator.kernels.common.space import Params, Value
from orchestrator.kernels.common.triton_recipe import Recipe, options_of, source_of
from orchestrator.kernels.masked_matmul import triton_operands
from orchestrator.kernels.masked_matmul.schedule_triton import (
    choose,
    cut,
    padded_block,
    shortlist,
    space,
)
from orchestrator.ops.base import Problem
from orchestrator.planning import balance, copies
from orchestrator.planning.base import Layout, Plan
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device

__all__ = ["shortlist", "space", "write"]


def write(
    problem: Problem, device: Device, planner: Tiles, params: Params
) -> tuple[Plan, Program, Params]:
    started, program = time.perf_counter(), Program()
    tiler = Tiler(planner.work(problem))
    choice = choose(problem, device, planner, tiler, {k: int(v) for k, v in params.items()})
    tiling = cut(planner, tiler, choice)
    tiling = tiling.ordered(balance.for_queue(tiling.widths * tiling.depths))
    tables = tiling.tables() | {"rows": tiling.rows, "cols": tiling.cols}  # With their -1.
    layout = planner.layout(problem)
    split_ms = (time.perf_counter() - started) * 1e3
    if not len(tiling):
        program.add(MAIN, source_of("masked_matmul/triton"), recipe=Recipe("nothing", (1, 1, 1)))
        return planner.plan(problem, tiling, {}, split_ms), program, {}

    if layout is Layout.MATRIX:
        del tables["slots"]
    tables |= copies.output_bitmaps(problem, layout)
    rows, cols, depth, span = (choice[k] for k in ("tile_rows", "tile_cols", "tile_depth", "span"))
    sides = dict(zip("MNK", (rows, cols, depth), strict=True))
    pads = {axis: padded_block(problem.block[axis.lower()], side) for axis, side in sides.items()}
    constants: dict[str, Value] = {
        **{axis: problem.sizes[axis.lower()] for axis in "MNK"},
        **{f"B{axis}": problem.block[axis.lower()] for axis in "MNK"},
        **{f"PAD_{axis}": pad for axis, pad in pads.items()},
        "LAYOUTS": problem.layouts,
        "BLOCKS": layout.shape(problem)[1],
        "TILES": len(tiling),
        "HEIGHT": tiling.height,
        "WIDTH": tiling.width,
        "ROWS": rows,
        "COLS": cols,
        "DEPTH": depth,
        "SPAN": span,
        "SWAP": rows < 64 <= cols,
    }
    w = triton_operands.weight(program, problem, tiling, pads["M"], rows)
    i = triton_operands.input_(program, problem, tiling, transpose=bool(choice["transpose"]))
    tables |= w.tables
    for name, operand in (("W", w), ("I", i)):
        constants |= {f"{name}_{key}": value for key, value in operand.strides.items()}
    shares = -(-tiling.height * pads["M"] // rows) * -(-tiling.width * pads["N"] // (span * cols))
    tensors = {"W": problem.dtype, "I": problem.dtype, "O": problem.output_dtype}
    recipe = Recipe(
        "product",
        (problem.repeats * len(tiling) * shares, 1, 1),
        {**tensors, **dict.fromkeys(tables, "int32")},
        constants=constants,
        options=options_of(dict(choice)),
    )
    args = {"W": w.buffer, "I": i.buffer}
    program.add(MAIN, source_of("masked_matmul/triton"), tables=tables, args=args, recipe=recipe)
    return planner.plan(problem, tiling, program.tables, split_ms), program, dict(choice)
