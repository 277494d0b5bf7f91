"""Attention on Hopper. A thread block has `tile_rows` queries, and gathers `tile_cols` keys a step.

A warpgroup keeps 64 queries in registers. A stage of shared memory has the values of one step and
the keys of the next, so both products of a turn of the loop go to the tensor cores at once.
"""

import math

from orchestrator.kernels.attention.tvm_cuda_job import Config, Job
from orchestrator.kernels.common import cuda, mma, wgmma
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    Variable,
    allocate,
    let,
    maximum,
    minimum,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import await_copies, commit_copies
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile, shared_memory
from orchestrator.kernels.common.softmax import FragmentSoftmax


def attention(
    Q: Buffer,
    K: Buffer,
    V: Buffer,
    O: Buffer,
    jobs: Buffer,
    queries: Buffer,
    keys: Buffer,
    bits: Buffer,
    *,
    c: Config,
) -> None:
    threads = cuda.launch(c.sizes.repeats * len(jobs), 2 * c.tile_rows, c.min_blocks)
    # The queries pass through the last stage's room for values, if they fit.
    q_size = c.panels * c.tile_rows * 8 if c.tile_rows > c.tile_cols else 0
    stages, q_room = shared_memory(threads, c.stages * 2 * c.tile_size, q_size)
    job = Job(c, threads, jobs, queries, bits)
    ring = _Ring(c, job, stages, K, V, keys)
    last = c.stages - 1
    q_tile = SwizzledTile(q_room if q_size else ring.values(last).region, c.tile_rows)
    q = allocate("uint32", 4 * c.squares)
    acc_s = allocate("float32", c.tile_cols // 2)
    acc_o = allocate("float32", c.panels * 32)

    def gemm_qk(stage: Int) -> None:
        wgmma.fence()
        for i in range(c.squares):
            k = wgmma.by_lines(ring.keys(stage), i)
            wgmma.multiply(Q.dtype, acc_s.slice(0, len(acc_s)), q.slice(4 * i, 4), k, add=i > 0)

    def gemm_pv(stage: Int, p: Buffer) -> None:
        wgmma.fence()
        for i in range(c.tile_cols // 16):
            for panel in range(c.panels):
                v = wgmma.by_columns(ring.values(stage), i, panel)
                wgmma.multiply(Q.dtype, acc_o.slice(32 * panel, 32), p.slice(4 * i, 4), v)

    job.load_q(Q, q_tile)
    ring.start()
    acc_o.fill(0)
    softmax = FragmentSoftmax(acc_s, acc_o, Q.dtype, c.sizes.scale_log2)
    job.load_mask(0)
    await_copies(last, for_wgmma=True)
    for i in unroll(c.squares):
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
        with when(step + 1 < job.steps):
            gemm_qk(stage)
        gemm_pv(stage, softmax.probabilities)
        wgmma.commit()
        ring.load_kv(step + last, let(previous))
        job.load_mask(step + 1)
        previous.set(stage)
        stage.set(select(stage == last, 0, stage + 1))
        wgmma.wait(0, acc_s, acc_o)

    job.store_o(O, softmax, SwizzledTile(stages, c.tile_rows))


class _Ring:
    """Gathers keys and values into the stages. A warp loads four keys a turn.

    The table of blocks is read a step ahead, so that no copy waits for it.
    """

    def __init__(
        self, c: Config, job: Job, stages: Region, K: Buffer, V: Buffer, keys: Buffer
    ) -> None:
        self.c, self.job, self.stages, self.table = c, job, stages, keys
        self.K = K.in_pieces(8)
        self.V = V.in_pieces(8)
        sizes, turns = c.sizes, c.tile_cols * 4 // c.tile_rows
        self.is_ragged = sizes.kv_len % sizes.block_n > 0
        # So many turns in a row stay inside one block.
        self.run = 1 if self.is_ragged or sizes.block_n % 4 else math.gcd(turns, sizes.block_n // 4)
        self.key_blocks = allocate("int32", turns // self.run)
        self.value_blocks = allocate("int32", turns // self.run)
        self.kv_head = let(job.head // sizes.group * sizes.kv_len * c.pieces)
        self.first_key = let(job.thread // 32 * (4 * turns) + job.lane // 8)
        # Its addresses in the first tile, for even and odd turns. All others are a constant away.
        self.targets = allocate("int32", 2)
        for turn in unroll(2):
            place = self.values(0).place(self.first_key + turn * 4, job.lane % 8)
            self.targets[turn] = (stages.origin + place) * 16
        cuda.pin(self.targets)
        self._look_up(self.value_blocks, 0)
        self._look_up(self.key_blocks, 1)

    def values(self, stage: Int) -> SwizzledTile:
        return SwizzledTile(self.stages + stage * (2 * self.c.tile_size), self.c.tile_cols)

    def keys(self, stage: Int) -> SwizzledTile:
        return SwizzledTile(self.values(stage).region + self.c.tile_size, self.c.tile_cols)

    def start(self) -> None:
        """The first keys go to the last stage, and the other stages fill."""
        self._gather(self.K, self.value_blocks, 0, self.keys(self.c.stages - 1))
        commit_copies()
        for stage in range(self.c.stages - 1):
            self.load_kv(stage, stage)

    def load_kv(self, step: Int, stage: Int) -> None:
        self._gather(self.V, self.value_blocks, step, self.values(stage))
        self._gather(self.K, self.key_blocks, step + 1, self.keys(stage))
        commit_copies()
        for u in unroll(len(self.key_blocks)):
            self.value_blocks[u] = self.key_blocks[u]
        self._look_up(self.key_blocks, step + 2)

    def _place(self, step: Int, u: Value) -> Value:
        """Of the first key of this thread's run u, in the job's visit."""
        return step * self.c.tile_cols + self.first_key + u * (4 * self.run)

    def _look_up(self, blocks: Buffer, step: Int) -> None:
        for u in unroll(len(blocks)):
            place = self._place(maximum(0, minimum(step, self.job.steps - 1)), u)
            blocks[u] = self.table[self.job.start + place // self.c.sizes.block_n]

    def _gather(self, operand: Buffer, blocks: Buffer, step: Int, tile: SwizzledTile) -> None:
        c, block = self.c, self.c.sizes.block_n
        with when(step < self.job.steps):
            for u in unroll(len(blocks)):
                key = let(blocks[u] * block + self._place(step, u) % block)
                key = minimum(key, c.sizes.kv_len - 1) if self.is_ragged else key
                line = let(self.kv_head + key.to("int64") * c.pieces)
                for v in unroll(self.run):
                    turn = u * self.run + v
                    for panel in unroll(c.panels):
                        offset = tile.region.start + panel * (c.tile_cols * 8) + turn // 2 * 64
                        target = (self.targets[turn % 2] + offset * 16).to("uint32")
                        self.job.copy_piece(target, operand, line + v * (4 * c.pieces), panel)
