"""A sparse W times a dense I on Hopper, with W packed and tiles that skip inside."""

import math
import time

import numpy as np

from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import MAIN, Program
from orchestrator.kernels.common.schedule import Choice
from orchestrator.kernels.common.space import Params
from orchestrator.kernels.common.tvm_templates import ceil_div, render
from orchestrator.kernels.masked_matmul import schedule_banded, schedule_cuda
from orchestrator.kernels.masked_matmul.schedule_banded import Banded
from orchestrator.kernels.masked_matmul.tvm_operands import packed
from orchestrator.masks.base import Indices
from orchestrator.ops.base import Problem
from orchestrator.planning import balance
from orchestrator.planning.bands import STEP, can_band
from orchestrator.planning.base import Plan
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import within_limit
from orchestrator.planning.work import Work
from orchestrator.util.devices import Device

# From so many columns and multiplications on, packing W pays even within one call.
_WIDE, _MANY = 1024, 2**31
_NEAR_COLUMNS = 1024


def suits(problem: Problem, device: Device, planner: Tiles, work: Work) -> bool:
    m, n, k = (problem.sizes[axis] for axis in "mnk")
    large = n >= _WIDE and problem.op.output_shape()[0] * m * n * k >= _MANY
    return (
        hopper.multiplies(device, problem.dtype)
        and ("W" in problem.op.static_operands or large)
        and schedule_cuda.is_deep(problem, work)
        and can_band(problem, planner, work)
    )


def write(
    program: Program, problem: Problem, device: Device, planner: Tiles, work: Work, given: Choice
) -> tuple[Plan, Params]:
    started = time.perf_counter()
    found = schedule_banded.choose(problem, device, planner, work, given)
    bands, choice = found.bands, found.choice
    pieces, steps = bands.in_steps()
    run = math.gcd(work.block[0], 16)  # So many rows in a row are neighbours.
    tables = {
        "jobs": _jobs(problem, device, found),
        "steps": steps,
        "runs": np.ascontiguousarray(bands.lines[:, ::run]),
    }
    split_ms = (time.perf_counter() - started) * 1e3
    buffers, values = packed(program, problem, device, bands, pieces)
    most = int(steps[:, -1].max())
    source = render(
        "product_banded",
        **choice | values,
        tables=tables,
        most=most,
        stages=schedule_banded.stages(choice, most),
        whole=len(pieces) == bands.kept.shape[1] * STEP // bands.grain * bands.steps.sum(),
        run=run,
    )
    program.add(MAIN, source, dict(choice), tables, buffers)
    return bands.plan(problem, planner, choice["cta_cols"], program.tables, split_ms), dict(choice)


def _jobs(problem: Problem, device: Device, found: Banded) -> Indices:
    """Entry (j, c) is the j-th job of thread block c. Jobs of no steps fill up the lists.

    A job has its first step, how many, its matrix, its first column, and its group.
    """
    bands, width = found.bands, found.choice["cta_cols"]
    shape = problem.repeats, len(bands.steps), ceil_div(problem.sizes["n"], width)
    within_limit(5 * math.prod(shape))
    repeat, group, panel = np.indices(shape).reshape(3, -1)
    # Jobs that run together should share both operands, so they go a few panels at a time.
    near = np.lexsort((-found.costs[group], panel * width // _NEAR_COLUMNS, repeat))
    lists = balance.for_lists(found.costs[group[near]], device.units)
    starts = np.cumsum(bands.steps) - bands.steps
    matrix = repeat * problem.layouts + bands.layouts[group]
    jobs = np.column_stack([starts[group], bands.steps[group], matrix, panel * width, group])[near]
    jobs = np.where(lists[:, :, None] < 0, 0, jobs[lists])
    # The kernel reads one job ahead.
    return np.pad(jobs, ((0, 1), (0, 0), (0, 0))).astype(np.int32)
