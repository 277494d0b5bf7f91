"""Chooses the tiles of the dense product on Hopper. The constants here were fitted on an H100."""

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

_TILES = (128, 256), (128, 128), (64, 256), (64, 128), (128, 64), (64, 64)


def suits(problem: Problem, device: Device) -> bool:
    """TMA takes rows that are multiples of 16 bytes."""
    shapes = (operand.shape for operand in problem.operands.values())
    return (
        isinstance(problem.op, Matmul)
        and hopper.multiplies(device, problem.dtype)
        and all(shape[-1] % 8 == 0 for shape in shapes)
    )


def space() -> Space:
    def allows(config: Choice) -> bool:
        return config["tile_cols"] >= 64 * config["cluster"] and _resident(config) > 0

    tiles = {"tile_rows": (64, 128), "tile_cols": (64, 128, 256)}
    return Space(tiles | {"cluster": (1, 2), "stages": (2, 3, 4, 6, 8)}, allows)


def shortlist() -> list[Params]:
    return []


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    choice = {"tile_rows": 128, "tile_cols": 256, "cluster": 2, "stages": 4}
    choice |= {name: int(value) for name, value in params.items()}
    a, b = factors_of(problem)
    assert isinstance(b, Matrices)
    resident = _resident(choice)
    clusters = min(_jobs(problem, choice), max(1, resident * device.units // choice["cluster"]))
    matrices = problem.op.output_shape()[0]
    config = Config(a, b, matrices, **choice, clusters=clusters, min_blocks=resident)
    recipe = recipe_for(matmul, problem.op.name, operands_of(problem), {}, c=config)
    return one_kernel(planner, recipe.source, choice, recipe)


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
