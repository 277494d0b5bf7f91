"""The launches of a masked product: a copy of each operand that needs one, then the tiles.

Where tiles skip blocks of K, a copy with K as its slow axis lets them read whole cache lines.
"""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from orchestrator.kernels.common.program import MAIN, Program, Written
from orchestrator.kernels.common.space import Params, Value
from orchestrator.kernels.common.triton_recipe import Recipe, options_of, power_of_two, source_of
from orchestrator.kernels.masked_matmul.schedule_triton import (
    choose,
    cut,
    padded_block,
    shortlist,
    space,
)
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import balance, copies
from orchestrator.planning.planners import Layout, Tables, Tiles
from orchestrator.planning.tiles import Tiler, Tiling
from orchestrator.util.devices import Device

__all__ = ["shortlist", "space", "write"]


def write(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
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
    w = weight(program, problem, tiling, pads["M"], rows)
    i = input_(program, problem, tiling, transpose=bool(choice["transpose"]))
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


_COPIED_AT_ONCE = 4096


@dataclass(frozen=True)
class Operand:
    buffer: str
    strides: dict[str, int]  # Its matrices, and the distances between them, rows and ks.
    tables: Tables = field(default_factory=dict)  # For the product kernel.


def weight(program: Program, problem: Problem, tiling: Tiling, pad: int, rows: int) -> Operand:
    """Tiles of the same rows share a panel, where a copy is needed or costs nothing."""
    mask = copies.mask_to_apply(problem, tiling, "W")
    if not (tiling.work.skips_k and (mask or "W" in problem.op.static_operands)):
        return _whole(program, problem, "W", mask, transpose=False)
    keys = tiling.layouts.astype(np.int64) * problem.grid("m") + tiling.rows[:, 0]
    _, firsts, panels = np.unique(keys, return_index=True, return_inverse=True)
    lanes = copies.padded(tiling.height * pad, rows)
    count = 1 if len(problem.op.input_shapes()["W"]) == 2 else problem.repeats
    shape = {"PANELS": len(firsts), "LANES": lanes, "HEIGHT": tiling.height, "PAD": pad}
    members = {"members": tiling.rows[firsts], "owners": tiling.layouts[firsts]}
    packed = _copy(program, problem, "W", mask, count, shape | {"ROW": 1, "STEP": lanes}, members)
    return Operand(packed.buffer, packed.strides, {"panels": panels.astype(np.int32)})


def input_(program: Program, problem: Problem, tiling: Tiling, transpose: bool) -> Operand:
    mask = copies.mask_to_apply(problem, tiling, "I")
    return _whole(program, problem, "I", mask, transpose and tiling.work.skips_k)


def _whole(
    program: Program, problem: Problem, name: str, mask: Mask | None, transpose: bool
) -> Operand:
    *stack, lines, k = problem.op.input_shapes()[name]
    count = max(math.prod(stack), mask.heads if mask else 1)
    order = {"ROW": 1, "STEP": lines} if transpose else {"ROW": k, "STEP": 1}
    if not mask and not transpose:
        return Operand(name, order | {"COUNT": count, "SIZE": lines * k})
    return _copy(program, problem, name, mask, count, order | {"PANELS": 1, "LANES": lines}, {})


def _copy(
    program: Program,
    problem: Problem,
    name: str,
    mask: Mask | None,
    count: int,
    shape: dict[str, int],
    tables: Tables,
) -> Operand:
    """Add the step that makes `count` matrices of the given shape."""
    *stack, lines, k = problem.op.input_shapes()[name]
    tables = tables | (copies.bitmaps(mask) if mask else {})
    cols = min(64, power_of_two(k))
    rows = min(_COPIED_AT_ONCE // cols, power_of_two(shape["LANES"]))
    recipe = Recipe(
        "copy",
        (count * shape["PANELS"] * -(-shape["LANES"] // rows) * -(-k // cols), 1, 1),
        {"source": problem.dtype, "target": problem.dtype, **dict.fromkeys(tables, "int32")},
        constants={
            **shape,
            "SOURCES": math.prod(stack),
            "LAYOUTS": problem.layouts,
            "OWN_LAYOUTS": mask.heads if mask else 1,
            "LINES": lines,
            "K": k,
            "SIDE": problem.block["m" if name == "W" else "n"],
            "BK": problem.block["k"],
            "ROWS": rows,
            "COLS": cols,
        },
    )
    target, size = f"{name}_copy", shape["PANELS"] * shape["LANES"] * k
    program.reserve(target, count * size, ITEM_BYTES[problem.dtype], [])
    args, once = {"source": name, "target": target}, name in problem.op.static_operands
    program.add(
        f"copy_{name}", source_of("masked_matmul/triton_copy"), None, tables, args, once, recipe
    )
    return Operand(
        target, {"COUNT": count, "SIZE": size, "ROW": shape["ROW"], "STEP": shape["STEP"]}
    )
