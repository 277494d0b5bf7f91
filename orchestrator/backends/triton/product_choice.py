"""The product kernel's search space, short list and heuristic. The constants come from an H100."""

from orchestrator.backends.base import Params, Space
from orchestrator.backends.triton.recipe import power_of_two, shared_limit
from orchestrator.devices import Device
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import Tiler, Tiling
from orchestrator.planning.work import Work

Choice = dict[str, int]

_SHALLOW = 128  # Up to this K, a program keeps its rows of W while it walks along a tile.
_SHALLOW_SHAPES = [(64, 64), (32, 32), (16, 32)]
_SHORTEST_RUN = 64  # Bytes. Gathering shorter runs along K halves what L2 delivers.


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
    if _is_shallow(problem, work):
        return [
            {"tile_rows": r, "tile_cols": c} for r, c in (*_SHALLOW_SHAPES, (128, 64), (64, 128))
        ]
    return [
        {"tile_rows": rows, "tile_cols": cols, "transpose": transpose}
        for rows, cols in _deep_shapes(problem)
        for transpose in range(1 + _is_narrow(problem, work))
    ]


def choose(problem: Problem, device: Device, planner: Tiles, tiler: Tiler, given: Choice) -> Choice:
    work = tiler.work
    shallow = _is_shallow(problem, work)

    def completed(shape: tuple[int, int]) -> Choice:
        rows, cols = given.get("tile_rows", shape[0]), given.get("tile_cols", shape[1])
        outputs = 32 if shallow or problem.dtype == "float32" else 128  # Of one thread.
        warps = rows * cols // (32 * outputs)
        choice = {
            "tile_rows": rows,
            "tile_cols": cols,
            "tile_depth": _whole_depth(problem) if shallow else 32 if work.block[2] == 32 else 64,
            "span": 1 if not shallow else 4 if rows > 16 else 16,
            "transpose": int(_is_narrow(problem, work)),
            "num_warps": max(1, min(4, warps)) if shallow else max(4, min(8, warps)),
            "num_stages": 5 if work.skips_k else 1 if shallow and rows >= 64 else 3,
        } | given
        if shallow and choice["span"] == 1 and "num_stages" not in given:
            choice["num_stages"] = 1
        while "num_stages" not in given and choice["num_stages"] > 1:
            if _fits(problem, work, device, choice):
                break
            choice["num_stages"] -= 1
        return choice

    def time(choice: Choice) -> float:
        """Loading a line costs as much as so many multiplications."""
        rows, cols = choice["tile_rows"], choice["tile_cols"]
        tiling, (bm, bn, bk) = cut(planner, tiler, choice), work.block
        bands = -(-tiling.height * padded_block(bm, rows) // rows)
        steps = -(-tiling.widths * padded_block(bn, cols) // cols)
        each = (tiling.depths * float(bk) + 128) * (rows * cols + 160 * (rows + cols))
        return float(problem.repeats * bands * (steps @ each) / device.units + each.max(initial=0))

    shapes = _SHALLOW_SHAPES if shallow else _deep_shapes(problem)
    options = list({tuple(c.values()): c for c in map(completed, shapes)}.values())
    return min(options, key=time) if len(options) > 1 else options[0]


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


def _deep_shapes(problem: Problem) -> list[tuple[int, int]]:
    small = [(64, 64), (32, 64), (16, 64)]
    if problem.dtype == "float32" or problem.sizes["n"] <= 64:
        return small
    return [(rows, cols) for rows in (128, 64, 32, 16) for cols in (256, 128)] + small[:1]


def _whole_depth(problem: Problem) -> int:
    return max(16, power_of_two(problem.sizes["k"]))


def _fits(problem: Problem, work: Work, device: Device, config: Choice) -> bool:
    """Where addresses come from a table, Triton spends half of the stages on reading that."""
    stages = (config["num_stages"] + 1) // 2 if work.skips_k else config["num_stages"]
    stage = (config["tile_rows"] + config["tile_cols"]) * config["tile_depth"]
    return stages * stage * ITEM_BYTES[problem.dtype] <= shared_limit(device.arch)
