"""Attention on a CPU."""

from orchestrator.kernels.attention import tvm_cpu_kernel
from orchestrator.kernels.attention.tvm_sizes import sizes_of
from orchestrator.kernels.common.dtypes import not_on_a_cpu
from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.simd import registers, vector_lanes
from orchestrator.kernels.common.space import Params, Space
from orchestrator.kernels.common.tvm_recipe import operands_of, recipe_for
from orchestrator.kernels.common.vectors import TileShape
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Problem
from orchestrator.planning import balance
from orchestrator.planning.attention import plan_attention
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device

_LARGEST_HEAD = 512  # A job's queries and outputs lie on its thread's stack.


def unsupported(problem: Problem, device: Device) -> str | None:
    if reason := not_on_a_cpu(problem, device):
        return reason
    if problem.sizes["k"] > _LARGEST_HEAD:
        return f"TVM's attention takes heads of up to {_LARGEST_HEAD} values"
    return None


def space(problem: Problem, device: Device, planner: Tiles) -> Space:
    def allows(config: dict[str, int]) -> bool:
        return 4 <= config["reg_rows"] * config["reg_strips"] <= registers(device) - 4

    axes = {"reg_rows": (2, 4, 8, 16), "reg_strips": (1, 2, 4), "tile_cols": (16, 32, 64)}
    return Space(axes, allows)


def shortlist(problem: Problem, device: Device, planner: Tiles) -> list[Params]:
    return [{"tile_cols": 16}, {"tile_cols": 64}, {"reg_strips": 1}, {"reg_strips": 2}]


def write(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    op, lanes = problem.op, vector_lanes(device)
    assert isinstance(op, Attention)
    # A job has a vector of queries or more, and no more than one block's where that is a choice.
    strips = int(params.get("reg_strips", 2 if min(op.block_m, op.q_len) > lanes else 1))
    choice = {"reg_rows": registers(device) // 2 // strips, "reg_strips": strips, "tile_cols": 32}
    choice |= {name: int(value) for name, value in params.items()}
    tiler = Tiler(planner.work(problem))
    attention = plan_attention(
        problem, planner, tiler, strips * lanes, choice["tile_cols"], by_query=True
    )
    tables = attention.tables(balance.for_shares(attention.steps + 1, device.units))
    recipe = recipe_for(
        tvm_cpu_kernel.attention,
        op.name,
        operands_of(problem),
        tables,
        sizes=sizes_of(problem),
        tile=TileShape(choice["reg_rows"], strips, lanes),
        tile_cols=choice["tile_cols"],
    )
    return one_kernel(attention.plan(problem, planner, tables), recipe.source, choice, recipe)
