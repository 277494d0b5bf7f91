"""The launches of a masked product: a copy of each operand that needs one, then the tiles."""

import math
import time

from orchestrator.backends.base import Params, Value
from orchestrator.backends.program import MAIN, Program
from orchestrator.backends.triton.product_choice import choose, cut, padded_block, shortlist, space
from orchestrator.backends.triton.recipe import Recipe, options_of, power_of_two, source_of
from orchestrator.devices import Device
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import balance, copies
from orchestrator.planning.base import Layout, Plan
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import Tiler, Tiling

__all__ = ["shortlist", "space", "unsupported", "write"]

_COPIED_AT_ONCE = 4096


def unsupported(problem: Problem) -> str | None:
    return None


def write(
    problem: Problem, device: Device, planner: Tiles, params: Params
) -> tuple[Plan, Program, Params]:
    started, program = time.perf_counter(), Program()
    tiler = Tiler(planner.work(problem))
    choice = choose(problem, device, planner, tiler, {k: int(v) for k, v in params.items()})
    tiling = cut(planner, tiler, choice)
    tiling = tiling.ordered(balance.for_queue(tiling.widths * tiling.depths))
    tables, layout = (
        tiling.tables() | {"rows": tiling.rows, "cols": tiling.cols},
        planner.layout(problem),
    )
    split_ms = (time.perf_counter() - started) * 1e3
    if not len(tiling):
        program.add(MAIN, source_of("product"), recipe=Recipe("nothing", (1, 1, 1)))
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
        "SWAP": choice.get("swap", rows < 64 <= cols),
        "SCALAR": choice.get("scalar", 1),
    }
    buffers = {}
    for name in "WI":
        repack = name in problem.op.static_operands or (name == "I" and choice["repack"])
        buffers[name], strides = _operand(program, problem, tiling, name, bool(repack))
        constants |= {f"{name}_{key}": value for key, value in strides.items()}
    shares = -(-tiling.height * pads["M"] // rows) * -(-tiling.width * pads["N"] // (span * cols))
    tensors = {"W": problem.dtype, "I": problem.dtype, "O": problem.output_dtype}
    recipe = Recipe(
        "product",
        (problem.repeats * len(tiling) * shares, 1, 1),
        {**tensors, **dict.fromkeys(tables, "int32")},
        constants=constants,
        options=options_of(dict(choice)),
    )
    program.add(MAIN, source_of("product"), tables=tables, args=buffers, recipe=recipe)
    return planner.plan(problem, tiling, program.tables, split_ms), program, dict(choice)


def _operand(
    program: Program, problem: Problem, tiling: Tiling, name: str, repack: bool
) -> tuple[str, dict[str, int]]:
    """The buffer that the tiles read, and its strides.

    Repacking stores each block of K by itself, so that gathering a narrow one reads whole lines
    of the cache.
    """
    *stack, lines, k = problem.op.input_shapes()[name]
    mask, bk = copies.mask_to_apply(problem, tiling, name), problem.block["k"]
    count = max(math.prod(stack), mask.heads if mask else 1)
    strides = {"SIZE": lines * k, "ROW": k, "BLOCK": bk}
    if repack := repack and tiling.work.skips_k:
        strides = {"SIZE": lines * copies.padded(k, bk), "ROW": bk, "BLOCK": lines * bk}
    if not mask and not repack:
        return name, strides | {"COUNT": count}
    tables, cols = copies.bitmaps(mask) if mask else {}, min(128, power_of_two(k))
    rows = _COPIED_AT_ONCE // cols
    recipe = Recipe(
        "copy",
        (count * -(-lines // rows) * -(-k // cols), 1, 1),
        {"source": problem.dtype, "target": problem.dtype} | dict.fromkeys(tables, "int32"),
        constants={
            **strides,
            "SOURCES": math.prod(stack),
            "LAYOUTS": mask.heads if mask else 1,
            "LINES": lines,
            "K": k,
            "SIDE": problem.block["m" if name == "W" else "n"],
            "BK": bk,
            "ROWS": rows,
            "COLS": cols,
        },
    )
    target = f"{name}_copy"
    program.reserve(target, count * strides["SIZE"], ITEM_BYTES[problem.dtype], [])
    args, once = {"source": name, "target": target}, name in problem.op.static_operands
    program.add(f"copy_{name}", source_of("copy"), None, tables, args, once, recipe)
    return target, strides | {"COUNT": count}
