"""The masked product in Triton: a copy of each operand that needs one, then the tiles.

Where tiles skip blocks of K, a copy with K as its slow axis lets them read whole cache lines.
The heuristic's constants come from an H100.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from orchestrator.kernels.common.program import MAIN, Program, Written
from orchestrator.kernels.common.space import Choice, Params, Space, Value, power_of_two
from orchestrator.kernels.common.triton_recipe import Recipe, options_of, shared_limit, source_of
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import balance, copies
from orchestrator.planning.planners import Layout, Tables, Tiles
from orchestrator.planning.tiles import Tiler, Tiling, Work
from orchestrator.util.devices import Device


def write(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    program, tiler = Program(), Tiler(planner.work(problem))
    choice = choose(problem, device, planner, tiler, {k: int(v) for k, v in params.items()})
    tiling = cut(planner, tiler, choice)
    tiling = tiling.ordered(balance.for_queue(tiling.widths * tiling.depths))
    tables = tiling.tables() | {"rows": tiling.rows, "cols": tiling.cols}  # With their -1.
    layout = planner.layout(problem)
    split_ms = tiler.elapsed_ms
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
        options=options_of(choice),
    )
    args = {"W": w.buffer, "I": i.buffer}
    program.add(MAIN, source_of("masked_matmul/triton"), tables=tables, args=args, recipe=recipe)
    return planner.plan(problem, tiling, program.tables, split_ms), program, dict(choice)


_COPIED_AT_ONCE = 4096


@dataclass(frozen=True)
class _Strided:
    buffer: str
    strides: dict[str, int]  # Its matrices, and the distances between them, rows and ks.
    tables: Tables = field(default_factory=dict)  # For the product kernel.


def weight(program: Program, problem: Problem, tiling: Tiling, pad: int, rows: int) -> _Strided:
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
    return _Strided(packed.buffer, packed.strides, {"panels": panels.astype(np.int32)})


def input_(program: Program, problem: Problem, tiling: Tiling, transpose: bool) -> _Strided:
    mask = copies.mask_to_apply(problem, tiling, "I")
    return _whole(program, problem, "I", mask, transpose and tiling.work.skips_k)


def _whole(
    program: Program, problem: Problem, name: str, mask: Mask | None, transpose: bool
) -> _Strided:
    *stack, lines, k = problem.op.input_shapes()[name]
    count = max(math.prod(stack), mask.heads if mask else 1)
    order = {"ROW": 1, "STEP": lines} if transpose else {"ROW": k, "STEP": 1}
    if not mask and not transpose:
        return _Strided(name, order | {"COUNT": count, "SIZE": lines * k})
    return _copy(program, problem, name, mask, count, order | {"PANELS": 1, "LANES": lines}, {})


def _copy(
    program: Program,
    problem: Problem,
    name: str,
    mask: Mask | None,
    count: int,
    shape: dict[str, int],
    tables: Tables,
) -> _Strided:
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
    source = source_of("masked_matmul/triton_copy")
    program.add(f"copy_{name}", source, None, tables, args, once, recipe)
    strides = {"COUNT": count, "SIZE": size, "ROW": shape["ROW"], "STEP": shape["STEP"]}
    return _Strided(target, strides)


_SHALLOW = 128  # Up to this K, a program keeps its rows of W while it visits along a tile.
_SHORTEST_RUN = 64  # Bytes. Gathering shorter runs along K halves what L2 delivers.
# In multiplications: loading an element, the same in short runs, and transposing one.
_LOAD, _NARROW_LOAD, _COPY = 160, 260, 1200
_PARAMETERS = "tile_rows", "tile_cols", "tile_depth", "span", "transpose", "num_warps", "num_stages"


def space(problem: Problem, device: Device, planner: Tiles) -> Space:
    work = planner.work(problem)
    shallow = _is_shallow(problem, work)

    def allows(config: Choice) -> bool:
        outputs = config["tile_rows"] * config["tile_cols"] // (32 * config["num_warps"])
        idle_stages = shallow and config["span"] == 1 and config["num_stages"] > 1
        most = 64 if problem.dtype == "float32" else 128
        return 16 <= outputs <= most and not idle_stages and _fits(problem, work, device, config)

    def sides(axis: str, most: int) -> list[int]:
        largest = max(32, min(most, power_of_two(problem.sizes[axis])))
        return [side for side in (16, 32, 64, 128, 256) if side <= largest]

    axes = {
        "tile_rows": sides("m", 128),
        "tile_cols": sides("n", 128 if shallow else 256)[1:],
        "tile_depth": [_whole_depth(problem)] if shallow else [32, 64, 128],
        "span": [1, 4, 16] if shallow else [1],
        "transpose": [0, 1] if _is_narrow(problem, work) else [0],
        "num_warps": [1, 2, 4, 8],
        "num_stages": [1, 3, 5] if shallow else [3, 5, 7] if work.skips_k else [2, 3, 4],
    }
    return Space(axes, allows)


def shortlist(problem: Problem, device: Device, planner: Tiles) -> list[Params]:
    work = planner.work(problem)
    shapes = _shapes(problem, work)
    if _is_shallow(problem, work):
        shapes += [{"tile_rows": 128, "tile_cols": 64}, {"tile_rows": 64, "tile_cols": 128}]
    return [dict(shape) for shape in shapes]


def choose(problem: Problem, device: Device, planner: Tiles, tiler: Tiler, given: Choice) -> Choice:
    work = tiler.work

    def time(choice: Choice) -> float:
        """In multiplications of one multiprocessor. Starting and storing count as 128 of k."""
        rows, cols = choice["tile_rows"], choice["tile_cols"]
        tiling, (bm, bn, bk) = cut(planner, tiler, choice), work.block
        bands = -(-tiling.height * padded_block(bm, rows) // rows)
        steps = -(-tiling.widths * padded_block(bn, cols) // cols)
        gathered = _is_narrow(problem, work) and not choice["transpose"]
        loads = _LOAD * rows + (_NARROW_LOAD if gathered else _LOAD) * cols
        each = (tiling.depths * float(bk) + 128) * (rows * cols + loads)
        copy = _COPY * choice["transpose"] * math.prod(problem.op.input_shapes()["I"])
        busy = problem.repeats * bands * (steps @ each) + copy
        return float(busy / device.units + each.max(initial=0))

    choices = (_completed(problem, work, device, shape | given) for shape in _shapes(problem, work))
    options = list({tuple(choice.values()): choice for choice in choices}.values())
    return min(options, key=time) if len(options) > 1 else options[0]


def _shapes(problem: Problem, work: Work) -> list[Choice]:
    """What the heuristic chooses from. Tiles lower than a block skip no more."""
    if _is_shallow(problem, work):
        sides = [(64, 64), (32, 32), (16, 32)]
    elif problem.dtype == "float32" or problem.sizes["n"] <= 64:
        sides = [(64, 64), (32, 64), (16, 64)]
    else:
        sides = [*itertools.product((128, 64, 32, 16), (256, 128)), (64, 64)]
    return [
        {"tile_rows": rows, "tile_cols": cols, "transpose": transpose}
        for rows, cols in sides
        for transpose in range(1 + (_is_narrow(problem, work) and rows * cols <= 64 * 256))
        if rows >= min(64, work.block[0])
    ]


def _completed(problem: Problem, work: Work, device: Device, given: Choice) -> Choice:
    rows, cols = given["tile_rows"], given["tile_cols"]
    if _is_shallow(problem, work):
        depth, span, warps = _whole_depth(problem), 4 if rows > 16 else 16, rows * cols // 1024
        warps, stages = max(1, min(4, warps)), 1 if rows >= 64 or given.get("span") == 1 else 3
    else:
        depth, span = 32 if given["transpose"] or work.block[2] == 32 else 64, 1
        outputs = 32 if problem.dtype == "float32" else 128  # Of one thread.
        warps = max(4, min(8, rows * cols // (32 * outputs)))
        stages = 7 if given["transpose"] else 5 if work.skips_k else 3
    values = rows, cols, depth, span, given["transpose"], warps, stages
    choice = dict(zip(_PARAMETERS, values, strict=True)) | given
    fewest = given.get("num_stages", 1)
    while choice["num_stages"] > fewest and not _fits(problem, work, device, choice):
        choice["num_stages"] -= 1
    return choice


def cut(planner: Tiles, tiler: Tiler, choice: Choice) -> Tiling:
    """A tile has as many padded blocks as fill one program's share."""
    (bm, bn, _), rows, cols = tiler.work.block, choice["tile_rows"], choice["tile_cols"]
    height = rows // padded_block(bm, rows)
    width = choice["span"] * cols // padded_block(bn, cols)
    return tiler.tiling(*planner.shape(tiler.work, height * bm, width * bn))


def padded_block(block: int, side: int) -> int:
    """The smallest size for a block that divides `side`, a power of two, or is a multiple of it."""
    return power_of_two(block) if block <= side else -(-block // side) * side


def _is_shallow(problem: Problem, work: Work) -> bool:
    return not work.skips_k and problem.sizes["k"] <= _SHALLOW


def _is_narrow(problem: Problem, work: Work) -> bool:
    return work.skips_k and work.block[2] * ITEM_BYTES[problem.dtype] < _SHORTEST_RUN


def _whole_depth(problem: Problem) -> int:
    return max(16, power_of_two(problem.sizes["k"]))


def _fits(problem: Problem, work: Work, device: Device, config: Choice) -> bool:
    """Where addresses come from a table, Triton spends half of the stages on reading that."""
    stages = (config["num_stages"] + 1) // 2 if work.skips_k else config["num_stages"]
    stage = (config["tile_rows"] + config["tile_cols"]) * config["tile_depth"]
    return stages * stage * ITEM_BYTES[problem.dtype] <= shared_limit(device.arch)
