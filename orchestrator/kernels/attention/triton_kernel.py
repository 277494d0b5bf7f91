"""Block-sparse attention with an online softmax. A program is one job of one sequence and head.

kernels/attention/arguments.py describes the scalars, and planning/attention.py the tables.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)  # Of float32.
# A row's maximum is a rounded product, and a fused multiply-add subtracts it from an exact one.
# Past this score, the difference could take the weights out of range. Such scores are left
# unscaled: float32 has them in steps of 8 or more, so only their order has a meaning.
HUGE = tl.constexpr(2.0**26)
STATISTICS = tl.constexpr(4)  # After a part's outputs come its maximum and its sum.


@triton.jit
def quotient(number: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    product = (number.to(tl.uint32) * 2).to(tl.uint64) * inverse.to(tl.uint32).to(tl.uint64)
    return ((product >> 32).to(tl.uint32) >> (inverse >> 32).to(tl.uint32)).to(tl.int32)


@triton.jit
def gather_keys(
    keys: tl.tensor, step: tl.tensor, RUN: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    lane = tl.arange(0, STEP)
    if STEP // RUN <= 8:  # Loads of scalars take fewer instructions.
        first = tl.zeros((STEP,), tl.int32)
        for place in tl.static_range(STEP // RUN):
            found = tl.load(keys + step * (STEP // RUN) + place)
            first = tl.where(lane // RUN == place, found, first)
    else:
        first = tl.load(keys + step * (STEP // RUN) + lane // RUN)
    return first + lane % RUN


@triton.jit
def rows_of(
    matrix: tl.tensor, rows: tl.tensor, stride: tl.tensor, d: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    """Pointers to whole rows. Counting in ALIGN elements keeps an offset in one register."""
    pieces = (rows * (stride // ALIGN))[:, None] + (d // ALIGN)[None, :]
    return matrix + (pieces.to(tl.uint32).to(tl.int64) * ALIGN + (d % ALIGN)[None, :])


@triton.jit
def output_rows(
    entries: tl.tensor, first_row: tl.tensor, pack_bits: tl.tensor, q_len: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The modifier makes this a load of its own. The first one would hold registers in the loop."""
    entry = tl.load(entries, cache_modifier=".ca")
    row = first_row + (entry & ((1 << pack_bits) - 1)) * q_len + (entry >> pack_bits)
    return row.to(tl.int64), entry >= 0


@triton.jit
def scale_for(row_max: tl.tensor, scale_log2: tl.tensor) -> tl.tensor:
    """The scale, or 1 past HUGE. A comparison would take predicates, which the loop is short of."""
    is_huge = tl.clamp(tl.abs(row_max) * tl.maximum(scale_log2, 1.0) - HUGE, 0.0, 1.0)
    return is_huge + (1.0 - is_huge) * scale_log2


