"""The launches of one call of attention.

A build depends on the dtype, the head size and the tile's shape. All else is worked out here, and
reaches the kernels as tables and scalars. A buffer that a launch doesn't use gets any address.
"""

import math

from orchestrator.kernels.attention.arguments import TABLES, inverse, strides_of
from orchestrator.kernels.attention.call import (
    BACKWARD,
    FORWARD,
    Combine,
    Jobs,
    Part,
    Scoring,
    Sizes,
    Variant,
    table_name,
)
from orchestrator.kernels.common.pipeline import EVICT_FIRST, EVICT_NORMAL
from orchestrator.kernels.common.program import Program, Step
from orchestrator.kernels.common.softmax import LOG2_E
from orchestrator.kernels.common.space import ceil_div
from orchestrator.util.errors import UsageError

Buffers = dict[str, str]
Scalars = dict[str, float]

_PARTS = FORWARD + BACKWARD
_CACHED_BYTES = 2**24  # Of keys and values, in L2.
# Splitting a job's keys costs a second launch, which takes about as long as so many steps.
_STEPS_OF_A_LAUNCH = 8
_LEAST_STEPS_OF_A_SPLIT = 2
_STRIDES = [stride for name in ("Q", "K", "V", "dO") for stride in strides_of(name)]
_BIAS_STRIDES = [f"bias_{axis}_stride" for axis in ("batch", "head", "query", "key")]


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
    launches = _Launches(program, part, variant, sizes, jobs)
    if part == "attention":
        launches.add_forward()
    else:
        launches.add_backward()


def merge_name(part: Part) -> str:
    """Of its kernel that merges results, in a program."""
    return "merge" if part == "attention" else "sum"


class _Launches:
    """Those of one part."""

    def __init__(
        self, program: Program, part: Part, variant: Variant, sizes: Sizes, jobs: Jobs
    ) -> None:
        self._program, self._part, self._variant = program, part, variant
        self._sizes, self._jobs = sizes, jobs
        self._scalars = _of_arrays(sizes) | _of_jobs(part, sizes, jobs)
        self._slots = jobs.slots * int(self._scalars["repeats"])
        self._row_bytes = sizes.head_dim * variant.item_bytes

    def add_forward(self) -> None:
        sizes, unsplit = self._sizes, int(self._scalars["blocks"])
        splits = _splits(self._variant, sizes, self._jobs.most_steps, unsplit)
        is_read_once = unsplit == sizes.batch * sizes.kv_heads
        self._scalars |= {
            "blocks": unsplit * splits,
            "has_lse": int(sizes.has_lse),
            "splits": splits,
            "splits_inverse": inverse(splits),
            # Keys that only one thread block reads needn't push anything else out of L2.
            "l2_policy": EVICT_FIRST if is_read_once else EVICT_NORMAL,
        }
        rows = sizes.rows * splits if splits > 1 else self._slots
        buffers = self._partials(rows, partial=self._row_bytes, partial_statistics=8)
        buffers |= {} if sizes.has_lse else {"LSE": "jobs"}
        self._add_main(buffers)
        buffers, target = buffers | {"target": "O"}, {"length": sizes.q_len, "group": 1}
        if self._variant.combine and splits > 1:
            self._add_combine("combine", self._variant.combine, buffers, sizes.rows, **target)
        else:
            self._add_merge(buffers, **target)

    def add_backward(self) -> None:
        program, sizes, by_key = self._program, self._sizes, self._part == "dkv"
        targets = {"partial": "dK", "partial_dv": "dV"} if by_key else {"partial": "dQ"}
        buffers = self._partials(self._slots, **dict.fromkeys(targets, self._row_bytes))
        if not by_key:
            program.reserve("statistics", 2 * sizes.rows, 4, [])
            buffers |= {} if sizes.has_dlse else {"dLSE": "LSE"}
        head_rows, key_rows = (1, sizes.kv_heads) if sizes.by_token else (sizes.kv_len, 1)
        self._scalars |= {
            "scale": sizes.scoring.scale,
            "has_dlse": int(sizes.has_dlse),
            "kv_head_rows": head_rows,
            "key_rows": key_rows,
        }
        self._add_main(buffers | {table: table_name(self._part, table) for table in TABLES})
        target = {"length": sizes.q_len, "group": 1, "has_lse": 0, "splits": 1}
        if by_key:
            target |= {"heads": sizes.kv_heads, "length": sizes.kv_len, "group": sizes.group}
            target |= {"head_rows": head_rows, "query_rows": key_rows}
        for partial, name in targets.items():
            self._add_merge({"partial": buffers[partial], "target": name}, **target)
        if self._variant.sinks:
            program.kernels["dsinks"] = self._variant.sinks
            self._add("dsinks", {}, sizes.heads, blocks=sizes.heads)

    def _partials(self, rows: int, **row_bytes: int) -> Buffers:
        """The buffers for so many results that are merged."""
        if rows >= 2**31:
            raise UsageError(f"the plan would merge {rows:,} rows, and the limit is 2^31")
        for name, size in row_bytes.items() if rows else ():
            self._program.reserve(table_name(self._part, name), rows, size, [])
        return {name: table_name(self._part, name if rows else "jobs") for name in row_bytes}

    def _add_main(self, buffers: Buffers) -> None:
        """One launch zeroes the counts of all parts whose thread blocks take several jobs."""
        program, part, variant = self._program, self._part, self._variant
        grid, taken = int(self._scalars["blocks"]), table_name(part, "jobs")
        if variant.clear and grid > variant.costs.workers:
            grid, taken, count = variant.costs.workers, f"taken.{_PARTS.index(part)}", len(_PARTS)
            if "clear" not in program.kernels:
                program.reserve("taken", count, 4, [(at, 1) for at in range(count)])
                program.kernels["clear"] = variant.clear
                program.steps.append(Step("clear", {}, blocks=count, scalars={"blocks": count}))
        program.kernels[part], slots = variant.kernel, "slots" if self._slots else "jobs"
        self._add(
            part, buffers | {"taken": taken, "slots": table_name(part, slots)}, grid, grid=grid
        )

    def _add_merge(self, buffers: Buffers, **scalars: int) -> None:
        if rows := self._jobs.merges * int(self._scalars["repeats"]):
            buffers = buffers | {"merges": table_name(self._part, "merges")}
            self._add_combine(merge_name(self._part), self._variant.merge, buffers, rows, **scalars)

    def _add_combine(
        self, name: str, combine: Combine, buffers: Buffers, rows: int, **scalars: int
    ) -> None:
        self._program.kernels[name], blocks = combine.kernel, math.ceil(rows / combine.rows)
        self._add(name, buffers, blocks, **scalars, blocks=blocks, merged_rows=rows)

    def _add(self, name: str, buffers: Buffers, blocks: int, /, **scalars: int) -> None:
        step = Step(name, buffers, blocks=blocks, scalars=self._scalars | scalars)
        self._program.steps.append(step)


def _of_arrays(sizes: Sizes) -> Scalars:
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


def _of_options(scoring: Scoring) -> Scalars:
    return {
        **dict(zip(_BIAS_STRIDES, scoring.bias_strides, strict=True)),
        "softcap_log2": scoring.softcap * LOG2_E,
        "softcap_scale": scoring.scale / scoring.softcap,
        "slopes_batch_stride": scoring.slopes_stride,
        "first_query": scoring.first_query,
    }


def _of_jobs(part: Part, sizes: Sizes, jobs: Jobs) -> Scalars:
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
