"""Attention's backward pass. tvm_cpu_gradient_kernel.py has its formulas.

By query, a program has some queries and visits their keys, which gives dQ. By key it has some keys
and visits their queries, for each head that shares them, which gives dK and dV.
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


@triton.jit
def own_rows(
    matrix: tl.tensor, start: tl.tensor, inside: tl.tensor, d: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    return tl.load(
        matrix + tl.multiple_of(start, ALIGN)[:, None] + d[None, :], mask=inside, other=0.0
    )


@triton.jit
def gradient(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    dO: tl.tensor,
    O: tl.tensor,
    LSE: tl.tensor,
    dLSE: tl.tensor,
    statistics: tl.tensor,
    dQ: tl.tensor,
    dK: tl.tensor,
    dV: tl.tensor,
    partial: tl.tensor,
    partial_dv: tl.tensor,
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
    do_batch_stride: tl.tensor,
    do_head_stride: tl.tensor,
    do_stride: tl.tensor,
    head_rows: tl.tensor,
    query_rows: tl.tensor,
    kv_head_rows: tl.tensor,
    key_rows: tl.tensor,
    has_dlse: tl.tensor,
    scale: tl.tensor,
    scale_log2: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    job_count: tl.tensor,
    slot_count: tl.tensor,
    head_repeats: tl.tensor,
    pack: tl.tensor,
    members: tl.tensor,
    grain_bits: tl.tensor,
    long_jobs: tl.tensor,
    repeats: tl.tensor,
    group_inverse: tl.tensor,
    head_repeats_inverse: tl.tensor,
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
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    ALIGN: tl.constexpr,  # Every stride is a multiple of it.
    OPTIONS: tl.constexpr,  # Its bits stand for the softcap, ALiBi and the bias.
) -> None:
    BY_KEY: tl.constexpr = dK is not None
    # The long jobs of all repeats come first.
    index, short_jobs = tl.program_id(0) - long_jobs * repeats, job_count - long_jobs
    job = tl.where(index < 0, tl.program_id(0) // repeats, long_jobs + index % short_jobs)
    repeat = tl.where(index < 0, tl.program_id(0) % repeats, index // short_jobs)
    job = job.to(tl.int64) * members if BY_KEY else job.to(tl.int64)
    sequences = quotient(repeat, head_repeats_inverse)
    sequence = (tl.load(jobs + job * 6) + sequences).to(tl.int64)
    first_head = tl.load(jobs + job * 6 + 1) + (repeat - sequences * head_repeats) * pack
    kv_head = quotient(first_head, group_inverse).to(tl.int64)
    k_start = sequence * k_batch_stride + kv_head * k_head_stride
    v_start = sequence * v_batch_stride + kv_head * v_head_stride

    y, d = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    entry = tl.load(queries + job * ROWS + y)
    token, in_head = tl.maximum(entry, 0).to(tl.int64), (d < DIM)[None, :]
    inside = (entry >= 0)[:, None] & in_head
    if BY_KEY:
        row = sequence * kv_heads * kv_len + kv_head * kv_head_rows + token * key_rows
        own = own_rows(K, k_start + token * k_stride, inside, d, ALIGN)
        other = own_rows(V, v_start + token * v_stride, inside, d, ALIGN)
        dv = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    else:
        row = sequence * heads * q_len + first_head * head_rows + token * query_rows
        start = sequence * q_batch_stride + first_head * q_head_stride
        own = own_rows(Q, start + token * q_stride, inside, d, ALIGN)
        start = sequence * do_batch_stride + first_head * do_head_stride
        other = own_rows(dO, start + token * do_stride, inside, d, ALIGN)
        o = own_rows(O, row * DIM, inside, d, ALIGN)
        row_delta = tl.sum(o.to(tl.float32) * other.to(tl.float32), 1)
        if has_dlse != 0:
            row_delta -= tl.load(dLSE + row)
        row_lse = tl.load(LSE + row)
        row_lse = tl.where(row_lse == float("-inf"), float("inf"), row_lse * LOG2_E)
        tl.store(statistics + row * 2, row_lse, mask=entry >= 0)
        tl.store(statistics + row * 2 + 1, row_delta, mask=entry >= 0)

    acc = tl.zeros((ROWS, PADDED_DIM), tl.float32)  # dQ or dK.
    for member in range(pack if BY_KEY else 1):
        head = (first_head + member).to(tl.int64)
        if BY_KEY:
            visit = jobs + (job + tl.minimum(member, members - 1)) * 6
            left = Q + tl.multiple_of(sequence * q_batch_stride + head * q_head_stride, ALIGN)
            right = dO + tl.multiple_of(sequence * do_batch_stride + head * do_head_stride, ALIGN)
            left_stride, right_stride, length = q_stride, do_stride, q_len
            of_head = statistics + (sequence * heads * q_len + head * head_rows) * 2
        else:
            visit = jobs + job * 6
            left, right = K + tl.multiple_of(k_start, ALIGN), V + tl.multiple_of(v_start, ALIGN)
            left_stride, right_stride, length = k_stride, v_stride, kv_len
        runs, whole = keys + tl.load(visit + 2), tl.load(visit + 3)
        first_bits = tl.load(visit + 5) - whole
        column = tl.minimum(gather_keys(runs, 0, RUN, STEP), length - 1)
        coming = gather_keys(runs, 1, RUN, STEP)
        for step in range(tl.load(visit + 4)):
            lefts = tl.load(rows_of(left, column, left_stride, d, ALIGN), mask=in_head, other=0.0)
            rights = tl.load(
                rows_of(right, column, right_stride, d, ALIGN), mask=in_head, other=0.0
            )
            if BY_KEY:
                at = of_head + (column * query_rows).to(tl.int64) * 2
                lse, delta = tl.load(at)[None, :], tl.load(at + 1)[None, :]
                query, key = column[None, :], token[:, None]
            else:
                lse, delta = row_lse[:, None], row_delta[:, None]
                query, key = token[:, None], column[None, :]
            column = tl.minimum(coming, length - 1)
            coming = gather_keys(runs, step + 2, RUN, STEP)
            scores = tl.dot(own, tl.trans(lefts), input_precision="ieee")
            if step >= whole:
                scores = masked(scores, bits, first_bits + step, grain_bits, ROWS, STEP)
            if OPTIONS:
                scores, derivative = changed(
                    scores,
                    sequence,
                    head,
                    query,
                    key,
                    scale_log2,
                    (softcap_log2, softcap_scale),
                    (slopes, slopes_batch_stride, first_query),
                    (bias, bias_batch_stride, bias_head_stride, bias_query_stride, bias_key_stride),
                    OPTIONS,
                )
                power = scores - lse  # A large bias leaves the log-sum-exp few digits.
                p = tl.exp2(tl.where(power > 0, 0.0, power))
            else:
                p, derivative = tl.exp2(scores * scale_log2 - lse), 1.0
            if BY_KEY:
                dv = tl.dot(p.to(own.dtype), rights, dv, input_precision="ieee")
            dp = tl.dot(other, tl.trans(rights), input_precision="ieee")
            ds = p * (dp - delta) * derivative
            acc = tl.dot(ds.to(own.dtype), lefts, acc, input_precision="ieee")

    slot = slots_of(slots + job * ROWS, y, repeat, slot_count)
    store_rows(dK if BY_KEY else dQ, row, partial, slot, acc * scale, entry >= 0, DIM, PADDED_DIM)
    if BY_KEY:
        store_rows(dV, row, partial_dv, slot, dv, entry >= 0, DIM, PADDED_DIM)


@triton.jit
def sink_gradient(
    sinks: tl.tensor,
    statistics: tl.tensor,
    dsinks: tl.tensor,
    blocks: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    head_rows: tl.tensor,
    query_rows: tl.tensor,
) -> None:
    """A program sums up one head's queries. A sink has a probability, and no value."""
    TERMS: tl.constexpr = 1024
    head, terms = tl.program_id(0), tl.zeros((TERMS,), tl.float32)
    sink = tl.load(sinks + head) * LOG2_E
    for first in range(0, batch * q_len, TERMS):
        index = first + tl.arange(0, TERMS)
        row = index // q_len * blocks * q_len + head * head_rows + index % q_len * query_rows
        at, exists = statistics + row.to(tl.int64) * 2, index < batch * q_len
        probability = tl.exp2(sink - tl.load(at, mask=exists, other=float("inf")))
        terms -= probability * tl.load(at + 1, mask=exists, other=0.0)
    tl.store(dsinks + head, tl.sum(terms, 0))
