"""Chooses the attention kernel's parameters, and writes its launch."""

from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Params, Space, power_of_two
from orchestrator.kernels.common.triton_recipe import Recipe, options_of, shared_limit, source_of
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import balance
from orchestrator.planning.attention import plan_attention
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device

_LARGEST_HEAD = 256
_SIDES = 16, 32, 64, 128
# Rows, keys and warps.
_SHORT = {(128, 64, 8), (128, 64, 4), (64, 128, 4), (64, 64, 4), (64, 32, 4)}
_SHORT |= {(32, 32, 2), (16, 32, 1), (16, 16, 1)}


def unsupported(problem: Problem) -> str | None:
    if problem.sizes["k"] > _LARGEST_HEAD:
        return f"Triton's attention takes heads of up to {_LARGEST_HEAD} values"
    return None


def space(problem: Problem, device: Device, planner: Tiles) -> Space:
    def allows(config: dict[str, int]) -> bool:
        rows, step, threads = config["tile_rows"], config["tile_cols"], 32 * config["num_warps"]
        registers = rows * (step + _padded_dim(problem)) // threads
        return 16 <= registers <= 192 and _fits(problem, device, config)

    tallest = max(16, power_of_two(problem.sizes["m"]))
    axes = {
        "tile_rows": [rows for rows in _SIDES if rows <= tallest],
        "tile_cols": _SIDES,
        "num_warps": (1, 2, 4, 8),
        "num_stages": (1, 2, 3, 4),
    }
    return Space(axes, allows)


def shortlist(problem: Problem, device: Device, planner: Tiles) -> list[Params]:
    return [
        config
        for config in space(problem, device, planner)
        if (config["tile_rows"], config["tile_cols"], config["num_warps"]) in _SHORT
        and config["num_stages"] == (2 if config["tile_cols"] == 128 else 3)
    ]


def write(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    op = problem.op
    assert isinstance(op, Attention)
    tiler = Tiler(planner.work(problem))
    choice = _choose(problem, device, planner, tiler, {k: int(v) for k, v in params.items()})
    attention = plan_attention(problem, planner, tiler, choice["tile_rows"], choice["tile_cols"])
    tables = attention.tables(balance.for_queue(attention.steps))
    recipe = Recipe(
        "attention",
        (problem.repeats * len(attention.jobs), 1, 1),
        dict.fromkeys("QKVO", problem.dtype) | dict.fromkeys(tables, "int32"),
        constants={
            "JOBS": len(attention.jobs),
            "LAYOUTS": problem.layouts,
            "GROUP": op.group,
            "Q_LEN": op.q_len,
            "KV_LEN": op.kv_len,
            "DIM": op.head_dim,
            "PADDED_DIM": _padded_dim(problem),
            "BLOCK": op.block_n,
            "ROWS": choice["tile_rows"],
            "STEP": choice["tile_cols"],
            "GRAIN": attention.grain,
            "MASKED": len(attention.bits) > 1,
        },
        options=options_of(choice),
    )
    plan = attention.plan(problem, planner, tables)
    return one_kernel(plan, source_of("attention/triton"), choice, recipe)


def _choose(
    problem: Problem, device: Device, planner: Tiles, tiler: Tiler, given: dict[str, int]
) -> dict[str, int]:
    """The constants here were fitted on an H100."""
    bm, bn, _ = tiler.work.block

    def cost(rows: int) -> float:
        """A step loads its keys whatever the rows, which costs as much as 32 of them do."""
        tiling = tiler.tiling(*planner.shape(tiler.work, rows, bn))
        bands = -(-min(tiling.height * bm, problem.sizes["m"]) // rows)
        return float(tiling.widths.sum()) * bands * (rows + 32)

    rows = given.get("tile_rows") or min((64, 32, 16), key=cost)
    wide = problem.dtype == "float32" or problem.sizes["k"] > 128
    choice = {
        "tile_rows": rows,
        "tile_cols": 64 if rows >= 64 and not wide else 32,
        "num_warps": min(8, rows // (8 if wide else 16)),
        "num_stages": 3,
    } | given
    while choice["num_stages"] > given.get("num_stages", 1) and not _fits(problem, device, choice):
        choice["num_stages"] -= 1
    return choice


def _padded_dim(problem: Problem) -> int:
    return max(16, power_of_two(problem.sizes["k"]))


def _fits(problem: Problem, device: Device, config: dict[str, int]) -> bool:
    lines = config["tile_rows"] + 2 * config["num_stages"] * config["tile_cols"]
    return lines * _padded_dim(problem) * ITEM_BYTES[problem.dtype] <= shared_limit(device.arch)
