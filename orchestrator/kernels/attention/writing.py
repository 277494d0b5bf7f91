"""From a problem and a planner to attention's tables and launches, for any of its back ends."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from orchestrator.kernels.attention.call import (
    BACKWARD,
    FORWARD,
    Jobs,
    KernelType,
    Part,
    Sizes,
    Variant,
    table_name,
)
from orchestrator.kernels.attention.device_plan import add_planning, has_large_tiles
from orchestrator.kernels.attention.launches import add_part, splits_keys
from orchestrator.kernels.common.program import Kernel, Program, Written
from orchestrator.kernels.common.space import Params, Space
from orchestrator.masks.algebra import transposed
from orchestrator.masks.mask import Mask
from orchestrator.ops.attention import Attention, attention_of
from orchestrator.ops.base import Problem
from orchestrator.planning import forms
from orchestrator.planning.attention.by_blocks import ByBlocks
from orchestrator.planning.attention.by_tokens import ByTokens
from orchestrator.planning.attention.choice import Chooser
from orchestrator.planning.attention.plan import AttentionPlan
from orchestrator.planning.attention.tables import LONGEST_RUN, run_for
from orchestrator.planning.planners import Layout, OnDevice, Plan, Planner, Tables, Tiles
from orchestrator.planning.tiles import Tiler, Work
from orchestrator.util.devices import Device


class Planned(NamedTuple):
    """One part of a call, planned on the host."""

    variant: Variant
    plan: AttentionPlan
    jobs: Jobs
    tables: Tables  # By their names in a program.


class Kernels(ABC):
    """A back end's attention. The names of the backward pass's parameters start with their part."""

    @abstractmethod
    def space_of(self, part: Part, kind: KernelType, rows: int, device: Device) -> Space:
        """For jobs that share out so many rows."""

    @abstractmethod
    def shortlist_of(self, part: Part, space: Space) -> list[Params]: ...

    @abstractmethod
    def suggest(self, part: Part, kind: KernelType, mask: Mask, device: Device) -> list[Params]:
        """Parameters among which the planner chooses. The mask is transposed for `dkv`."""

    def suggest_for_form(self, part: Part, kind: KernelType, has_large_tiles: bool) -> Params:
        """For a mask that is planned on the device."""
        return {}

    @abstractmethod
    def variant(
        self, part: Part, kind: KernelType, run: int, device: Device, params: Params
    ) -> Variant:
        """A heuristic chooses whatever `params` leaves open."""

    @abstractmethod
    def sink_gradient(self) -> Kernel: ...

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        spaces = self._spaces(problem, device)

        @functools.cache
        def is_allowed(part: Part, *values: int) -> bool:
            return spaces[part].allows(dict(zip(spaces[part].axes, values, strict=True)))

        def allows(params: Params) -> bool:
            return all(is_allowed(part, *map(params.get, names[part])) for part in spaces)

        names = {part: list(_named(part, dict.fromkeys(s.axes, 0))) for part, s in spaces.items()}
        axes = {
            n: values
            for part, s in spaces.items()
            for n, values in zip(names[part], s.axes.values(), strict=True)
        }
        return Space(axes, allows)

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        """Each changes one part."""
        return [
            _named(part, params)
            for part, space in self._spaces(problem, device).items()
            for params in self.shortlist_of(part, space)
        ]

    def write(self, problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
        op, mask, program = attention_of(problem), problem.masks["output"], Program()
        sizes, parts = Sizes.of(op, problem.dtype), _parts_of(op)
        kind = sizes.kernel_type(problem.dtype)
        if op.pass_ == "both" and not op.lse:
            program.reserve("LSE", sizes.rows, 4, [])
        if isinstance(planner, OnDevice):
            form, tables = forms.of_mask(mask, planner.form)
            variants = self.for_any_mask(parts, kind, device, params, has_large_tiles(form))
            shapes = {part: variant.shape for part, variant in variants.items()}
            jobs = add_planning(program, form, shapes, sizes, device.kind != "cpu")
            plan = Plan(planner.name, Layout.MATRIX, tables)
        else:
            assert isinstance(planner, Tiles)
            planned = self.planned(parts, kind, problem, device, planner, params)
            variants = {part: one.variant for part, one in planned.items()}
            jobs = {part: one.jobs for part, one in planned.items()}
            tables = {name: t for one in planned.values() for name, t in one.tables.items()}
            plan = planned[parts[0]].plan.described(problem, tables, table_name(parts[0], "merges"))
        chosen: Params = {}
        for part, variant in variants.items():
            add_part(program, part, variant, sizes, jobs[part])
            chosen |= _named(part, variant.params)
        return plan, program, chosen

    def for_any_mask(
        self,
        parts: tuple[Part, ...],
        kind: KernelType,
        device: Device,
        params: Params,
        has_large_tiles: bool,
    ) -> dict[Part, Variant]:
        choices = {
            p: self.suggest_for_form(p, kind, has_large_tiles) | params_of(p, params) for p in parts
        }
        return {p: self._complete(p, kind, LONGEST_RUN, device, own) for p, own in choices.items()}

    def planned(
        self,
        parts: tuple[Part, ...],
        kind: KernelType,
        problem: Problem,
        device: Device,
        planner: Tiles,
        params: Params,
    ) -> dict[Part, Planned]:
        op, mask, work = attention_of(problem), problem.masks["output"], planner.work(problem)
        members, found = 1, {}
        tiler, tokens = _sources(mask, work, planner)
        for part in parts:
            if by_key := part == "dkv":  # It comes last.
                mask, members = transposed(mask), op.group if mask.heads > 1 else 1
                output = np.ascontiguousarray(work.output.swapaxes(1, 2))
                work = Work((*mask.block, work.block[2]), 1, output).coarser(heads=members)
                tiler, tokens = _sources(mask, work, planner)
            runs = {run_for(mask.block[1]), *[1] * bool(tokens)}
            variants = self._variants(part, kind, mask, device, params_of(part, params), runs)
            chosen, plan = Chooser(
                variants,
                ByBlocks(mask, planner, tiler, op.group if part == "attention" else 1, members),
                tokens,
                matrices=op.batch * op.heads // (op.group if by_key else 1),
                visits=op.group // members if by_key else 1,
                call_splits=splits_keys(variants[0], *mask.shape),
            ).choose()
            tables = plan.jobs.tables(variants[chosen].order(plan.jobs.steps))
            named = {table_name(part, name): table for name, table in tables.items()}
            found[part] = Planned(variants[chosen], plan, Jobs.of(plan.jobs, tables, mask), named)
        return found

    def _variants(
        self,
        part: Part,
        kind: KernelType,
        mask: Mask,
        device: Device,
        given: Params,
        runs: set[int],
    ) -> list[Variant]:
        choices = (own | given for own in self.suggest(part, kind, mask, device))
        distinct = {frozenset(choice.items()): choice for choice in choices}.values()
        longest_first = sorted(runs, reverse=True)
        return [
            self._complete(part, kind, run, device, one)
            for one in distinct
            for run in longest_first
        ]

    def _complete(
        self, part: Part, kind: KernelType, run: int, device: Device, params: Params
    ) -> Variant:
        variant = self.variant(part, kind, run, device, params)
        has_sinks = kind.options.sinks and part == "dq"
        return dataclasses.replace(variant, sinks=self.sink_gradient()) if has_sinks else variant

    def _spaces(self, problem: Problem, device: Device) -> dict[Part, Space]:
        op = attention_of(problem)
        kind = Sizes.of(op, problem.dtype).kernel_type(problem.dtype)
        return {
            part: self.space_of(part, kind, op.kv_len if part == "dkv" else op.q_len, device)
            for part in _parts_of(op)
        }


def _sources(mask: Mask, work: Work, planner: Tiles) -> tuple[Tiler, ByTokens | None]:
    """Layouts that share their jobs' rows aren't reordered."""
    suits = ByTokens.suits(mask, planner) and len(work.output) == mask.layouts
    return Tiler(work), ByTokens(mask, planner) if suits else None


def params_of(part: Part, params: Params) -> Params:
    """Those of one part, by its own names for them."""
    if part == "attention":
        return {name: v for name, v in params.items() if name.partition("_")[0] not in BACKWARD}
    return {name[len(part) + 1 :]: v for name, v in params.items() if name.startswith(f"{part}_")}


def _named(part: Part, params: Params) -> Params:
    return {name if part == "attention" else f"{part}_{name}": v for name, v in params.items()}


def _parts_of(op: Attention) -> tuple[Part, ...]:
    return FORWARD * op.has_forward + BACKWARD * op.has_backward
