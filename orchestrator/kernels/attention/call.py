"""The launches of one call of attention, for a sweep and for `nn.attention` alike.

A build depends on the dtype, the head size and the tile's shape. All else is worked out here, and
reaches the kernels as tables and scalars.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from orchestrator.kernels.attention.arguments import (
    TABLES,
    ScoreOptions,
    inverse,
    strides_of,
)
from orchestrator.kernels.common.pipeline import EVICT_FIRST, EVICT_NORMAL
from orchestrator.kernels.common.program import Kernel, Program, Step
from orchestrator.kernels.common.softmax import LOG2_E
from orchestrator.kernels.common.space import Params, ceil_div
from orchestrator.masks.mask import Mask
from orchestrator.ops.attention import Attention
from orchestrator.planning.attention.costs import Costs
from orchestrator.planning.attention.tables import JOB_COLUMNS, SLOTS, JobShape, JobTables
from orchestrator.planning.planners import Tables
from orchestrator.planning.similarity import Order
from orchestrator.util.errors import UsageError

# The kernels that run a table's jobs: the forward pass, and the backward pass by query and by key.
Part = Literal["attention", "dq", "dkv"]
FORWARD: tuple[Part, ...] = ("attention",)
BACKWARD: tuple[Part, ...] = "dq", "dkv"
PRODUCTS: dict[Part, int] = {"attention": 2, "dq": 3, "dkv": 4}  # Of a step.

_PARTS = FORWARD + BACKWARD
_CACHED_BYTES = 2**24  # Of keys and values, in L2.
# Splitting a job's keys costs a second launch, which takes about as long as so many steps.
_STEPS_OF_A_LAUNCH = 8
_LEAST_STEPS_OF_A_SPLIT = 2
_STRIDES = [stride for name in ("Q", "K", "V", "dO") for stride in strides_of(name)]
_BIAS_STRIDES = [f"bias_{axis}_stride" for axis in ("batch", "head", "query", "key")]


class KernelType(NamedTuple):
    """What a build depends on, beside its parameters."""

    dtype: str
    head_dim: int
    options: ScoreOptions


class Combine(NamedTuple):
    """A kernel that merges results."""

    kernel: Kernel
    rows: Fraction = Fraction(1)  # For each of its thread blocks.


@dataclass(frozen=True)
class Variant:
    """A back end's kernel for one part, type and tile shape."""

    params: Params
    shape: JobShape
    kernel: Kernel
    order: Callable[[np.ndarray], Order]  # Of the jobs, from their numbers of steps.
    costs: Costs
    item_bytes: int
    merge: Combine  # For rows that are in several jobs.
    by_query: bool = False  # It needs bits for each row.
    longest_span: float = math.inf  # Of a head's matrix that it visits, in elements.
    combine: Combine | None = None  # For jobs whose keys a call splits.
    clear: Kernel | None = None  # Its thread blocks stay and count the jobs. This zeroes the count.
    sinks: Kernel | None = None  # It sums up their gradient.


class Scoring(NamedTuple):
    """How one call's products become scores."""

    scale: float  # It is positive.
    options: ScoreOptions = ScoreOptions()
    softcap: float = 1.0
    first_query: int = 0
    slopes_stride: int = 0  # From sequence to sequence.
    bias_strides: tuple[int, ...] = (0, 0, 0, 0)


