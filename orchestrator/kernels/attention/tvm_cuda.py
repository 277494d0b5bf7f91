"""Attention on a Hopper GPU. The choices here were measured on an H100."""

import sys

import numpy as np

from orchestrator.kernels.attention import tvm_combine_kernel, tvm_cuda_kernel, writing
from orchestrator.kernels.attention.arguments import parameters
from orchestrator.kernels.attention.call import Variant
from orchestrator.kernels.attention.tvm_cuda_job import Config
from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import Kernel, Written
from orchestrator.kernels.common.space import Choice, Params, Space, ceil_div
from orchestrator.kernels.common.tvm_recipe import recipe_for_any_size
from orchestrator.ops.base import Problem
from orchestrator.planning.attention import JobShape
from orchestrator.planning.planners import Planner, Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device

_LARGEST_HEAD = 128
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


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    axes = {"tile_rows": (64, 128), "tile_cols": (64, 128), "stages": (2, 3, 4)}
    return Space(axes, lambda config: _resident(problem.sizes["k"], config) > 0)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    return [{"stages": 2}, {"tile_rows": 128}, {"tile_cols": 128, "stages": 2}]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    return writing.write(sys.modules[__name__], problem, device, planner, params)


def suggest(problem: Problem, device: Device, planner: Tiles, tiler: Tiler) -> Params:
    return {}


def variant(dtype: str, head_dim: int, run: int, device: Device, params: Params) -> Variant:
    choice = _DEFAULT | {name: int(value) for name, value in params.items()}
    resident, types = max(1, _resident(head_dim, choice)), parameters(dtype)
    # With small heads, registers are scarcer than shared memory. One tile of Q is one warpgroup's.
    has_room = _resident(head_dim, choice, keeps_q_shared=True) == resident
    is_shared = head_dim <= 64 and choice["tile_rows"] == 64 and has_room
    config = Config(head_dim, run, **choice, min_blocks=resident, keeps_q_shared=is_shared)
    main = recipe_for_any_size(tvm_cuda_kernel.attention, "attention", types, c=config)
    own = {name: types[name] for name in ("O", "partial", "blocks", "splits")}
    combine = recipe_for_any_size(tvm_combine_kernel.combine, "combine", own, head_dim=head_dim)
    return Variant(
        dict(choice),
        JobShape(choice["tile_rows"], choice["tile_cols"], run),
        Kernel(main.source, dict(choice), {}, main),
        order=lambda steps: np.argsort(-steps, kind="stable"),
        slots=device.units * resident,
        combine=Kernel(combine.source, {}, {}, combine),
    )


def _resident(head: int, choice: Choice, keeps_q_shared: bool = False) -> int:
    """How many thread blocks a multiprocessor holds, if none of them spills."""
    rows, step, padded = choice["tile_rows"], choice["tile_cols"], ceil_div(head, 64) * 64
    # The outputs, the scores and their weights, the queries, and the rest.
    registers = padded // 2 + step * 3 // 4 + ceil_div(head, 32) * 8 + 32
    shared = 2 * padded * (2 * step * choice["stages"] + rows * (keeps_q_shared or rows > step))
    return min(hopper.REGISTERS // (2 * rows * registers), hopper.SHARED_BYTES // (shared + 1024))
