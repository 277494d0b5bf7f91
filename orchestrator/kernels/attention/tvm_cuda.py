"""Attention on a Hopper GPU. The choices here were measured on an H100."""

import numpy as np

from orchestrator.kernels.attention import tvm_cuda_kernel
from orchestrator.kernels.attention.tvm_cuda_job import Config
from orchestrator.kernels.attention.tvm_sizes import sizes_of
from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Choice, Params, Space, ceil_div
from orchestrator.kernels.common.tvm_recipe import operands_of, recipe_for
from orchestrator.ops.base import Problem
from orchestrator.planning.attention import AttentionPlan, plan_attention
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device

_LARGEST_HEAD = 128
_CACHED_BYTES = 2**24
# Small thread blocks win: while one waits at its barrier, the others keep the tensor cores busy.
_DEFAULT = {"tile_rows": 64, "tile_cols": 64, "stages": 3}


def unsupported(problem: Problem, device: Device) -> str | None:
    if not hopper.multiplies(device, problem.dtype):
        needs = "an sm_90 GPU, and float16 or bfloat16"
    elif problem.sizes["k"] % 8 or problem.sizes["k"] > _LARGEST_HEAD:
        needs = f"a head size that is a multiple of 8, up to {_LARGEST_HEAD}"
    else:
        return None
    return f"on a GPU, TVM's attention needs {needs}: use backend=triton, or device=cpu"


def space(problem: Problem, device: Device, planner: Tiles) -> Space:
    axes = {"tile_rows": (64, 128), "tile_cols": (64, 128), "stages": (2, 3, 4)}
    return Space(axes, lambda config: _resident(problem, config) > 0)


def shortlist(problem: Problem, device: Device, planner: Tiles) -> list[Params]:
    return [{"stages": 2}, {"tile_rows": 128}, {"tile_cols": 128, "stages": 2}]


def write(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    choice = _DEFAULT | {name: int(value) for name, value in params.items()}
    tiler = Tiler(planner.work(problem))
    attention = plan_attention(problem, planner, tiler, choice["tile_rows"], choice["tile_cols"])
    tables = attention.tables(np.argsort(-attention.steps, kind="stable"))
    config = Config(
        sizes_of(problem),
        **choice,
        min_blocks=max(1, _resident(problem, choice)),
        grain=attention.grain,
        long_jobs=int(np.count_nonzero(attention.steps > 2 * attention.steps.mean())),
        together=_together(problem, attention),
    )
    kernel = tvm_cuda_kernel.attention
    recipe = recipe_for(kernel, problem.op.name, operands_of(problem), tables, c=config)
    return one_kernel(attention.plan(problem, planner, tables), recipe.source, choice, recipe)


def _together(problem: Problem, attention: AttentionPlan) -> int:
    """The more heads run side by side, the sooner their longer jobs start. L2 must hold them."""
    if attention.steps.max() <= 1.25 * attention.steps.mean():
        return 1
    fit = _CACHED_BYTES // (4 * problem.layouts * problem.sizes["n"] * problem.sizes["k"])
    return max(count for count in range(1, max(1, fit) + 1) if problem.repeats % count == 0)


def _resident(problem: Problem, choice: Choice) -> int:
    """How many thread blocks a multiprocessor holds, if none of them spills."""
    rows, step, head = choice["tile_rows"], choice["tile_cols"], problem.sizes["k"]
    padded = ceil_div(head, 64) * 64
    # The outputs, the scores and their weights, the queries, and the rest.
    registers = padded // 2 + step * 3 // 4 + ceil_div(head, 32) * 8 + 32
    shared = 2 * padded * (2 * step * choice["stages"] + rows * (rows > step))
    return min(hopper.REGISTERS // (2 * rows * registers), hopper.SHARED_BYTES // (shared + 1024))