class Sizes(NamedTuple):
    """Of one call's arrays."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    strides: tuple[int, ...]  # Of the first three axes of Q, K, V and, if there is one, dO.
    scoring: Scoring
    has_lse: bool = False  # The forward pass writes it.
    has_dlse: bool = False
    by_token: bool = False  # What the kernels write lies as (batch, tokens, heads), not by head.

    @staticmethod
    def of(op: Attention, dtype: str) -> "Sizes":
        """For contiguous arrays."""
        shapes = *op.input_shapes().values(), op.result_shape()
        strides = tuple(math.prod(shape[axis:]) for shape in shapes for axis in (1, 2, 3))
        options = ScoreOptions(bool(op.softcap), op.alibi, dtype if op.bias else "", op.sinks)
        bias = 0, op.q_len * op.kv_len, op.kv_len, 1
        scoring = Scoring(op.score_scale, options, op.softcap or 1.0, op.first_query, 0, bias)
        sides = op.batch, op.heads, op.heads // op.group, op.q_len, op.kv_len, op.head_dim
        return Sizes(*sides, strides, scoring, has_lse=op.lse or op.has_backward)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rows(self) -> int:
        """Of O."""
        return self.batch * self.heads * self.q_len

    def kernel_type(self, dtype: str) -> KernelType:
        return KernelType(dtype, self.head_dim, self.scoring.options)


class Jobs(NamedTuple):
    """What a launch must know of a plan's tables."""

    total: int
    batch: int  # The mask's, which is 1 if it doesn't differ by sequence.
    heads: int
    pack: int
    most_steps: int
    members: int = 1  # Each has so many rows of the tables.
    grain: int = 1
    long_jobs: int = 0
    are_even: bool = False
    slots: int = 0
    merges: int = 0

    @staticmethod
    def of(plan: JobTables, tables: Tables, mask: Mask) -> "Jobs":
        steps, merges = plan.steps, tables.get("merges", np.zeros((0, JOB_COLUMNS)))
        most, mean = int(steps.max()), float(steps.mean())
        balance = int(np.count_nonzero(steps > 2 * mean)), most <= 1.25 * mean
        layouts, merged = (mask.batch, mask.heads), (int(merges[:, SLOTS].sum()), len(merges))
        return Jobs(
            len(steps), *layouts, plan.pack, most, plan.members, plan.grain, *balance, *merged
        )


def table_name(part: Part, table: str) -> str:
    return table if part == "attention" else f"{part}.{table}"


def add_part(program: Program, part: Part, variant: Variant, sizes: Sizes, jobs: Jobs) -> None:
    """The backward pass by key must follow that by query."""
    rows, span = sizes.rows, sizes.kv_len * max(sizes.strides[5:9:3])
    if part == "dkv":
        rows = sizes.batch * sizes.kv_heads * sizes.kv_len
        span = sizes.q_len * max(sizes.strides[2::9])
    if rows >= 2**31:
        raise UsageError(f"batch x heads x tokens is {rows:,}, and must be under 2^31")
    if span > variant.longest_span:
        limit = f"this kernel's limit is {variant.longest_span:,}"
        raise UsageError(f"a head's tokens span {span:,} elements, and {limit}")
    program.kernels[part] = variant.kernel
    scalars = _of_arrays(sizes) | _of_jobs(part, sizes, jobs)
    if part == "attention":
        _add_forward(program, variant, sizes, jobs, scalars)
    else:
        _add_backward(program, part, variant, sizes, scalars)


def _add_forward(
    program: Program, variant: Variant, sizes: Sizes, jobs: Jobs, scalars: dict[str, float]
) -> None:
    unsplit = int(scalars["blocks"])
    splits = 1 if jobs.slots else _splits(variant, sizes, jobs.most_steps, unsplit)
    is_read_once = unsplit == sizes.batch * sizes.kv_heads
    scalars |= {
        "blocks": unsplit * splits,
        "has_lse": int(sizes.has_lse),
        "splits": splits,
        "splits_inverse": inverse(splits),
        # Keys that only one thread block reads needn't push anything else out of L2.
        "l2_policy": EVICT_FIRST if is_read_once else EVICT_NORMAL,
    }
    rows = sizes.rows * splits if splits > 1 else jobs.slots * int(scalars["repeats"])
    rooms = {"partial": sizes.head_dim * variant.item_bytes, "partial_statistics": 8}
    buffers = _partials(program, "attention", rows, rooms)
    buffers |= {} if sizes.has_lse else {"LSE": "jobs"}  # For what isn't used, any address will do.
    _launch(program, "attention", variant, buffers, scalars)
    target = scalars | {"length": sizes.q_len, "group": 1}
    if variant.combine and splits > 1:
        _add_combine(
            program, "combine", variant.combine, buffers | {"target": "O"}, target, sizes.rows
        )
    elif rows:
        _add_merge(program, "attention", variant, buffers | {"target": "O"}, target)


