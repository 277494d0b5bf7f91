"""Layernorm and softmax."""

import math

from orchestrator.backends import rows, simd
from orchestrator.backends.base import Params, Space
from orchestrator.backends.program import Program, one_kernel
from orchestrator.backends.tvm.kernels.masked_matmul import unsupported
from orchestrator.backends.tvm.templates import render, signature
from orchestrator.devices import Device
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Plan, Planner

__all__ = ["shortlist", "space", "unsupported", "write"]


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    return rows.space(problem, device)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    return rows.shortlist(problem, device)


def write(
    problem: Problem, device: Device, planner: Planner, params: Params
) -> tuple[Plan, Program, Params]:
    values = signature(problem) | problem.sizes | {"tables": {}, "log2e": math.log2(math.e)}
    choice = rows.choose(problem, device, params)
    if device.kind == "cpu":
        lanes = min(simd.vector_lanes(device), 1 << problem.sizes["n"].bit_length() - 1)
        source = render("rows_cpu", **values, **choice, lanes=lanes)
    else:
        resident = rows.is_resident(problem, int(choice["threads"]))
        values |= {"piece": rows.piece(problem), "resident": resident}
        source = render("rows_cuda", **values, **choice, dtype=problem.dtype)
    return one_kernel(planner, source, choice)
