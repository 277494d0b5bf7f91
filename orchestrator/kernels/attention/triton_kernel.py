"""Block-sparse attention with an online softmax. A program is one job of one sequence and head.

kernels/attention/arguments.py describes the scalars, and planning/attention/tables.py the tables.
"""

import triton
import triton.language as tl

from orchestrator.kernels.attention.triton_common_kernel import (
    LOG2_E,
    changed,
    gather_keys,
    masked,
    quotient,
    rows_of,
    slots_of,
    store_rows,
)

LOWEST = tl.constexpr(-3.4028234663852886e38)  # Of float32.
# A row's maximum is a rounded product, and a fused multiply-add subtracts it from an exact one.
# Past this score, the difference could take the weights out of range. Such scores are left
# unscaled: float32 has them in steps of 8 or more, so only their order has a meaning.
HUGE = tl.constexpr(2.0**26)


@triton.jit
def output_rows(
    entries: tl.tensor,
    first_row: tl.tensor,
    pack_bits: tl.tensor,
    head_rows: tl.tensor,
    query_rows: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The modifier makes this a load of its own. The first one would hold registers in the loop."""
    entry = tl.load(entries, cache_modifier=".ca")
    row = (
        first_row + (entry & ((1 << pack_bits) - 1)) * head_rows + (entry >> pack_bits) * query_rows
    )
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
def with_sink(
    row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The maximum and the sum with one more logit, and the scale that this gives the outputs."""
    new_max = tl.maximum(row_max, sink * LOG2_E)
    row_scale = tl.exp2(row_max - new_max)
    return new_max, row_sum * row_scale + tl.exp2(sink * LOG2_E - new_max), row_scale


@triton.jit
def attention(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    O: tl.tensor,
    LSE: tl.tensor,
    partial: tl.tensor,
    partial_statistics: tl.tensor,
    slots: tl.tensor,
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
    head_rows: tl.tensor,
    query_rows: tl.tensor,
    has_lse: tl.tensor,
    scale_log2: tl.tensor,
    heads: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    job_count: tl.tensor,
    slot_count: tl.tensor,
    head_repeats: tl.tensor,
    pack: tl.tensor,
    pack_bits: tl.tensor,
    grain_bits: tl.tensor,
    splits: tl.tensor,
    group_inverse: tl.tensor,
    head_repeats_inverse: tl.tensor,
    job_count_inverse: tl.tensor,
    splits_inverse: tl.tensor,
    softcap_log2: tl.tensor,
    softcap_scale: tl.tensor,
    slopes: tl.tensor,
    slopes_batch_stride: tl.tensor,
    first_query: tl.tensor,
    bias: tl.tensor,
    bias_batch_stride: tl.tensor,
    bias_head_stride: tl.tensor,
    bias_query_stride: tl.tensor,
    bias_key_stride: tl.tensor,
    sinks: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    ALIGN: tl.constexpr,  # Every stride is a multiple of it.
    OPTIONS: tl.constexpr,  # Its bits stand for the softcap, ALiBi and the bias.
) -> None:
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
    whole = tl.load(jobs + 3) - skipped
    keys += tl.load(jobs + 2) + skipped * (STEP // RUN)
    first_bits = tl.load(jobs + 5) - whole
    kv_head = quotient(first_head, group_inverse).to(tl.int64)
    K += tl.multiple_of(sequence * k_batch_stride + kv_head * k_head_stride, ALIGN)
    V += tl.multiple_of(sequence * v_batch_stride + kv_head * v_head_stride, ALIGN)

    y, d = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    queries += job * ROWS
    entry = tl.load(queries + y)
    first_row = (sequence * heads).to(tl.int32) * q_len + first_head * head_rows
    query = (entry >> pack_bits).to(tl.int64)
    head = (first_head + (entry & ((1 << pack_bits) - 1))).to(tl.int64)
    inside = (entry >= 0)[:, None] & (d < DIM)[None, :]
    start = sequence * q_batch_stride + head * q_head_stride + query * q_stride
    q = tl.load(Q + tl.multiple_of(start, ALIGN)[:, None] + d[None, :], mask=inside, other=0.0)

    softmax_scale = 1.0 if OPTIONS else scale_log2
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
        column, key = key, tl.minimum(coming, kv_len - 1)
        coming = gather_keys(keys, step + 2, RUN, STEP)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if step >= whole:
            scores = masked(scores, bits, first_bits + step, grain_bits, ROWS, STEP)
        if OPTIONS:
            scores, _ = changed(
                scores,
                sequence,
                tl.where(entry >= 0, head, 0)[:, None],
                tl.maximum(query, 0)[:, None],
                column[None, :],
                scale_log2,
                (softcap_log2, softcap_scale),
                (slopes, slopes_batch_stride, first_query),
                (bias, bias_batch_stride, bias_head_stride, bias_query_stride, bias_key_stride),
                OPTIONS,
            )
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        scale = scale_for(new_max, softmax_scale)
        shift = scaled(new_max, scale)
        weights = tl.exp2(scores * scale[:, None] - shift[:, None])
        row_scale = tl.exp2(scaled(row_max, scale) - shift)
        sums = sums * row_scale[:, None] + tl.sum(tl.reshape(weights, (ROWS, STEP // 8, 8)), 1)
        out = tl.dot(weights.to(v.dtype), v, out * row_scale[:, None], input_precision="ieee")
        row_max = new_max
    row_sum = tl.sum(sums, 1)
    row, exists = output_rows(queries + y, first_row, pack_bits, head_rows, query_rows)
    slot = slots_of(slots + job * ROWS, y, repeat, slot_count)
    slot = tl.where(splits > 1, row * splits + split, slot)
    tl.store(partial_statistics + slot * 2, row_max, mask=exists & (slot >= 0))
    tl.store(partial_statistics + slot * 2 + 1, row_sum, mask=exists & (slot >= 0))
    row_max, row_scale = scaled(row_max, softmax_scale), 1.0
    if sinks is not None:  # A row that has a slot gets its sink when it is merged.
        sink = tl.load(sinks + head, mask=exists & (slot < 0), other=float("-inf"))
        row_max, row_sum, row_scale = with_sink(row_max, row_sum, sink)
    if has_lse != 0:
        tl.store(LSE + row, (row_max + tl.log2(row_sum)) / LOG2_E, mask=exists & (slot < 0))
    out *= (row_scale / tl.where(row_sum > 0, row_sum, 1.0))[:, None]
    store_rows(O, row, partial, slot, out, exists, DIM, PADDED_DIM)


@triton.jit
def combine(
    target: tl.tensor,
    partial: tl.tensor,
    partial_statistics: tl.tensor,
    LSE: tl.tensor,
    sinks: tl.tensor,
    merges: tl.tensor,
    merged_rows: tl.tensor,
    merge_count: tl.tensor,
    slot_count: tl.tensor,
    splits: tl.tensor,
    has_lse: tl.tensor,
    scale_log2: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    head_rows: tl.tensor,
    query_rows: tl.tensor,
    head_repeats: tl.tensor,
    pack: tl.tensor,
    pack_bits: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    OPTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,  # Of each row, at a time.
) -> None:
    """Merges outputs by their parts' maxima and sums, or adds gradients up."""
    number = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), merged_rows - 1)
    if merges is None:
        row, first, count = number, number.to(tl.int64) * splits, number * 0 + splits
    else:
        repeat, merge = number // merge_count, merges + (number % merge_count).to(tl.int64) * 6
        entry, count = tl.load(merge + 2), tl.load(merge + 4)
        head = tl.load(merge + 1) + repeat % head_repeats * pack + (entry & ((1 << pack_bits) - 1))
        row = (tl.load(merge) + repeat // head_repeats) * heads * length + head // group * head_rows
        row += (entry >> pack_bits) * query_rows
        first = repeat.to(tl.int64) * slot_count + tl.load(merge + 3)
    s, d, most = tl.arange(0, PARTS)[None, :], tl.arange(0, PADDED_DIM), tl.max(count, 0)
    softmax_scale = 1.0 if OPTIONS else scale_log2
    if partial_statistics is not None:
        maxima = tl.full((ROWS, PARTS), LOWEST, tl.float32)
        for done in range(0, most, PARTS):
            own = partial_statistics + (first[:, None] + done + s) * 2
            maxima = tl.maximum(maxima, tl.load(own, mask=done + s < count[:, None], other=LOWEST))
        row_max = tl.max(maxima, 1)
        scale = scale_for(row_max, softmax_scale)[:, None]
    sums, outs = (
        tl.zeros((ROWS, PARTS), tl.float32),
        tl.zeros((ROWS, PARTS, PADDED_DIM), tl.float32),
    )
    for done in range(0, most, PARTS):
        part, exists = first[:, None] + done + s, done + s < count[:, None]
        inside = exists[:, :, None] & (d < DIM)[None, None, :]
        values = tl.load(
            partial + part[:, :, None] * DIM + d[None, None, :], mask=inside, other=0.0
        ).to(tl.float32)
        if partial_statistics is not None:
            own_max = tl.load(partial_statistics + part * 2, mask=exists, other=LOWEST)
            weight = tl.exp2(scaled(own_max, scale) - scaled(row_max[:, None], scale))
            weight *= tl.load(partial_statistics + part * 2 + 1, mask=exists, other=0.0)
            sums, values = sums + weight, values * weight[:, :, None]
        outs += values
    out = tl.sum(outs, 1)
    if partial_statistics is not None:
        row_max, row_sum, row_scale = scaled(row_max, softmax_scale), tl.sum(sums, 1), 1.0
        if sinks is not None:
            sink = tl.load(sinks + row // head_rows % heads)
            row_max, row_sum, row_scale = with_sink(row_max, row_sum, sink)
        if has_lse != 0:
            tl.store(LSE + row, (row_max + tl.log2(row_sum)) / LOG2_E)
        out *= (row_scale / tl.where(row_sum > 0, row_sum, 1.0))[:, None]
    place = target + row.to(tl.int64)[:, None] * DIM + d[None, :]
    tl.store(place, out.to(target.dtype.element_ty), mask=(d < DIM)[None, :])
