"""Chooses the tiles of the dense product on Hopper."""

from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Choice, Params, Space, ceil_div
from orchestrator.kernels.common.tvm_recipe import operands_of, recipe_for
from orchestrator.kernels.gemm.tvm_factors import Matrices, factors_of
from orchestrator.kernels.gemm.tvm_hopper_kernel import PANEL, Config, matmul
from orchestrator.ops.base import Problem
from orchestrator.ops.gemm import Matmul
from orchestrator.planning.planners import Planner
from orchestrator.util.devices import Device

# The nanoseconds of one step of each tile, measured on an H200. Those with 192 columns are
# interpolated, and 128 x 64 is taken to cost what 64 x 128 does.
_STEP_NS = {(128, 256): 680, (128, 192): 520, (128, 128): 355, (128, 64): 220}
_STEP_NS |= {(64, 256): 370, (64, 192): 295, (64, 128): 220, (64, 64): 165}
_STAGES = 3, 4, 6, 8
_DEEP = 2048  # From this K on, sharing B pays for a cluster's start.


def suits(problem: Problem, device: Device) -> bool:
    """TMA takes rows that are multiples of 16 bytes, and pays if an operand fills a panel."""
    return (
        isinstance(problem.op, Matmul)
        and hopper.multiplies(device, problem.dtype)
        and all(operand.shape[-1] % 8 == 0 for operand in problem.operands.values())
        and sum(problem.sizes[axis] >= 64 for axis in "mnk") >= 2
    )


def space() -> Space:
    def allows(config: Choice) -> bool:
        return config["tile_cols"] % (64 * config["cluster"]) == 0 and _resident(config) > 0

    tiles = {"tile_rows": (64, 128), "tile_cols": (64, 128, 192, 256)}
    return Space(tiles | {"cluster": (1, 2), "stages": _STAGES}, allows)


def shortlist() -> list[Params]:
    """Each tile, the largest with and without a cluster, and small ones in two blocks at once."""
    tiles: list[Params] = [{"tile_rows": r, "tile_cols": c, "cluster": 1} for r, c in _STEP_NS]
    small: list[Params] = [{"tile_rows": 64, "tile_cols": c, "stages": 4} for c in (64, 128)]
    return [*tiles, tiles[0] | {"cluster": 2}, *small]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    choice = _choose(problem, device, {name: int(value) for name, value in params.items()})
    a, b = factors_of(problem)
    assert isinstance(b, Matrices)
    resident = _resident(choice)
    clusters = min(_jobs(problem, choice), max(1, resident * device.units // choice["cluster"]))
    matrices = problem.op.output_shape()[0]
    config = Config(a, b, matrices, **choice, clusters=clusters, min_blocks=resident)
    recipe = recipe_for(matmul, problem.op.name, operands_of(problem), {}, c=config)
    return one_kernel(planner, recipe.source, choice, recipe)


def _choose(problem: Problem, device: Device, given: Choice) -> Choice:
    """The tile whose last wave ends soonest, with as many stages as fit."""
    m, k = problem.sizes["m"], problem.sizes["k"]

    def waves(choice: Choice) -> int:
        return ceil_div(_jobs(problem, choice) * choice["cluster"], device.units)

    def time(choice: Choice) -> int:
        return waves(choice) * _STEP_NS[choice["tile_rows"], choice["tile_cols"]]

    tiles = ({"tile_rows": r, "tile_cols": c, "cluster": 1} | given for r, c in _STEP_NS)
    choice = min(tiles, key=time)
    is_largest = (choice["tile_rows"], choice["tile_cols"]) == (128, 256)
    if is_largest and k >= _DEEP and waves(choice) > 1 and ceil_div(m, 128) % 2 == 0:
        choice["cluster"] = 2
    stages = max(count for count in _STAGES if _resident(choice | {"stages": count}))
    return choice | {"stages": stages} | given


def _jobs(problem: Problem, choice: Choice) -> int:
    """A job is a tile for each thread block of a cluster."""
    matrices, m, n = problem.op.output_shape()
    rows = choice["tile_rows"] * choice["cluster"]
    return matrices * ceil_div(m, rows) * ceil_div(n, choice["tile_cols"])


def _resident(choice: Choice) -> int:
    """How many thread blocks a multiprocessor holds."""
    consumers, panels = choice["tile_rows"] // 64, choice["tile_cols"] // 64
    shared = 16 * (PANEL * (choice["stages"] * (consumers + panels) + 2 * consumers) + 16)
    registers = 128 * (consumers + 1) * (32 * panels + 32)
    return min(hopper.SHARED_BYTES // (shared + 1024), hopper.REGISTERS // registers)
