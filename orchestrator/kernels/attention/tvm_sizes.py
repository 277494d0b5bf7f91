"""The constants that TVM's attention kernels share. planning/attention.py has their tables."""

import math
from dataclasses import dataclass

from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Problem

LAYOUT, START, WHOLE_STEPS, STEPS, FIRST_BITS = range(5)  # The columns of the table of jobs.


@dataclass(frozen=True)
class Sizes:
    """Each of `repeats` x `layouts` heads of queries runs the jobs of its layout."""

    q_len: int
    kv_len: int
    head_dim: int
    block_n: int  # The keys of one block.
    group: int  # So many heads of queries share one of keys and values.
    layouts: int
    repeats: int

    @property
    def scale_log2(self) -> float:
        return math.log2(math.e) / math.sqrt(self.head_dim)


def sizes_of(problem: Problem) -> Sizes:
    op = problem.op
    assert isinstance(op, Attention)
    heads = op.group, problem.layouts, problem.repeats
    return Sizes(op.q_len, op.kv_len, op.head_dim, op.block_n, *heads)