@triton.jit
def scaled(row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The maximum keeps the product from fusing with a later sum, so it is always rounded."""
    return tl.maximum(row_max * scale, LOWEST)


@triton.jit
def attention(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    O: tl.tensor,
    partial: tl.tensor,
    jobs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    bits: tl.tensor,
    q_batch_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_head_stride: tl.tensor,
    v_stride: tl.tensor,
    scale_log2: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    job_count: tl.tensor,
    head_repeats: tl.tensor,
    pack: tl.tensor,
    pack_bits: tl.tensor,
    grain_bits: tl.tensor,
    splits: tl.tensor,
    group_inverse: tl.tensor,
    head_repeats_inverse: tl.tensor,
    job_count_inverse: tl.tensor,
    splits_inverse: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    ALIGN: tl.constexpr,  # Every stride is a multiple of it.
) -> None:
    WORDS: tl.constexpr = (STEP + 31) // 32
    block = quotient(tl.program_id(0), splits_inverse)
    repeat, split = quotient(block, job_count_inverse), tl.program_id(0) - block * splits
    job, sequences = (
        (block - repeat * job_count).to(tl.int64),
        quotient(repeat, head_repeats_inverse),
    )
    jobs += job * 6
    sequence = (tl.load(jobs) + sequences).to(tl.int64)
    first_head = tl.load(jobs + 1) + (repeat - sequences * head_repeats) * pack
    share = quotient(tl.load(jobs + 4) + splits - 1, splits_inverse)
    skipped = tl.minimum(split * share, tl.load(jobs + 4))
    steps = tl.minimum(share, tl.load(jobs + 4) - skipped)
    whole, bands = tl.load(jobs + 3) - skipped, ROWS >> grain_bits
    keys += tl.load(jobs + 2) + skipped * (STEP // RUN)
    first_bits = tl.load(jobs + 5) - whole
    kv_head = quotient(first_head, group_inverse).to(tl.int64)
    K += tl.multiple_of(sequence * k_batch_stride + kv_head * k_head_stride, ALIGN)
    V += tl.multiple_of(sequence * v_batch_stride + kv_head * v_head_stride, ALIGN)

    y, x, d = tl.arange(0, ROWS), tl.arange(0, STEP), tl.arange(0, PADDED_DIM)
    queries += job * ROWS
    entry, first_row = tl.load(queries + y), (sequence * heads + first_head).to(tl.int32) * q_len
    query = (entry >> pack_bits).to(tl.int64)
    head = (first_head + (entry & ((1 << pack_bits) - 1))).to(tl.int64)
    inside = (entry >= 0)[:, None] & (d < DIM)[None, :]
    start = sequence * q_batch_stride + head * q_head_stride + query * q_stride
    q = tl.load(Q + tl.multiple_of(start, ALIGN)[:, None] + d[None, :], mask=inside, other=0.0)

    # A finite start keeps NaN away from a row whose first steps are all masked.
    row_max = tl.full((ROWS,), LOWEST, tl.float32)
    sums = tl.zeros((ROWS, 8), tl.float32)  # Threads add theirs up only at the end.
    out = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    # Looked up two steps ahead, the keys leave all of the pipeline's stages to K and V, and have
    # arrived when those need them.
    key = tl.minimum(gather_keys(keys, 0, RUN, STEP), kv_len - 1)
    coming = gather_keys(keys, 1, RUN, STEP)
    for step in range(steps):
        k = tl.load(rows_of(K, key, k_stride, d, ALIGN), mask=(d < DIM)[None, :], other=0.0)
        v = tl.load(rows_of(V, key, v_stride, d, ALIGN), mask=(d < DIM)[None, :], other=0.0)
        key = tl.minimum(coming, kv_len - 1)
        coming = gather_keys(keys, step + 2, RUN, STEP)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if step >= whole:
            words = tl.zeros((ROWS, STEP), tl.int32)
            for word in tl.static_range(WORDS):
                at = ((first_bits + step) * WORDS + word) * bands + (y >> grain_bits)
                found = tl.load(bits + at.to(tl.uint32))
                words = tl.where((x // 32 == word)[None, :], found[:, None], words)
            scores = tl.where((words & (1 << x % 32)[None, :]) != 0, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        scale = scale_for(new_max, scale_log2)
        shift = scaled(new_max, scale)
        weights = tl.exp2(scores * scale[:, None] - shift[:, None])
        row_scale = tl.exp2(scaled(row_max, scale) - shift)
        sums = sums * row_scale[:, None] + tl.sum(tl.reshape(weights, (ROWS, STEP // 8, 8)), 1)
        out = tl.dot(weights.to(v.dtype), v, out * row_scale[:, None], input_precision="ieee")
        row_max = new_max
    row_sum = tl.sum(sums, 1)
    if splits == 1:
        row, exists = output_rows(queries + y, first_row, pack_bits, q_len)
        out *= (1 / tl.where(row_sum > 0, row_sum, 1.0))[:, None]
        inside = exists[:, None] & (d < DIM)[None, :]
        tl.store(O + row[:, None] * DIM + d[None, :], out.to(O.dtype.element_ty), mask=inside)
    else:
        row, exists = output_rows(queries + y, first_row, pack_bits, q_len)
        part = partial + (row * splits + split) * (DIM + STATISTICS)
        tl.store(part[:, None] + d[None, :], out, mask=exists[:, None] & (d < DIM)[None, :])
        tl.store(part + DIM, row_max, mask=exists)
        tl.store(part + DIM + 1, row_sum, mask=exists)


@triton.jit
def combine(
    O: tl.tensor,
    partial: tl.tensor,
    splits: tl.tensor,
    scale_log2: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Merges the parts of one row whose keys were split among programs."""
    PARTS: tl.constexpr = 32
    row, s, d = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, PADDED_DIM)
    partial += row * splits * (DIM + STATISTICS)
    maxima = tl.full((PARTS,), LOWEST, tl.float32)
    for first in range(0, splits, PARTS):
        part = partial + (first + s) * (DIM + STATISTICS)
        maxima = tl.maximum(maxima, tl.load(part + DIM, mask=first + s < splits, other=LOWEST))
    row_max = tl.max(maxima, 0)
    scale = scale_for(row_max, scale_log2)
    sums, outs = tl.zeros((PARTS,), tl.float32), tl.zeros((PARTS, PADDED_DIM), tl.float32)
    for first in range(0, splits, PARTS):
        part, exists = partial + (first + s) * (DIM + STATISTICS), first + s < splits
        own_max = tl.load(part + DIM, mask=exists, other=LOWEST)
        weight = tl.exp2(scaled(own_max, scale) - scaled(row_max, scale))
        sums += tl.load(part + DIM + 1, mask=exists, other=0.0) * weight
        inside = exists[:, None] & (d < DIM)[None, :]
        outs += tl.load(part[:, None] + d[None, :], mask=inside, other=0.0) * weight[:, None]
    row_sum = tl.sum(sums, 0)
    out = tl.sum(outs, 0) / tl.where(row_sum > 0, row_sum, 1.0)
    tl.store(O + row * DIM + d, out.to(O.dtype.element_ty), mask=d < DIM)
