"""Writes the recipe of layernorm or softmax for TVM."""

from orchestrator.kernels.common import simd
from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Params
from orchestrator.kernels.common.tvm_recipe import operands_of, recipe_for
from orchestrator.kernels.masked_matmul.tvm import unsupported
from orchestrator.kernels.norm import tvm_cpu_kernel, tvm_cuda_kernel
from orchestrator.kernels.norm.schedule import choose, is_resident, piece, shortlist, space
from orchestrator.ops.base import Problem
from orchestrator.ops.norm import Layernorm
from orchestrator.planning.planners import Planner
from orchestrator.util.devices import Device

__all__ = ["shortlist", "space", "unsupported", "write"]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    op, choice = problem.op, choose(problem, device, params)
    m, n = problem.sizes["m"], problem.sizes["n"]
    constants: dict[str, object] = {"eps": op.eps} if isinstance(op, Layernorm) else {}
    if device.kind == "cpu":
        kernel = getattr(tvm_cpu_kernel, op.name)
        lanes = min(simd.vector_lanes(device), 1 << n.bit_length() - 1)
        constants |= {"m": m, "n": n, "lanes": lanes, "accumulators": choice["accumulators"]}
    else:
        kernel = getattr(tvm_cuda_kernel, op.name)
        threads, rows = int(choice["threads"]), int(choice["block_rows"])
        resident = is_resident(problem, threads)
        constants["c"] = tvm_cuda_kernel.Config(m, n, threads, rows, piece(problem), resident)
    recipe = recipe_for(kernel, op.name, operands_of(problem), {}, **constants)
    return one_kernel(planner, recipe.source, choice, recipe)
