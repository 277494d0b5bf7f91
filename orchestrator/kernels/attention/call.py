"""What describes one call of attention, for a sweep and for `nn.attention` alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from orchestrator.kernels.attention.arguments import (
    ScoreOptions,
)
from orchestrator.kernels.common.program import Kernel
from orchestrator.kernels.common.space import Params
from orchestrator.masks.mask import Mask
from orchestrator.ops.attention import Attention
from orchestrator.planning.attention.costs import Costs
from orchestrator.planning.attention.tables import JOB_COLUMNS, SLOTS, JobShape, JobTables
from orchestrator.planning.planners import Tables
from orchestrator.planning.similarity import Order

# The kernels that run a table's jobs: the forward pass, and the backward pass by query and by key.
Part = Literal["attention", "dq", "dkv"]
FORWARD: tuple[Part, ...] = ("attention",)
BACKWARD: tuple[Part, ...] = "dq", "dkv"
PRODUCTS: dict[Part, int] = {"attention": 2, "dq": 3, "dkv": 4}  # Of a step.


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