def _add_backward(
    program: Program, part: Part, variant: Variant, sizes: Sizes, scalars: dict[str, float]
) -> None:
    targets = {"partial": "dQ"} if part == "dq" else {"partial": "dK", "partial_dv": "dV"}
    rows = int(scalars["slot_count"] * scalars["repeats"])
    rooms = dict.fromkeys(targets, sizes.head_dim * variant.item_bytes)
    buffers = {table: table_name(part, table) for table in TABLES}
    buffers |= _partials(program, part, rows, rooms)
    if part == "dq":
        program.reserve("statistics", 2 * sizes.rows, 4, [])
        buffers |= {} if sizes.has_dlse else {"dLSE": "LSE"}
    scalars |= {
        "scale": sizes.scoring.scale,
        "has_dlse": int(sizes.has_dlse),
        "kv_head_rows": 1 if sizes.by_token else sizes.kv_len,
        "key_rows": sizes.kv_heads if sizes.by_token else 1,
    }
    _launch(program, part, variant, buffers, scalars)
    target = scalars | {"length": sizes.q_len, "group": 1, "has_lse": 0, "splits": 1}
    if part == "dkv":
        target |= {"heads": sizes.kv_heads, "length": sizes.kv_len, "group": sizes.group}
        target |= {"head_rows": scalars["kv_head_rows"], "query_rows": scalars["key_rows"]}
    for partial, name in targets.items() if rows else ():
        _add_merge(program, part, variant, {"partial": buffers[partial], "target": name}, target)
    if variant.sinks:
        program.kernels["dsinks"], heads = variant.sinks, sizes.heads
        program.steps.append(Step("dsinks", {}, blocks=heads, scalars=scalars | {"blocks": heads}))


def _partials(program: Program, part: Part, rows: int, rooms: dict[str, int]) -> dict[str, str]:
    """The buffers for so many results that are merged. `rooms` has the bytes of a row of each."""
    if rows >= 2**31:
        raise UsageError(f"the plan would merge {rows:,} rows, and the limit is 2^31")
    for name, size in rooms.items() if rows else ():
        program.reserve(table_name(part, name), rows, size, [])
    return {name: table_name(part, name if rows else "jobs") for name in rooms}


def _launch(
    program: Program,
    part: Part,
    variant: Variant,
    buffers: dict[str, str],
    scalars: dict[str, float],
) -> None:
    grid, taken = int(scalars["blocks"]), table_name(part, "jobs")
    if variant.clear and grid > variant.costs.workers:
        grid, taken = variant.costs.workers, f"taken.{_PARTS.index(part)}"
        if "clear" not in program.kernels:
            program.reserve("taken", len(_PARTS), 4, [(at, 1) for at in range(len(_PARTS))])
            program.kernels["clear"], blocks = variant.clear, len(_PARTS)
            program.steps.append(Step("clear", {}, blocks=blocks, scalars={"blocks": blocks}))
    slots = table_name(part, "slots" if scalars["slot_count"] else "jobs")
    buffers = buffers | {"taken": taken, "slots": slots}
    program.steps.append(Step(part, buffers, blocks=grid, scalars=scalars | {"grid": grid}))


def _add_merge(
    program: Program,
    part: Part,
    variant: Variant,
    buffers: dict[str, str],
    scalars: dict[str, float],
) -> None:
    buffers = buffers | {"merges": table_name(part, "merges")}
    rows = int(scalars["merge_count"] * scalars["repeats"])
    _add_combine(program, merge_name(part), variant.merge, buffers, scalars, rows)


