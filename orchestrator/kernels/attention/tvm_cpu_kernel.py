"""Attention on a CPU. Each of a job's queries has a lane of its own.

So keys and values are read where they lie, and no sum crosses the lanes. Q, the scores and O lie
transposed, with the queries side by side.
"""

import math

from orchestrator.kernels.attention.tvm_sizes import (
    FIRST_BITS,
    LAYOUT,
    START,
    STEPS,
    WHOLE_STEPS,
    Sizes,
)
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    let,
    maximum,
    minimum,
    parallel,
    select,
    serial,
    when,
)
from orchestrator.kernels.common.softmax import VectorSoftmax
from orchestrator.kernels.common.vectors import RegisterTile, TileShape, span, splat, transposed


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
    sizes: Sizes,
    tile: TileShape,
    tile_cols: int,
) -> None:
    for index in parallel(sizes.repeats * len(jobs)):
        job = _Job(index, jobs, queries, sizes, tile, tile_cols)
        job.load_q(Q)
        softmax = VectorSoftmax(tile, sizes.scale_log2)
        for step in serial(job.field(STEPS)):
            job.find_keys(keys, step)
            job.gemm_qk(K)
            job.apply_mask(bits, step)
            row_scale = softmax.online_softmax(job.acc_s)
            job.gemm_pv(V, row_scale)
        job.store_o(O, softmax)


class _Job:
    """The queries of one register tile's width, which visit `tile_cols` keys a step."""

    def __init__(
        self, index: Value, jobs: Buffer, queries: Buffer, sizes: Sizes, tile: TileShape, cols: int
    ) -> None:
        self.jobs, self.queries, self.sizes, self.tile, self.cols = jobs, queries, sizes, tile, cols
        self.job = let(index % len(jobs))
        self.head = let((index // len(jobs) * sizes.layouts + self.field(LAYOUT)).to("int64"))
        self.q = allocate("float32", sizes.head_dim, tile.width)
        self.acc_o = allocate("float32", sizes.head_dim, tile.width)
        self.acc_s = allocate("float32", cols, tile.width)
        self.key_starts = allocate("int64", cols)  # In K and in V, for this step.
        self.strips = list(map(tile.strip, range(tile.strips)))
        self.squares = sizes.head_dim // tile.lanes  # So many of a strip transpose in registers.

    def field(self, column: int) -> Value:
        return self.jobs[self.job, column]

    def query(self, y: Int) -> Value:
        """-1 where the job has fewer."""
        return self.queries[self.job, y]

    def start_of(self, query: Value) -> Value:
        return (self.head * self.sizes.q_len + query) * self.sizes.head_dim

    def load_q(self, Q: Buffer) -> None:
        lanes, head_dim = self.tile.lanes, self.sizes.head_dim
        for strip in serial(self.tile.strips):
            for square in serial(self.squares):
                starts = (maximum(self.query(strip * lanes + i), 0) for i in range(lanes))
                rows = (Q[span(self.start_of(query) + square * lanes, lanes)] for query in starts)
                for i, column in enumerate(transposed(rows)):
                    self.q[square * lanes + i, span(strip * lanes, lanes)] = column
        for y in serial(self.tile.width):
            start = let(self.start_of(maximum(self.query(y), 0)))
            for d in serial(self.squares * lanes, head_dim):
                self.q[d, y] = Q[start + d]
        for d in serial(head_dim):
            for queries in self.strips:
                self.acc_o[d, queries] = 0

    def find_keys(self, keys: Buffer, step: Value) -> None:
        sizes, block = self.sizes, self.sizes.block_n
        for x in serial(self.cols):
            place = let(step * self.cols + x)
            key = let(keys[self.field(START) + place // block] * block + place % block)
            row = self.head // sizes.group * sizes.kv_len + minimum(key, sizes.kv_len - 1)
            self.key_starts[x] = row * sizes.head_dim

    def gemm_qk(self, K: Buffer) -> None:
        sizes, rows = self.sizes, self.tile.rows
        # So many keys in a row are neighbours.
        run = math.gcd(rows, sizes.block_n) if sizes.kv_len % sizes.block_n == 0 else 1
        for band in serial(self.cols // rows):
            firsts = [let(self.key_starts[band * rows + r]) for r in range(0, rows, run)]
            starts = [firsts[r // run] + r % run * sizes.head_dim for r in range(rows)]
            acc = RegisterTile(self.tile)
            for d in serial(sizes.head_dim):
                acc.add_product((K[at + d] for at in starts), lambda v: self.q[d, self.strips[v]])
            for r, v in acc:
                self.acc_s[band * rows + r, self.strips[v]] = acc[r, v]

    def apply_mask(self, bits: Buffer, step: Value) -> None:
        with when(step >= self.field(WHOLE_STEPS)):
            entry = let(self.field(FIRST_BITS) + step - self.field(WHOLE_STEPS))
            for x in serial(self.cols):
                for queries in self.strips:
                    sign = let(bits[entry, x // 32, queries] << splat(31 - x % 32, self.tile.lanes))
                    self.acc_s[x, queries] = select(sign < 0, self.acc_s[x, queries], -math.inf)

    def gemm_pv(self, V: Buffer, row_scale: list[Value]) -> None:
        """Rescale O and add the step's values, a few of a head's dimensions at a time."""

        def add(first: Int, count: int) -> None:
            acc = RegisterTile(self.tile.resized(rows=count), cleared=False)
            for r, v in acc:
                acc[r, v] = self.acc_o[first + r, self.strips[v]] * row_scale[v]
            for x in serial(self.cols):
                start = let(self.key_starts[x] + first)
                values = (V[start + r] for r in range(count))
                acc.add_product(values, lambda v: self.acc_s[x, self.strips[v]])
            for r, v in acc:
                self.acc_o[first + r, self.strips[v]] = acc[r, v]

        bands, rest = divmod(self.sizes.head_dim, self.tile.rows)
        for band in serial(bands):
            add(band * self.tile.rows, self.tile.rows)
        if rest:
            add(bands * self.tile.rows, rest)

    def store_o(self, O: Buffer, softmax: VectorSoftmax) -> None:
        lanes, scales = self.tile.lanes, self.acc_s  # The scores are no longer needed.
        for v, queries in enumerate(self.strips):
            scales[0, queries] = softmax.final_scale(v)
        for strip in serial(self.tile.strips):
            own = span(strip * lanes, lanes)
            for square in serial(self.squares):
                rows = (self.acc_o[square * lanes + i, own] * scales[0, own] for i in range(lanes))
                for i, column in enumerate(transposed(rows)):
                    with when(self.query(strip * lanes + i) >= 0):
                        start = self.start_of(self.query(strip * lanes + i))
                        O[span(start + square * lanes, lanes)] = column
        for y in serial(self.tile.width):
            with when(self.query(y) >= 0):
                start = let(self.start_of(self.query(y)))
                for d in serial(self.squares * lanes, self.sizes.head_dim):
                    O[start + d] = self.acc_o[d, y] * scales[0, y]
