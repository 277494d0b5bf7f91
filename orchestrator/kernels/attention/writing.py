"""From a problem and a planner to attention's tables and launches, for any of its back ends."""

from typing import Protocol

from orchestrator.kernels.attention.call import Jobs, Sizes, Variant, add_attention
from orchestrator.kernels.attention.device_plan import add_planning
from orchestrator.kernels.common.program import Program, Written
from orchestrator.kernels.common.space import Params
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Problem
from orchestrator.planning import forms
from orchestrator.planning.attention import (
    LONGEST_RUN,
    AttentionPlan,
    plan_attention,
    run_for,
)
from orchestrator.planning.planners import Layout, OnDevice, Plan, Planner, Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device


class Kernels(Protocol):
    """The module that has a back end's attention."""

    def suggest(self, problem: Problem, device: Device, planner: Tiles, tiler: Tiler) -> Params:
        """The parameters that it would choose by the mask."""

    def variant(
        self, dtype: str, head_dim: int, run: int, device: Device, params: Params
    ) -> Variant:
        """A heuristic chooses whatever `params` leaves open."""


def planned(
    kernels: Kernels, problem: Problem, device: Device, planner: Tiles, params: Params
) -> tuple[Variant, AttentionPlan]:
    op, tiler = problem.op, Tiler(planner.work(problem))
    assert isinstance(op, Attention)
    params = kernels.suggest(problem, device, planner, tiler) | params
    variant = kernels.variant(problem.dtype, op.head_dim, run_for(op.block_n), device, params)
    mask = problem.masks["output"]
    return variant, plan_attention(mask, planner, tiler, variant.shape, op.group, variant.by_query)


def write(
    kernels: Kernels, problem: Problem, device: Device, planner: Planner, params: Params
) -> Written:
    op, mask, program = problem.op, problem.masks["output"], Program()
    assert isinstance(op, Attention)
    sizes = Sizes.of(op)
    if isinstance(planner, OnDevice):
        variant = kernels.variant(problem.dtype, op.head_dim, LONGEST_RUN, device, params)
        form, tables = forms.of_mask(mask, planner.form)
        jobs = add_planning(program, form, variant.shape, sizes, device.kind != "cpu")
        plan = Plan(planner.name, Layout.MATRIX, tables)
    else:
        assert isinstance(planner, Tiles)
        variant, attention = planned(kernels, problem, device, planner, params)
        jobs = Jobs.of(attention, mask)
        plan = attention.plan(problem, planner, attention.tables(variant.order(attention.steps)))
    add_attention(program, variant, sizes, jobs)
    return plan, program, variant.params
