"""Plans attention on the device. It writes the tables of planning/attention/tables.py.

A job has neighbouring queries, and a thread block or a CPU's thread plans it:

1. The mask's form marks, in two bitmaps, the runs of keys that some or all of the queries keep.
2. Counting the bits gives each marked run its place in the visit, with the whole ones first.
3. The form gives the bits of the steps that need a mask.

For the backward pass by key, the form is another plan's tables, and rows and columns swap roles.

Only clamped indices mark a bitmap, and each run has one bit. So no index that a user gives can
make a visit longer than its room, or point outside the keys.
"""

from typing import Any

from orchestrator.kernels.attention.tvm_plan_forms import FORMS
from orchestrator.kernels.attention.tvm_plan_job import PlanArguments, PlanJob, Team
from orchestrator.kernels.attention.tvm_plan_transposed import TransposedPlan
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import Value, parallel
from orchestrator.kernels.common.tvm_recipe import Parameters, Pointer, Scalar
from orchestrator.planning.attention.tables import JobShape

STRIDES = [f"{of}_{axis}" for of in ("source", "ends") for axis in ("batch", "head", "row", "item")]


def parameters(form: str) -> Parameters:
    """The types of the `PlanArguments`."""
    sources = Pointer({"array": "uint8", "transposed": "int32"}.get(form, "int64"))
    names = ("source", "ends") if form in ("ranges", "transposed") else ("source",)
    types: dict[str, Pointer | Scalar] = dict.fromkeys(names, sources)
    for name, kind in PlanArguments.__annotations__.items():
        if kind is Value:
            types[name] = Scalar("int64" if name in STRIDES else "int32")
        elif name not in ("source", "ends"):
            types[name] = Pointer("int32")
    return types


def plan(
    *, form: str, shape: JobShape, source_shape: JobShape | None, on_gpu: bool, **arguments: Any
) -> None:
    a, kind = PlanArguments(**arguments), TransposedPlan if source_shape else FORMS[form]

    def plan_job(index: Value, team: Team) -> None:
        job = PlanJob(a, shape, index, team, source_shape)
        mask = kind(job)
        job.start()
        mask.mark_runs()
        job.list_runs()
        mask.write_bits()

    if on_gpu:
        threads = cuda.launch(a.blocks, kind.threads)
        plan_job(threads.block, Team(threads.thread, kind.threads))
    else:
        for index in parallel(a.blocks):
            plan_job(index, Team())
