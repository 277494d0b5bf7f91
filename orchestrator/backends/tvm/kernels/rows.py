"""Layernorm and softmax."""

import math

from orchestrator.backends import row_threads, simd
from orchestrator.backends.base import Params, Space
from orchestrator.backends.program import Program, one_kernel
from orchestrator.backends.tvm.kernels.masked_matmul import unsupported
from orchestrator.backends.tvm.templates import render, signature
from orchestrator.devices import Device
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Plan, Planner

__all__ = ["shortlist", "space", "unsupported", "write"]


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    return simd.ROW_SPACE if device.kind == "cpu" else row_threads.space(problem)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    return list(simd.ROW_SPACE) if device.kind == "cpu" else row_threads.shortlist(problem)


def write(
    problem: Problem, device: Device, planner: Planner, params: Params
) -> tuple[Plan, Program, Params]:
    values = signature(problem) | problem.sizes | {"tables": {}, "log2e": math.log2(math.e)}
    if device.kind == "cpu":
        choice = simd.ROW_CHOICE | params
        lanes = min(simd.vector_lanes(device), 1 << problem.sizes["n"].bit_length() - 1)
        source = render("rows_cpu", **values, **choice, lanes=lanes)
    else:
        choice = row_threads.choose(problem, device, params)
        resident = row_threads.is_resident(problem, int(choice["threads"]))
        values |= {"piece": row_threads.piece(problem), "resident": resident}
        source = render("rows_cuda", **values, **choice, dtype=problem.dtype)
    return one_kernel(planner, source, choice)
