"""SDDMM by entry: the dot product of a row of W and a row of I, for each entry of the mask.

All entries cost the same, so the work is even however skewed the rows are. The tables have each
entry's two rows, and are padded with zeros to whole batches.
"""

import functools
import operator

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    allocate,
    divide,
    let,
    minimum,
    parallel,
    serial,
    unroll,
    vector_of,
    when,
)
from orchestrator.kernels.common.vectors import (
    CACHE_LINE,
    prefetch,
    span,
    splat,
    store_lanes,
    transposed,
)
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import LOOK_AHEAD, THREADS, wide


def sampled_on_cpu(
    W: Buffer,
    I: Buffer,
    O: Buffer,
    entry_rows: Buffer,
    columns: Buffer,
    entries: Value,
    entry_blocks: Value,
    w_stride: Value,
    i_stride: Value,
    blocks: Value,
    *,
    k: int,
    lanes: int,
    prefetches: int,
) -> None:
    """A batch has an entry for each lane. Their sums are transposed, and then added."""
    kind = vector_of("float32", lanes)
    for block in parallel(blocks):
        repeat, own = divide(block, entry_blocks)
        sums, rests = allocate(kind, lanes), allocate("float32", lanes)
        for batch in serial((minimum(THREADS, entries - own * THREADS) + lanes - 1) // lanes):
            first = let(own * THREADS + batch * lanes)
            for e in serial(lanes, rolled=True):
                w = let(wide(repeat) * w_stride + wide(entry_rows[first + e]) * k)
                i = let(wide(repeat) * i_stride + wide(columns[first + e]) * k)
                if prefetches:
                    later = let(wide(repeat) * i_stride + wide(columns[first + e + LOOK_AHEAD]) * k)
                    for offset in range(0, min(k, 16 * CACHE_LINE), CACHE_LINE):
                        prefetch(I.address(later + offset), cache=1)
                chains = [Variable(kind, 0) for _ in range(4 if k >= 16 * lanes else 1)]

                def add(chain: Variable, at: Value | int) -> None:
                    chain.set(chain + W[span(w + at, lanes)] * I[span(i + at, lanes)])

                step = len(chains) * lanes
                for turn in serial(k // step):
                    for number, chain in enumerate(chains):
                        add(chain, wide(turn * step + number * lanes))
                for at in range(k // step * step, k - lanes + 1, lanes):
                    add(chains[0], at)
                sums[e] = functools.reduce(operator.add, chains)
                rests[e] = 0
                for rest in serial(k // lanes * lanes, k):
                    rests[e] = rests[e] + W[w + wide(rest)] * I[i + wide(rest)]
            total = let(sum(transposed(sums.slice(0, lanes)), rests[span(0, lanes)]))
            target = let(wide(repeat) * wide(entries) + wide(first))
            store_lanes(O, target, total, span(first, lanes) < splat(entries, lanes))


def sampled_on_gpu(
    W: Buffer,
    I: Buffer,
    O: Buffer,
    entry_rows: Buffer,
    columns: Buffer,
    entries: Value,
    entry_blocks: Value,
    w_stride: Value,
    i_stride: Value,
    blocks: Value,
    *,
    k: int,
    unit: int,
    lanes: int,
    batch: int,
) -> None:
    """So many `lanes` share a `batch` of entries, and each loads a `unit` of k at a time."""
    block, thread, _ = cuda.launch(blocks, THREADS)
    repeat, own = divide(block, entry_blocks)
    first, lane = let((own * (THREADS // lanes) + thread // lanes) * batch), let(thread % lanes)
    units, places = k // unit, [let(minimum(first + e, entries - 1)) for e in range(batch)]
    w_rows = [let(wide(repeat) * (w_stride // unit) + wide(entry_rows[e]) * units) for e in places]
    i_rows = [let(wide(repeat) * (i_stride // unit) + wide(columns[e]) * units) for e in places]
    sums = [Variable("float32", 0) for _ in range(batch)]
    for turn in serial(-(-units // lanes)):
        at = let(wide(turn * lanes + lane))
        with when(units % lanes == 0 or at < units):
            pairs = [
                (W.load_piece(w + at, unit), I.load_piece(i + at, unit))
                for w, i in zip(w_rows, i_rows, strict=True)
            ]
            for total, (w, i) in zip(sums, pairs, strict=True):
                for j in unroll(unit):
                    total.set(total + w[j].to("float32") * i[j].to("float32"))
    for e, total in enumerate(sums):
        cuda.across_lanes(total, operator.add, lanes)
        with when((lane == e % lanes) & (first + e < entries)):
            O[wide(repeat) * wide(entries) + wide(first + e)] = total.to(O.dtype)
