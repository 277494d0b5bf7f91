"""MetaSchedule's space for one problem: sketches, and the decisions that make one a schedule."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from orchestrator.backends.tvm.build import target_of
from orchestrator.backends.tvm.meta.expressions import function_of
from orchestrator.backends.tvm.meta.intrinsics import wmma_groups
from orchestrator.ops.base import Problem
from orchestrator.ops.functions import found
from orchestrator.util.devices import Device

Decision = int | list[int]
# Given the schedule so far, an instruction, its inputs and its attributes. None leaves it random.
Decider = Callable[[s_tir.Schedule, Any, Any, Any], Decision | None]

# What every NVIDIA GPU grants a kernel without being asked.
_GPU = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152, "thread_warp_size": 32}
_OPEN: dict[tuple[str, str], "Sketches"] = {}


def sketches_of(problem: Problem, device: Device) -> "Sketches":
    """A process keeps the last few."""
    if (key := (problem.key, repr(device))) not in _OPEN:
        if len(_OPEN) >= 8:
            del _OPEN[next(iter(_OPEN))]
        _OPEN[key] = Sketches(function_of(problem), device)
    return _OPEN[key]


class Sketches:
    """The outlines of schedules that MetaSchedule's rules give for one function and device."""

    def __init__(self, function: tvm.tirx.PrimFunc, device: Device) -> None:
        self.device, self.on_gpu = device, device.kind == "cuda"
        if self.on_gpu:
            target = {"kind": "cuda", "arch": device.arch, **_GPU}
        else:
            target = target_of(device.arch) | {"num-cores": device.units}
        self.target = tvm.target.Target(target)
        kind = str(target["kind"])
        rules, finish = list(ms.ScheduleRule.create(kind)), kind
        halves = any(str(param.dtype) == "float16" for param in function.params[:-1])
        reduces = any(block.init is not None for block in found(function.body, s_tir.SBlock))
        if self.on_gpu and halves and reduces:
            rules.insert(1, _tensor_cores())
            finish = "cuda-tensorcore"
        # RewriteLayout would take weights in another layout, and leave that copy untimed.
        postprocs = [p for p in ms.Postproc.create(finish) if "RewriteLayout" not in str(p)]
        # MutateParallel changes no decision, and so nothing that a candidate's parameters hold.
        mutators = {m: p for m, p in ms.Mutator.create(kind).items() if "Parallel" not in str(m)}
        generator = ms.space_generator.PostOrderApply(None, rules, postprocs, mutators)
        self.context = ms.TuneContext(
            function, target=self.target, space_generator=generator, num_threads=1, rand_state=1
        )

    @functools.cached_property
    def traces(self) -> list[s_tir.Trace]:
        """There are none where the rules can't handle the function."""
        try:
            return [s.trace.simplified(True) for s in self.context.generate_design_space()]
        except (RuntimeError, ValueError):
            return []

    def blank(self) -> s_tir.Schedule:
        return s_tir.Schedule(self.context.mod, seed=1, error_render_level="none")

    def trace(self, sketch: int, decisions: Sequence[Decision]) -> s_tir.Trace:
        instructions = self.traces[sketch].insts
        return s_tir.Trace(instructions, dict(zip(choices(instructions), decisions, strict=True)))

    def given(self, sketch: int, decisions: Sequence[Decision]) -> s_tir.Schedule | None:
        return self._finished(self.blank(), self.trace(sketch, decisions), None)

    def decided(self, sketch: int, decide: Decider) -> s_tir.Schedule | None:
        schedule = self.blank()

        def provider(instruction: Any, inputs: Any, attributes: Any, _: object) -> Decision | None:
            return decide(schedule, instruction, inputs, attributes)

        return self._finished(schedule, s_tir.Trace(self.traces[sketch].insts, {}), provider)

    def _finished(
        self, schedule: s_tir.Schedule, trace: s_tir.Trace, provider: Any
    ) -> s_tir.Schedule | None:
        """None where the decisions don't go together, or the device couldn't run the result."""
        try:
            trace.apply_to_schedule(schedule, True, provider)
            schedule.enter_postproc()
            postprocs = self.context.space_generator.postprocs
            return schedule if all(postproc.apply(schedule) for postproc in postprocs) else None
        except (RuntimeError, ValueError):
            return None

    def record(self, schedule: s_tir.Schedule) -> str:
        """Its workload, and its line in a JSONDatabase with no time yet."""
        workload = ms.database.Workload(self.context.mod)
        arguments = ms.arg_info.ArgInfo.from_prim_func(self.context.mod["main"])
        # A record's own as_json fails on the index maps of a tensor-core trace.
        rest = ms.database.TuningRecord(s_tir.Trace([], {}), workload, [], self.target, arguments)
        record = [schedule.trace.as_json(), *rest.as_json()[1:]]
        plain = {"workload": workload.as_json(), "record": record}
        return json.dumps(plain, default=lambda number: number.value)


def choices(instructions: Sequence[Any]) -> list[Any]:
    return [i for i in instructions if i.kind.name.startswith("Sample")]


def decisions_of(trace: s_tir.Trace) -> list[Decision]:
    made = (trace.get_decision(instruction) for instruction in choices(trace.insts))
    return [[int(side) for side in d] if isinstance(d, Sequence) else int(d) for d in made]


def _tensor_cores() -> Any:
    return ms.schedule_rule.MultiLevelTilingTensorCore(
        intrin_groups=wmma_groups(),
        structure="SSSRRSRS",
        tile_binds=["blockIdx.y", "blockIdx.x", "threadIdx.y"],
        max_innermost_factor=4,
        vector_load_lens=[1, 2, 4, 8],
        reuse_read=ms.schedule_rule.ReuseType("must", [4], "shared"),
        reuse_write=ms.schedule_rule.ReuseType("must", [2], "shared.dyn"),
    )
