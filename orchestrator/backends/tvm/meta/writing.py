"""Makes the schedule that a candidate's parameters stand for."""

import json

import tvm
import tvm_ffi
from tvm import s_tir

from orchestrator.backends.tvm.expr import SEARCHED, Scheduled
from orchestrator.backends.tvm.meta.default import schedule_for
from orchestrator.backends.tvm.meta.sketches import Sketches, sketches_of
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Problem
from orchestrator.ops.expr import Expr
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status
from orchestrator.util.keys import digest


def scheduled(sketches: Sketches, params: Params) -> tuple[int | None, s_tir.Schedule]:
    if params["schedule"] != SEARCHED:
        return schedule_for(sketches, {k: int(v) for k, v in params.items() if k != "schedule"})
    sketch = int(params["sketch"])
    if schedule := sketches.given(sketch, json.loads(str(params["decisions"]))):
        return sketch, schedule
    raise StageError(Status.UNSUPPORTED, "MetaSchedule refuses these decisions")


def write(problem: Problem, device: Device, params: Params) -> tuple[str, Scheduled]:
    """The source is for readers. Parsing it again would be slow, and is not always exact."""
    sketches = sketches_of(problem, device)
    _, schedule = scheduled(sketches, params)
    function = schedule.mod["main"].with_attr("global_symbol", problem.op.name)
    op = problem.op  # An expression's operands are in its user's order, and not its function's.
    buffers = *(op.expression.inputs if isinstance(op, Expr) else problem.inputs), *problem.outputs
    key = digest(tvm_ffi.structural_hash(function), buffers, str(sketches.target))
    recipe = Scheduled(tvm.ir.save_json(function), buffers, sketches.record(schedule), key)
    return function.script(), recipe
