"""Plans attention on the device. It writes the tables of planning/attention.py.

A job has neighbouring queries, and a thread block or a CPU's thread plans it:

1. The mask's form marks, in two bitmaps, the runs of keys that some or all of the queries keep.
2. Counting the bits gives each marked run its place in the visit, with the whole ones first.
3. The form gives the bits of the steps that need a mask.

Only clamped indices mark a bitmap, and each run has one bit. So no index that a user gives can
make a visit longer than its room, or point outside the keys.
"""

from typing import Any

from orchestrator.kernels.attention.tvm_plan_forms import FORMS
from orchestrator.kernels.attention.tvm_plan_job import PlanArguments, PlanJob, Team
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import Value, parallel
from orchestrator.kernels.common.tvm_recipe import Parameters, Pointer, Scalar
from orchestrator.planning.attention import JobShape
from orchestrator.planning.forms import FormName

STRIDES = [f"{of}_{axis}" for of in ("source", "ends") for axis in ("batch", "head", "row", "item")]


def parameters(form: FormName) -> Parameters:
    """The types of the `PlanArguments`."""
    types: dict[str, Pointer | Scalar] = {
        "source": Pointer("uint8" if form == "array" else "int64")
    }
    types |= {"ends": Pointer("int64")} if form == "ranges" else {}
    for name, kind in PlanArguments.__annotations__.items():
        if kind is Value:
            types[name] = Scalar("int64" if name in STRIDES else "int32")
        elif name not in ("source", "ends"):
            types[name] = Pointer("int32")
    return types


def plan(*, form: FormName, shape: JobShape, on_gpu: bool, **arguments: Any) -> None:
    a, kind = PlanArguments(**arguments), FORMS[form]

    def plan_job(index: Value, team: Team) -> None:
        job = PlanJob(a, shape, index, team)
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