def merge_name(part: Part) -> str:
    return "merge" if part == "attention" else "sum"


def _add_combine(
    program: Program,
    name: str,
    combine: Combine,
    buffers: dict[str, str],
    scalars: dict[str, float],
    rows: int,
) -> None:
    program.kernels[name], blocks = combine.kernel, math.ceil(rows / combine.rows)
    scalars = scalars | {"blocks": blocks, "merged_rows": rows}
    program.steps.append(Step(name, buffers, blocks=blocks, scalars=scalars))


def _of_arrays(sizes: Sizes) -> dict[str, float]:
    scoring = sizes.scoring
    return {
        **dict(zip(_STRIDES, sizes.strides, strict=False)),
        "batch": sizes.batch,
        "heads": sizes.heads,
        "kv_heads": sizes.kv_heads,
        "group": sizes.group,
        "group_inverse": inverse(sizes.group),
        "q_len": sizes.q_len,
        "kv_len": sizes.kv_len,
        "head_rows": 1 if sizes.by_token else sizes.q_len,
        "query_rows": sizes.heads if sizes.by_token else 1,
        "scale_log2": scoring.scale * LOG2_E,
    } | (_of_options(scoring) if scoring.options.changes_scores else {})


def _of_options(scoring: Scoring) -> dict[str, float]:
    return {
        **dict(zip(_BIAS_STRIDES, scoring.bias_strides, strict=True)),
        "softcap_log2": scoring.softcap * LOG2_E,
        "softcap_scale": scoring.scale / scoring.softcap,
        "slopes_batch_stride": scoring.slopes_stride,
        "first_query": scoring.first_query,
    }


def _of_jobs(part: Part, sizes: Sizes, jobs: Jobs) -> dict[str, float]:
    pack = sizes.group if part == "dkv" else jobs.pack
    head_repeats = sizes.heads * jobs.members // jobs.heads // pack
    repeats = sizes.batch // jobs.batch * head_repeats
    visited = sizes.q_len * sizes.group // jobs.members if part == "dkv" else sizes.kv_len
    divisors = {
        "job_count": jobs.total,
        "repeats": repeats,
        "head_repeats": head_repeats,
        "together": _together(visited * sizes.head_dim, jobs, repeats),
        "short_jobs": jobs.total - jobs.long_jobs,
    }
    return {
        **divisors,
        **{f"{name}_inverse": inverse(value) for name, value in divisors.items()},
        "blocks": jobs.total * repeats,
        "pack": pack,
        "pack_bits": (jobs.pack - 1).bit_length(),
        "slot_count": jobs.slots,
        "merge_count": jobs.merges,
        "members": jobs.members,
        "grain_bits": jobs.grain.bit_length() - 1,
        "long_jobs": jobs.long_jobs,
    }


def splits_keys(variant: Variant, q_len: int, kv_len: int) -> bool:
    """A few queries on many keys would leave most of a GPU idle, however the mask was planned."""
    return variant.combine is not None and kv_len >= 4 * q_len


def _splits(variant: Variant, sizes: Sizes, steps: int, blocks: int) -> int:
    if not splits_keys(variant, sizes.q_len, sizes.kv_len):
        return 1
    splits = max(1, min(variant.costs.workers // blocks, steps // _LEAST_STEPS_OF_A_SPLIT))
    each = ceil_div(steps, splits)
    return ceil_div(steps, each) if steps - each >= _STEPS_OF_A_LAUNCH else 1


def _together(elements: int, jobs: Jobs, repeats: int) -> int:
    """The more heads run side by side, the sooner their longer jobs start. L2 must hold them."""
    fit = _CACHED_BYTES // (4 * jobs.batch * jobs.heads * elements)
    most = 1 if jobs.are_even else max(1, min(fit, repeats))
    return max(count for count in range(1, most + 1) if repeats % count == 0)
