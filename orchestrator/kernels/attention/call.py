"""The launches of one call of attention, for a sweep and for `nn.attention` alike.

A build depends on the dtype, the head size and the tile's shape. All else is worked out here, and
reaches the kernels as tables and scalars.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.kernels.attention.arguments import STATISTICS, inverse
from orchestrator.kernels.common.pipeline import EVICT_FIRST, EVICT_NORMAL
from orchestrator.kernels.common.program import Kernel, Program, Step
from orchestrator.kernels.common.space import Params, ceil_div
from orchestrator.masks.mask import Mask
from orchestrator.ops.attention import Attention
from orchestrator.planning.attention import AttentionPlan, JobShape
from orchestrator.planning.similarity import Order
from orchestrator.util.errors import UsageError

_CACHED_BYTES = 2**24  # Of keys and values, in L2.
# Splitting a job's keys costs a second launch, which takes about as long as so many steps.
_STEPS_OF_A_LAUNCH = 8
_LEAST_STEPS_OF_A_SPLIT = 2
_DIVISORS = "group", "repeats", "head_repeats", "together", "job_count", "splits"
_STRIDES = [f"{name}{axis}_stride" for name in "qkv" for axis in ("_batch", "_head", "")]


@dataclass(frozen=True)
class Variant:
    """A back end's kernels for one dtype, head size and tile shape."""

    params: Params
    shape: JobShape
    attention: Kernel
    order: Callable[[np.ndarray], Order]  # Of the jobs, from their numbers of steps.
    by_query: bool = False  # It needs bits for each row.
    longest_span: float = math.inf  # Of a head's keys or values, in elements.
    slots: int = 0  # The thread blocks that the device runs at once.
    combine: Kernel | None = None  # It merges the parts of jobs whose keys were split.


class Sizes(NamedTuple):
    """Of one call's arrays."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    strides: tuple[int, ...]  # Of the first three axes of Q, K and V.
    scale: float  # It is positive.

    @staticmethod
    def of(op: Attention) -> "Sizes":
        """For contiguous arrays."""
        shapes = op.input_shapes().values()
        strides = tuple(math.prod(shape[axis:]) for shape in shapes for axis in (1, 2, 3))
        heads = op.heads, op.heads // op.group
        return Sizes(op.batch, *heads, op.q_len, op.kv_len, op.head_dim, strides, op.head_dim**-0.5)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


class Jobs(NamedTuple):
    """What a launch must know of a plan's tables."""

    total: int
    batch: int  # The mask's, which is 1 if it doesn't differ by sequence.
    heads: int
    pack: int
    most_steps: int
    grain: int = 1
    long_jobs: int = 0
    are_even: bool = False

    @staticmethod
    def of(plan: AttentionPlan, mask: Mask) -> "Jobs":
        steps = plan.steps
        most, mean = int(steps.max()), float(steps.mean())
        long_jobs = int(np.count_nonzero(steps > 2 * mean))
        layouts = mask.batch, mask.heads
        return Jobs(
            len(steps), *layouts, plan.pack, most, plan.grain, long_jobs, most <= 1.25 * mean
        )


def add_attention(program: Program, variant: Variant, sizes: Sizes, jobs: Jobs) -> None:
    if (rows := sizes.batch * sizes.heads * sizes.q_len) >= 2**31:
        raise UsageError(f"batch x heads x queries is {rows:,}, and must be under 2^31")
    if (span := sizes.kv_len * max(sizes.strides[5::3])) > variant.longest_span:
        limit = f"this kernel's limit is {variant.longest_span:,}"
        raise UsageError(f"a head's keys or values span {span:,} elements, and {limit}")
    head_repeats = sizes.heads // jobs.heads // jobs.pack
    repeats = sizes.batch // jobs.batch * head_repeats
    splits = _splits(variant, sizes, jobs.most_steps, jobs.total * repeats)
    blocks = jobs.total * repeats * splits
    is_read_once = jobs.total * repeats == sizes.batch * sizes.kv_heads
    scalars: dict[str, float] = {
        **dict(zip(_STRIDES, sizes.strides, strict=True)),
        "scale_log2": sizes.scale * math.log2(math.e),
        "heads": sizes.heads,
        "group": sizes.group,
        "q_len": sizes.q_len,
        "kv_len": sizes.kv_len,
        "blocks": blocks,
        "job_count": jobs.total,
        "repeats": repeats,
        "head_repeats": head_repeats,
        "pack": jobs.pack,
        "pack_bits": (jobs.pack - 1).bit_length(),
        "grain_bits": jobs.grain.bit_length() - 1,
        "splits": splits,
        "long_jobs": jobs.long_jobs,
        "together": _together(sizes, jobs, repeats),
        # Keys that only one thread block reads needn't push anything else out of L2.
        "l2_policy": EVICT_FIRST if is_read_once else EVICT_NORMAL,
    }
    divisors = {name: scalars[name] for name in _DIVISORS}
    divisors["short_jobs"] = jobs.total - jobs.long_jobs
    scalars |= {f"{name}_inverse": inverse(int(value)) for name, value in divisors.items()}
    program.kernels["attention"] = variant.attention
    unused = {"partial": "jobs"} if splits == 1 else {}  # Any address will do.
    program.steps.append(Step("attention", unused, blocks=blocks, scalars=scalars))
    if variant.combine and splits > 1:
        program.reserve("partial", rows * splits * (sizes.head_dim + STATISTICS), 4, [])
        program.kernels["combine"] = variant.combine
        scalars = {"blocks": rows, "splits": splits, "scale_log2": scalars["scale_log2"]}
        program.steps.append(Step("combine", {}, blocks=rows, scalars=scalars))


def _splits(variant: Variant, sizes: Sizes, steps: int, blocks: int) -> int:
    """A few queries on many keys would leave most of a GPU idle."""
    if not variant.combine or sizes.kv_len < 4 * sizes.q_len:
        return 1
    splits = max(1, min(variant.slots // blocks, steps // _LEAST_STEPS_OF_A_SPLIT))
    each = ceil_div(steps, splits)
    return ceil_div(steps, each) if steps - each >= _STEPS_OF_A_LAUNCH else 1


def _together(sizes: Sizes, jobs: Jobs, repeats: int) -> int:
    """The more heads run side by side, the sooner their longer jobs start. L2 must hold them."""
    fit = _CACHED_BYTES // (4 * jobs.batch * jobs.heads * sizes.kv_len * sizes.head_dim)
    most = 1 if jobs.are_even else max(1, min(fit, repeats))
    return max(count for count in range(1, most + 1) if repeats % count == 0)
