"""Layernorm and softmax."""

import math

from orchestrator.kernels.common import simd
from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Params
from orchestrator.kernels.common.tvm_templates import render, signature
from orchestrator.kernels.masked_matmul.tvm import unsupported
from orchestrator.kernels.norm.schedule import choose, is_resident, piece, shortlist, space
from orchestrator.ops.base import Problem
from orchestrator.planning.planners import Planner
from orchestrator.util.devices import Device

__all__ = ["shortlist", "space", "unsupported", "write"]


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    values = signature(problem) | problem.sizes | {"tables": {}, "log2e": math.log2(math.e)}
    choice = choose(problem, device, params)
    if device.kind == "cpu":
        lanes = min(simd.vector_lanes(device), 1 << problem.sizes["n"].bit_length() - 1)
        source = render("rows_cpu", **values, **choice, lanes=lanes)
    else:
        resident = is_resident(problem, int(choice["threads"]))
        values |= {"piece": piece(problem), "resident": resident}
        source = render("rows_cuda", **values, **choice, dtype=problem.dtype)
    return one_kernel(planner, source, choice)
