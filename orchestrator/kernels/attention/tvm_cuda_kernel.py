"""Attention on Hopper. A thread block has `tile_rows` queries, and gathers `tile_cols` keys a step.

A warpgroup has 64 queries. A stage of shared memory has the values of one step and the keys of the
next, so both products of a turn of the loop go to the tensor cores at once.
"""

from typing import Any

from orchestrator.kernels.attention.arguments import (
    ROW_MAX,
    ROW_SUM,
    STATISTICS,
    ForwardArguments,
    divide_by,
    wide,
)
from orchestrator.kernels.attention.tvm_cuda_job import (
    Config,
    FragmentScores,
    Rows,
    Visit,
    scheduled,
)
from orchestrator.kernels.attention.tvm_cuda_ring import ForwardRing
from orchestrator.kernels.attention.tvm_scores import Scores
from orchestrator.kernels.common import cuda, mma, wgmma
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Variable,
    allocate,
    let,
    minimum,
    once,
    otherwise,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import await_copies
from orchestrator.kernels.common.shared_memory import SwizzledTile, shared_memory
from orchestrator.kernels.common.softmax import GPU, FragmentSoftmax
from orchestrator.planning.attention import STEPS


def attention(*, c: Config, keeps_q_shared: bool, **arguments: Any) -> None:
    a = ForwardArguments(**arguments)
    threads = cuda.launch(a.blocks, 2 * c.tile_rows, c.min_blocks)
    # Queries on their way to registers pass through the last stage's room for values, if they fit.
    q_size = c.rows_size if keeps_q_shared or c.tile_rows > c.tile_cols else 0
    stages, q_room = shared_memory(threads, c.stages * 2 * c.tile_size, q_size)
    block, split = divide_by(threads.block, a.splits, a.splits_inverse)
    job, repeat = scheduled(a, block)
    place, steps = a.locate(job, repeat), let(a.field(job, STEPS))
    queries, keys, values = (a.matrix(name, place) for name in "QKV")
    share = divide_by(steps + a.splits - 1, a.splits, a.splits_inverse)[0]
    first = once(minimum(split * share, steps))
    rows = Rows(c, a, threads.thread, job)
    visit = Visit(rows, job, first, once(minimum(share, steps - first)), a.kv_len)
    o_row = once(select(rows.exists, a.o_row(place, rows.entry), -1))
    ring = ForwardRing(visit, stages, keys, values, a.l2_policy)
    last = c.stages - 1
    q_tile = SwizzledTile(q_room if q_size else ring.values(last).region, c.tile_rows)
    q = allocate("uint32", 4 * c.squares)
    acc_s = allocate("float32", c.tile_cols // 2)
    # Changed in place, the scores would make ptxas wait for each wgmma.
    changed = allocate("float32", len(acc_s)) if c.options.changes_scores else acc_s
    acc_o = allocate("float32", c.panels * 32)
    query, head = a.unpacked(rows.entry)
    scores = Scores(a, c.options, GPU, by_key=False)
    options = FragmentScores(visit, scores, scores.row(place.sequence, place.head + head, query))
    sink = once(a.sinks[place.head + head]) if c.options.sinks else None

    def gemm_qk(stage: Int) -> None:
        wgmma.fence()
        for i in range(c.squares):
            own = wgmma.by_lines(q_tile, i) if keeps_q_shared else q.slice(4 * i, 4)
            k = wgmma.by_lines(ring.keys(stage), i)
            wgmma.multiply(a.Q.dtype, acc_s.slice(0, len(acc_s)), own, k, add=i > 0)

    def gemm_pv(stage: Int, p: Buffer) -> None:
        wgmma.fence()
        for i in range(c.tile_cols // 16):
            v = wgmma.by_columns(ring.values(stage), i)
            wgmma.multiply(a.Q.dtype, acc_o.slice(0, len(acc_o)), p.slice(4 * i, 4), v)

    def store_o() -> None:
        row_scale = allocate("float32", 2)
        for row in range(2):
            ending = softmax.finish(row, None if sink is None else rows.of_fragment(sink, row))
            row_scale[row] = ending.scale
            with when(a.has_lse != 0):
                at = rows.of_fragment(o_row, row)
                with when((at >= 0) & (rows.lane % 4 == 0)):
                    a.LSE[wide(at)] = ending.lse()
        cuda.sync_block()
        tile = SwizzledTile(stages, c.tile_rows)
        rows.store(a.O, o_row, lambda i: acc_o[i] * row_scale[i // 2 % 2], tile)

    def store_partial() -> None:
        """What this thread block's share of the keys gives, for tvm_combine_kernel.py."""
        own_split = divide_by(threads.block, a.splits, a.splits_inverse)[1]
        for row in range(2):
            at, row_sum = rows.of_fragment(o_row, row), softmax.whole_sum(row)
            with when(at >= 0):
                start = let(
                    (wide(at) * wide(a.splits) + wide(own_split)) * (c.head_dim + STATISTICS)
                )
                for i in unroll(c.head_dim // 4):
                    column = i // 2 * 8 + rows.lane % 4 * 2 + i % 2
                    a.partial[start + wide(column)] = acc_o[i // 2 * 4 + row * 2 + i % 2]
                a.partial[start + c.head_dim + ROW_MAX] = softmax.row_max[row]
                a.partial[start + c.head_dim + ROW_SUM] = row_sum

    visit.load_mask(0)
    rows.load(q_tile, a.Q, a.q_start(queries, rows.entry), after=[*ring.runs, visit.kept])
    ring.start()
    acc_o.fill(0)
    softmax = FragmentSoftmax(changed, acc_o, a.Q.dtype, scores.scale_log2)
    await_copies(last, for_wgmma=True)
    for i in () if keeps_q_shared else unroll(c.squares):
        mma.load_fragment(q, 4 * i, q_tile.fragment(rows.warp_top, i, rows.lane))
    gemm_qk(last)
    wgmma.commit()
    wgmma.wait(0, acc_s)

    stage = Variable("int32", 0)
    previous = Variable("int32", last)
    for step in serial(visit.steps, rolled=True):
        visit.apply_mask(acc_s, step, visit.kept)
        for i in unroll(len(acc_s)) if c.options.changes_scores else ():
            changed[i] = options.changed(acc_s, step, i)[0]
        softmax.online_softmax(step)
        await_copies(c.stages - 2, for_wgmma=True)
        ring.look_ahead(step)
        with when(step + 1 < visit.steps):
            gemm_qk(stage)
        visit.load_mask(step + 1)
        gemm_pv(stage, softmax.probabilities)
        wgmma.commit()
        ring.load_next(step, let(previous))
        previous.set(stage)
        stage.set(select(stage == last, 0, stage + 1))
        wgmma.wait(0, acc_s, acc_o)

    with when(a.splits == 1):
        store_o()
    with otherwise():
        store_partial()
