"""Merges the results of rows that were in several jobs, or whose job's keys were split.

Outputs are weighted by their parts' maxima and sums, and gradients are added. On a GPU a thread has
eight values of a row. Split keys give a few rows many parts, so there a warp shares them.
"""

import operator
from collections.abc import Iterator
from typing import Any

from orchestrator.kernels.attention.arguments import ROW_MAX, ROW_SUM, CombineArguments, wide
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Value,
    Variable,
    allocate,
    divide,
    let,
    maximum,
    once,
    parallel,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.softmax import CPU, GPU, LOWEST, finish
from orchestrator.planning.attention.tables import (
    ENTRY,
    FIRST_SLOT,
    HEAD,
    JOB_COLUMNS,
    SEQUENCE,
    SLOTS,
)

THREADS = 256
# TVM's simplifier would write these scalar series out inside each other, and never end.
_CPU = CPU._replace(exp2=lambda x: once(CPU.exp2(once(x))), log2=lambda x: CPU.log2(once(x)))


def threads_of_a_row(head_dim: int, by_table: bool) -> int:
    return head_dim // 8 * (1 if by_table else 32)


def combine(*, head_dim: int, on_gpu: bool, is_scaled: bool, **arguments: Any) -> None:
    """`is_scaled` says whether the maxima have been multiplied by `scale_log2`."""
    a = CombineArguments(**arguments)
    if not on_gpu:
        for number in parallel(a.merged_rows):
            _merge(a, head_dim, is_scaled, number, let(0), let(0), on_gpu)
        return
    block, thread, _ = cuda.launch(a.blocks, THREADS)
    index, each = (
        let(wide(block) * THREADS + wide(thread)),
        threads_of_a_row(head_dim, bool(a.merges)),
    )
    number, own = let((index // each).to("int32")), let((index % each).to("int32"))
    with when(number < a.merged_rows):
        piece, lane = (own, let(0)) if a.merges else (let(own // 32), let(own % 32))
        _merge(a, head_dim, is_scaled, number, piece, lane, on_gpu)


def _located(a: CombineArguments, number: Value) -> tuple[Value, Value, Value]:
    """The row of the target, its first row of `partial`, and how many it has there."""
    if not a.merges:
        return number, let(wide(number) * wide(a.splits)), a.splits
    repeat, merge = divide(number, a.merge_count)
    sequences, packs = divide(repeat, a.head_repeats)
    sequence, head, entry, first, count = (
        let(a.merges[wide(merge) * JOB_COLUMNS + column])
        for column in (SEQUENCE, HEAD, ENTRY, FIRST_SLOT, SLOTS)
    )
    head = divide(head + packs * a.pack + (entry & ((1 << a.pack_bits) - 1)), a.group)[0]
    row = (sequence + sequences) * a.heads * a.length + head * a.head_rows
    row = let(row + (entry >> a.pack_bits) * a.query_rows)
    return row, let(wide(repeat) * wide(a.slot_count) + wide(first)), count


def _merge(
    a: CombineArguments,
    head_dim: int,
    is_scaled: bool,
    number: Value,
    piece: Value,
    lane: Value,
    on_gpu: bool,
) -> None:
    f, width, each = (GPU, 8, unroll) if on_gpu else (_CPU, head_dim, serial)
    (row, first, count), lanes = _located(a, number), 1 if a.merges else 32
    statistics, scale = a.partial_statistics, 1.0 if is_scaled else a.scale_log2
    row_max, row_sum = Variable("float32", LOWEST), Variable("float32", 0)
    acc = allocate("float32", width)

    def parts() -> Iterator[Value]:
        for turn in serial((count + (lanes - 1) - lane) // lanes):
            yield let(first + wide(turn * lanes + lane))

    for part in parts() if statistics else ():
        row_max.set(maximum(row_max, statistics[part * 2 + ROW_MAX]))
    cuda.across_lanes(row_max, maximum, lanes)
    for i in each(width):
        acc[i] = 0
    for part in parts():
        weight: Value | float = 1.0
        if statistics:
            share = f.exp2(let((statistics[part * 2 + ROW_MAX] - row_max) * scale))
            weight = let(share * statistics[part * 2 + ROW_SUM])
            row_sum.set(row_sum + weight)
        own = on_gpu and a.partial.load_piece(part * (head_dim // 8) + wide(piece), 8)
        for i in each(width):
            value = own[i] if own else a.partial[part * head_dim + wide(i)]
            acc[i] += value.to("float32") * weight
    cuda.across_lanes(row_sum, operator.add, lanes)
    row_scale: Value | float = 1.0
    if statistics:
        sink = a.sinks[row // a.head_rows % a.heads] if a.sinks else None
        ending = finish(maximum(row_max * scale, LOWEST), row_sum, sink, f)
        row_scale = ending.scale
        with when((a.has_lse != 0) & (piece + lane == 0)):
            a.LSE[wide(row)] = ending.lse()
    merged = allocate(a.target.dtype, width)
    for i in each(width):
        total = Variable("float32", acc[i])
        cuda.across_lanes(total, operator.add, lanes)
        merged[i] = (total * row_scale).to(merged.dtype)
    if on_gpu:
        with when(lane == 0):
            a.target.store_piece(wide(row) * (head_dim // 8) + wide(piece), merged)
    for i in () if on_gpu else serial(width):
        a.target[wide(row) * head_dim + wide(i)] = merged[i]
