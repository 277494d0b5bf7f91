"""Merges the parts of rows whose keys were split among thread blocks.

A warp has four values of a row, and its lanes share the parts.
"""

import operator

import numpy as np

from orchestrator.kernels.attention.arguments import ROW_MAX, ROW_SUM, STATISTICS, wide
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    allocate,
    let,
    maximum,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.softmax import GPU, finish


def combine(
    O: Buffer,
    LSE: Buffer,
    partial: Buffer,
    blocks: Value,
    splits: Value,
    has_lse: Value,
    heads: Value,
    head_rows: Value,
    sinks: Buffer | None = None,
    *,
    head_dim: int,
) -> None:
    threads = cuda.launch(blocks, 8 * head_dim)
    row, lane, piece = wide(threads.block), let(threads.thread % 32), let(threads.thread // 32)
    row_max = Variable("float32", float(np.finfo(np.float32).min))
    row_sum, acc = Variable("float32", 0), allocate("float32", 4)
    acc.fill(0)

    def raise_max(other: Value) -> None:
        new_max = let(maximum(row_max, other))
        row_scale = let(cuda.exp2(row_max - new_max))
        row_max.set(new_max)
        row_sum.set(row_sum * row_scale)
        for i in unroll(4):
            acc[i] *= row_scale

    for turn in serial((splits + 31 - lane) // 32):
        first = let((row * wide(splits) + wide(turn * 32 + lane)) * ((head_dim + STATISTICS) // 4))
        statistics = partial.load_piece(first + head_dim // 4, 4)
        values = partial.load_piece(first + wide(piece), 4)
        raise_max(statistics[ROW_MAX])
        weight = let(cuda.exp2(statistics[ROW_MAX] - row_max))
        row_sum.set(row_sum + statistics[ROW_SUM] * weight)
        for i in unroll(4):
            acc[i] += values[i] * weight
    highest = Variable("float32", row_max)
    cuda.across_lanes(highest, maximum, 32)
    raise_max(highest)
    cuda.across_lanes(row_sum, operator.add, 32)
    sink = sinks[threads.block // head_rows % heads] if sinks else None
    ending = finish(row_max, row_sum, sink, GPU)
    with when((has_lse != 0) & (threads.thread == 0)):
        LSE[row] = ending.lse()
    for i in unroll(4):
        total = Variable("float32", acc[i])
        cuda.across_lanes(total, operator.add, 32)
        with when(lane == i):
            O[row * head_dim + wide(piece * 4 + i)] = (total * ending.scale).to(O.dtype)
