"""Adds the launch that plans a mask on the device, and the room for the tables that it writes."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.kernels.attention import tvm_plan_kernel
from orchestrator.kernels.attention.arguments import TABLES
from orchestrator.kernels.attention.call import Jobs, Part, Sizes, table_name
from orchestrator.kernels.attention.tvm_plan_job import BITMAPS
from orchestrator.kernels.common.program import Kernel, Program, Step, for_any_size
from orchestrator.kernels.common.space import ceil_div
from orchestrator.planning.attention.tables import JOB_COLUMNS, LOOK_AHEAD, JobShape, heads_to_pack
from orchestrator.planning.forms import Form
from orchestrator.util.errors import UsageError

_MOST_TABLE_BYTES = 2**33
Shapes = Mapping[Part, JobShape]


def has_large_tiles(form: Form) -> bool:
    """Whether many neighbouring queries are likely to keep the same keys."""
    return form.name != "blocks" or min(form.block) >= 128


def planners(form: str, shapes: Shapes, on_gpu: bool) -> dict[str, Kernel]:
    """By their names in a program. They are TVM's, whichever back end the others have."""
    return {
        table_name(part, "plan"): _planner("transposed", shape, shapes["dq"], on_gpu)
        if part == "dkv"
        else _planner(form, shape, None, on_gpu)
        for part, shape in shapes.items()
    }


@functools.cache
def _planner(form: str, shape: JobShape, source_shape: JobShape | None, on_gpu: bool) -> Kernel:
    types = tvm_plan_kernel.parameters(form)
    constants = {"form": form, "shape": shape, "source_shape": source_shape, "on_gpu": on_gpu}
    return for_any_size(tvm_plan_kernel.plan, f"plan_{form}", types, None, **constants)


def add_planning(
    program: Program, form: Form, shapes: Shapes, sizes: Sizes, on_gpu: bool
) -> dict[Part, Jobs]:
    """The plan by key is made from the tables of the plan by query."""
    program.kernels |= planners(form.name, shapes, on_gpu)
    jobs, source = {}, dict[str, int]()
    for part, shape in shapes.items():
        capacity = _capacity(part, form, shape, sizes)
        buffers = {name: table_name(part, name) for name in (*TABLES, "runs")}
        if part == "dkv":
            buffers |= {"source": table_name("dq", "runs"), "ends": table_name("dq", "bits")}
        _reserve(program, buffers, shape, capacity)
        scalars: dict[str, float] = {
            **dict(zip(tvm_plan_kernel.STRIDES, (*form.strides, 0, 0, 0, 0), strict=False)),
            **capacity._asdict(),
            "mask_heads": form.heads,
            "pack_bits": (capacity.pack - 1).bit_length(),
            "items": form.items,
            "block_rows": form.block[0],
            "block_columns": form.block[1],
            "ahead": 0 if form.causal else sizes.kv_len,
            **{f"source_{name}": source.get(name, 0) for name in ("tiles", "words")},
            "source_masked_steps": source.get("most_masked_steps", 0),
        }
        name, source = table_name(part, "plan"), capacity._asdict()
        program.steps.append(Step(name, buffers, blocks=capacity.blocks, scalars=scalars))
        count, pack, members = capacity.blocks // capacity.members, capacity.pack, capacity.members
        jobs[part] = Jobs(count, form.batch, form.heads, pack, capacity.most_steps, members)
    return jobs


class _Capacity(NamedTuple):
    """Some of the planner's scalars."""

    q_len: int
    kv_len: int
    pack: int
    members: int
    tiles: int
    blocks: int
    words: int
    most_steps: int
    most_masked_steps: int


def _capacity(part: Part, form: Form, shape: JobShape, sizes: Sizes) -> _Capacity:
    """Each job gets room for the longest visit that such a mask could give it."""
    (rows, columns), (down, across) = (sizes.q_len, sizes.kv_len), form.block
    if part == "dkv":
        rows, columns, down, across = columns, rows, across, down
    may_pack = part == "attention" and form.heads == 1
    pack = heads_to_pack(sizes.group, rows, shape.rows) if may_pack else 1
    members = sizes.group if part == "dkv" and form.heads > 1 else 1
    height = shape.rows // pack
    steps = masked_steps = ceil_div(columns, shape.step)
    is_one_list = down % height == 0 or rows <= down
    if form.name == "blocks" and part != "dkv":  # Any number of queries may list a block of keys.
        lists = 1 if is_one_list else ceil_div(height, down) + (height % down > 0)
        each = ceil_div(across, shape.run) + (across % shape.run > 0)
        longest = ceil_div(lists * form.items * each * shape.run, shape.step)
        steps = masked_steps = min(steps, longest)
    if form.name == "blocks" and is_one_list and across % shape.run == 0:
        masked_steps = min(steps, 1)  # Only the last token's run is then not whole.
    tiles, words = ceil_div(rows, height), ceil_div(columns, 32 * shape.run)
    blocks = form.batch * form.heads * tiles
    return _Capacity(rows, columns, pack, members, tiles, blocks, words, steps, masked_steps)


def _reserve(
    program: Program, names: Mapping[str, str], shape: JobShape, capacity: _Capacity
) -> None:
    tables = {
        "jobs": capacity.blocks * JOB_COLUMNS,
        "queries": capacity.blocks * shape.rows,
        "keys": (capacity.blocks * capacity.most_steps + LOOK_AHEAD) * (shape.step // shape.run),
        "bits": max(1, capacity.blocks * capacity.most_masked_steps) * shape.words * shape.rows,
        "runs": capacity.blocks * BITMAPS * (capacity.words + 1),
    }
    if (size := 4 * sum(tables.values())) > _MOST_TABLE_BYTES:
        raise UsageError(
            f"planning this mask on the device would take {size / 2**30:.1f} GiB, and the limit is "
            f"{_MOST_TABLE_BYTES // 2**30}: use a smaller batch, or a mask that is planned once"
        )
    for name, length in tables.items():
        program.reserve(names[name], length, 4, [])
