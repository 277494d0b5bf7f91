"""Adds the launch that plans a mask on the device, and the room for the tables that it writes."""

import functools

from orchestrator.kernels.attention import tvm_plan_kernel
from orchestrator.kernels.attention.call import Jobs, Sizes
from orchestrator.kernels.attention.tvm_plan_job import BITMAPS
from orchestrator.kernels.common.program import Kernel, Program, Step
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.common.tvm_recipe import recipe_for_any_size
from orchestrator.planning.attention import JOB_COLUMNS, LOOK_AHEAD, JobShape, heads_to_pack
from orchestrator.planning.forms import Form, FormName
from orchestrator.util.errors import UsageError

PLAN = "plan"  # This kernel is TVM's, whichever back end the others have.
_MOST_TABLE_BYTES = 2**33


@functools.cache
def planner(form: FormName, shape: JobShape, on_gpu: bool) -> Kernel:
    types = tvm_plan_kernel.parameters(form)
    constants = {"form": form, "shape": shape, "on_gpu": on_gpu}
    recipe = recipe_for_any_size(tvm_plan_kernel.plan, f"plan_{form}", types, **constants)
    return Kernel(recipe.source, {}, {}, recipe)


def add_planning(program: Program, form: Form, shape: JobShape, sizes: Sizes, on_gpu: bool) -> Jobs:
    """Each job gets room for the longest visit that such a mask could give it."""
    pack = heads_to_pack(sizes.group, sizes.q_len, shape.rows) if form.heads == 1 else 1
    height = shape.rows // pack
    tiles, runs = ceil_div(sizes.q_len, height), ceil_div(sizes.kv_len, shape.run)
    count, words = form.batch * form.heads * tiles, ceil_div(runs, 32)
    steps = masked_steps = ceil_div(sizes.kv_len, shape.step)
    if form.name == "blocks":
        down, across = form.block
        is_one_list = down % height == 0 or sizes.q_len <= down
        lists = 1 if is_one_list else ceil_div(height, down) + (height % down > 0)
        each = ceil_div(across, shape.run) + (across % shape.run > 0)
        steps = masked_steps = min(
            steps, ceil_div(lists * form.items * each * shape.run, shape.step)
        )
        if is_one_list and across % shape.run == 0:  # Only the last key's run is then not whole.
            masked_steps = min(steps, 1)
    tables = {
        "jobs": count * JOB_COLUMNS,
        "queries": count * shape.rows,
        "keys": (count * steps + LOOK_AHEAD) * (shape.step // shape.run),
        "bits": max(1, count * masked_steps) * shape.words * shape.rows,
        "runs": count * BITMAPS * (words + 1),
    }
    if (size := 4 * sum(tables.values())) > _MOST_TABLE_BYTES:
        raise UsageError(
            f"planning this mask on the device would take {size / 2**30:.1f} GiB, and the limit is "
            f"{_MOST_TABLE_BYTES // 2**30}: use a smaller batch, or a mask that is planned once"
        )
    for name, length in tables.items():
        program.reserve(name, length, 4, [])
    scalars: dict[str, float] = {
        **dict(zip(tvm_plan_kernel.STRIDES, (*form.strides, 0, 0, 0, 0), strict=False)),
        "blocks": count,
        "tiles": tiles,
        "mask_heads": form.heads,
        "q_len": sizes.q_len,
        "kv_len": sizes.kv_len,
        "pack": pack,
        "pack_bits": (pack - 1).bit_length(),
        "words": words,
        "most_steps": steps,
        "most_masked_steps": masked_steps,
        "items": form.items,
        "block_rows": form.block[0],
        "block_columns": form.block[1],
        "ahead": 0 if form.causal else sizes.kv_len,
    }
    program.kernels[PLAN] = planner(form.name, shape, on_gpu)
    program.steps.append(Step(PLAN, {}, blocks=count, scalars=scalars))
    return Jobs(count, form.batch, form.heads, pack, steps)
