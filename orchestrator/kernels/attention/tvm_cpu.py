"""Attention on a CPU."""

import sys

from orchestrator.kernels.attention import tvm_cpu_kernel, writing
from orchestrator.kernels.attention.arguments import parameters
from orchestrator.kernels.attention.call import Variant
from orchestrator.kernels.common.dtypes import not_on_a_cpu
from orchestrator.kernels.common.program import Kernel, Written
from orchestrator.kernels.common.simd import registers, vector_lanes
from orchestrator.kernels.common.space import Params, Space
from orchestrator.kernels.common.tvm_recipe import recipe_for_any_size
from orchestrator.kernels.common.vectors import TileShape
from orchestrator.ops.base import Problem
from orchestrator.planning import balance
from orchestrator.planning.attention import JobShape
from orchestrator.planning.planners import Planner, Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device

_LARGEST_HEAD = 512  # A job's queries and outputs lie on its thread's stack.


def unsupported(problem: Problem, device: Device) -> str | None:
    if reason := not_on_a_cpu(problem, device):
        return reason
    if problem.sizes["k"] > _LARGEST_HEAD:
        return f"TVM's attention takes heads of up to {_LARGEST_HEAD} values"
    return None


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    def allows(config: dict[str, int]) -> bool:
        return 4 <= config["reg_rows"] * config["reg_strips"] <= registers(device) - 4

    axes = {"reg_rows": (2, 4, 8, 16), "reg_strips": (1, 2, 4), "tile_cols": (16, 32, 64)}
    return Space(axes, allows)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    return [{"tile_cols": 16}, {"tile_cols": 64}, {"reg_strips": 1}, {"reg_strips": 2}]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    return writing.write(sys.modules[__name__], problem, device, planner, params)


def suggest(problem: Problem, device: Device, planner: Tiles, tiler: Tiler) -> Params:
    """A job has a vector of queries or more, and where it can no more than one block's."""
    queries = min(problem.block["m"], problem.sizes["m"])
    return {"reg_strips": 2 if queries > vector_lanes(device) else 1}


def variant(dtype: str, head_dim: int, run: int, device: Device, params: Params) -> Variant:
    lanes = vector_lanes(device)
    strips = int(params.get("reg_strips", 2 if lanes < 16 else 1))
    choice = {"reg_rows": registers(device) // 2 // strips, "reg_strips": strips, "tile_cols": 32}
    choice |= {name: int(value) for name, value in params.items()}
    tile = TileShape(choice["reg_rows"], strips, lanes)
    shape = JobShape(tile.width, choice["tile_cols"], run)
    constants = {"head_dim": head_dim, "tile": tile, "shape": shape}
    recipe = recipe_for_any_size(
        tvm_cpu_kernel.attention, "attention", parameters(dtype), **constants
    )
    return Variant(
        dict(choice),
        shape,
        Kernel(recipe.source, dict(choice), {}, recipe),
        order=lambda steps: balance.for_shares(steps + 1, device.units),
        by_query=True,
    )
