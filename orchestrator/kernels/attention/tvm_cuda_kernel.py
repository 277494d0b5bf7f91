"""Attention on Hopper. A thread block has `tile_rows` queries, and gathers `tile_cols` keys a step.

A warpgroup has 64 queries. A stage of shared memory has the values of one step and the keys of the
next, so both products of a turn of the loop go to the tensor cores at once.
"""

from typing import Any

from orchestrator.kernels.attention.arguments import Arguments
from orchestrator.kernels.attention.tvm_cuda_job import Config, Job
from orchestrator.kernels.attention.tvm_cuda_ring import Ring
from orchestrator.kernels.common import cuda, mma, wgmma
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Variable,
    allocate,
    let,
    otherwise,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import await_copies
from orchestrator.kernels.common.shared_memory import SwizzledTile, shared_memory
from orchestrator.kernels.common.softmax import FragmentSoftmax


def attention(*, c: Config, **arguments: Any) -> None:
    a = Arguments(**arguments)
    threads = cuda.launch(a.blocks, 2 * c.tile_rows, c.min_blocks)
    # Queries on their way to registers pass through the last stage's room for values, if they fit.
    q_size = c.panels * c.tile_rows * 8 if c.keeps_q_shared or c.tile_rows > c.tile_cols else 0
    stages, q_room = shared_memory(threads, c.stages * 2 * c.tile_size, q_size)
    job = Job(c, a, threads)
    ring = Ring(c, job, stages)
    last = c.stages - 1
    q_tile = SwizzledTile(q_room if q_size else ring.values(last).region, c.tile_rows)
    q = allocate("uint32", 4 * c.squares)
    acc_s = allocate("float32", c.tile_cols // 2)
    acc_o = allocate("float32", c.panels * 32)

    def gemm_qk(stage: Int) -> None:
        wgmma.fence()
        for i in range(c.squares):
            queries = wgmma.by_lines(q_tile, i) if c.keeps_q_shared else q.slice(4 * i, 4)
            k = wgmma.by_lines(ring.keys(stage), i)
            wgmma.multiply(a.Q.dtype, acc_s.slice(0, len(acc_s)), queries, k, add=i > 0)

    def gemm_pv(stage: Int, p: Buffer) -> None:
        wgmma.fence()
        for i in range(c.tile_cols // 16):
            v = wgmma.by_columns(ring.values(stage), i)
            wgmma.multiply(a.Q.dtype, acc_o.slice(0, len(acc_o)), p.slice(4 * i, 4), v)

    job.load_mask(0)
    job.load_q(q_tile, after=[*ring.runs, job.kept])
    ring.start()
    acc_o.fill(0)
    softmax = FragmentSoftmax(acc_s, acc_o, a.Q.dtype, a.scale_log2)
    await_copies(last, for_wgmma=True)
    for i in () if c.keeps_q_shared else unroll(c.squares):
        mma.load_fragment(q, 4 * i, q_tile.fragment(job.warp_top, i, job.lane))
    gemm_qk(last)
    wgmma.commit()
    wgmma.wait(0, acc_s)

    stage = Variable("int32", 0)
    previous = Variable("int32", last)
    for step in serial(job.steps, rolled=True):
        job.apply_mask(acc_s, step)
        softmax.online_softmax(step)
        await_copies(c.stages - 2, for_wgmma=True)
        ring.look_ahead(step)
        with when(step + 1 < job.steps):
            gemm_qk(stage)
        job.load_mask(step + 1)
        gemm_pv(stage, softmax.probabilities)
        wgmma.commit()
        ring.load_next(step, let(previous))
        previous.set(stage)
        stage.set(select(stage == last, 0, stage + 1))
        wgmma.wait(0, acc_s, acc_o)

    with when(a.splits == 1):
        job.store_o(softmax, SwizzledTile(stages, c.tile_rows))
    with otherwise():
        job.store_partial(softmax, acc_o)
