"""Attention on a CPU. Each of a job's queries has a lane of its own.

So keys and values are read where they lie, and no sum crosses the lanes. Q, the scores and O lie
transposed, with the queries side by side.
"""

import math
from collections.abc import Callable
from typing import Any

from orchestrator.kernels.attention.arguments import Arguments, wide
from orchestrator.kernels.common.ir import (
    Int,
    Value,
    allocate,
    divide,
    let,
    maximum,
    minimum,
    otherwise,
    parallel,
    select,
    serial,
    when,
)
from orchestrator.kernels.common.softmax import VectorSoftmax
from orchestrator.kernels.common.vectors import RegisterTile, TileShape, span, splat, transposed
from orchestrator.planning.attention import FIRST_BITS, START, STEPS, WHOLE_STEPS, JobShape


def attention(*, head_dim: int, tile: TileShape, shape: JobShape, **arguments: Any) -> None:
    a = Arguments(**arguments)
    for index in parallel(a.blocks):
        job = _Job(index, a, head_dim, tile, shape)
        job.load_q()
        softmax = VectorSoftmax(tile, a.scale_log2)
        for step in serial(job.field(STEPS)):
            job.find_keys(step)
            job.gemm_qk()
            job.apply_mask(step)
            row_scale = softmax.online_softmax(job.acc_s)
            job.gemm_pv(row_scale)
        job.store_o(softmax)


class _Job:
    """The queries of one register tile's width, which visit `cols` keys a step."""

    def __init__(
        self, index: Value, a: Arguments, head_dim: int, tile: TileShape, shape: JobShape
    ) -> None:
        self.a, self.head_dim, self.tile, self.shape = a, head_dim, tile, shape
        self.cols = shape.step
        repeat, self.job = divide(index, a.job_count)
        self.origins = a.locate(self.job, repeat)
        self.q = allocate("float32", head_dim, tile.width)
        self.acc_o = allocate("float32", head_dim, tile.width)
        self.acc_s = allocate("float32", self.cols, tile.width)
        self.key_starts = allocate("int64", self.cols)  # In K, for this step.
        self.value_starts = allocate("int64", self.cols)
        self.row_starts = allocate("int64", tile.width)  # In Q, and later in O.
        self.strips = list(map(tile.strip, range(tile.strips)))
        self.squares = head_dim // tile.lanes  # So many of a strip transpose in registers.

    def field(self, column: int) -> Value:
        return self.a.field(self.job, column)

    def entry(self, y: Int) -> Value:
        """-1 where the job has fewer queries."""
        return self.a.queries[wide(self.job) * self.tile.width + y]

    def load_q(self) -> None:
        Q, lanes, head_dim = self.a.Q, self.tile.lanes, self.head_dim
        for y in serial(self.tile.width):
            self.row_starts[y] = self.origins.q + self.a.q_offset(maximum(self.entry(y), 0))
        for strip in serial(self.tile.strips):
            for square in serial(self.squares):
                starts = (self.row_starts[strip * lanes + i] for i in range(lanes))
                rows = (Q[span(start + square * lanes, lanes)] for start in starts)
                for i, column in enumerate(transposed(rows)):
                    self.q[square * lanes + i, span(strip * lanes, lanes)] = column
        for y in serial(self.tile.width):
            for d in serial(self.squares * lanes, head_dim):
                self.q[d, y] = Q[self.row_starts[y] + d]
        for d in serial(head_dim):
            for queries in self.strips:
                self.acc_o[d, queries] = 0

    def find_keys(self, step: Value) -> None:
        a, run = self.a, self.shape.run
        first = let(self.field(START) + step * (self.cols // run))
        for x in serial(self.cols):
            key = let(wide(minimum(a.keys[first + x // run] + x % run, a.kv_len - 1)))
            self.key_starts[x] = self.origins.k + key * wide(a.k_stride)
            self.value_starts[x] = self.origins.v + key * wide(a.v_stride)

    def gemm_qk(self) -> None:
        """Keys that lie one after the other take one address register between them."""
        K, rows, head_dim = self.a.K, self.tile.rows, self.head_dim

        def multiply(top: Value, start_of: Callable[[int], Value]) -> None:
            starts, acc = [let(start_of(r)) for r in range(rows)], RegisterTile(self.tile)
            for d in serial(head_dim):
                acc.add_product((K[at + d] for at in starts), lambda v: self.q[d, self.strips[v]])
            for r, v in acc:
                self.acc_s[top + r, self.strips[v]] = acc[r, v]

        for band in serial(self.cols // rows):
            top = let(band * rows)
            first = let(self.key_starts[top])
            is_close = self.key_starts[top + rows - 1] == first + (rows - 1) * head_dim
            with when(is_close & (self.a.k_stride == head_dim) & (rows <= self.shape.run)):
                multiply(top, lambda r: first + r * head_dim)
            with otherwise():
                multiply(top, lambda r: self.key_starts[top + r])

    def apply_mask(self, step: Value) -> None:
        bits, shape = self.a.bits, self.shape
        with when(step >= self.field(WHOLE_STEPS)):
            entry = let(wide(self.field(FIRST_BITS) + step - self.field(WHOLE_STEPS)))
            for x in serial(self.cols):
                first = (entry * shape.words + x // 32) * shape.rows
                for strip, queries in enumerate(self.strips):
                    words = bits[span(first + strip * self.tile.lanes, self.tile.lanes)]
                    sign = let(words << splat(31 - x % 32, self.tile.lanes))
                    self.acc_s[x, queries] = select(sign < 0, self.acc_s[x, queries], -math.inf)

    def gemm_pv(self, row_scale: list[Value]) -> None:
        """Rescale O and add the step's values, a few of a head's dimensions at a time."""

        def add(first: Int, count: int) -> None:
            acc = RegisterTile(self.tile.resized(rows=count), cleared=False)
            for r, v in acc:
                acc[r, v] = self.acc_o[first + r, self.strips[v]] * row_scale[v]
            for x in serial(self.cols):
                start = let(self.value_starts[x] + first)
                values = (self.a.V[start + r] for r in range(count))
                acc.add_product(values, lambda v: self.acc_s[x, self.strips[v]])
            for r, v in acc:
                self.acc_o[first + r, self.strips[v]] = acc[r, v]

        bands, rest = divmod(self.head_dim, self.tile.rows)
        for band in serial(bands):
            add(band * self.tile.rows, self.tile.rows)
        if rest:
            add(bands * self.tile.rows, rest)

    def store_o(self, softmax: VectorSoftmax) -> None:
        lanes, scales = self.tile.lanes, self.acc_s  # The scores are no longer needed.
        O = self.a.O
        for y in serial(self.tile.width):
            row = self.origins.o + self.a.o_offset(self.entry(y))
            self.row_starts[y] = wide(row) * self.head_dim
        for v, queries in enumerate(self.strips):
            scales[0, queries] = softmax.final_scale(v)
        for strip in serial(self.tile.strips):
            own = span(strip * lanes, lanes)
            for square in serial(self.squares):
                rows = (self.acc_o[square * lanes + i, own] * scales[0, own] for i in range(lanes))
                for i, column in enumerate(transposed(rows)):
                    with when(self.entry(strip * lanes + i) >= 0):
                        start = self.row_starts[strip * lanes + i]
                        O[span(start + square * lanes, lanes)] = column
        for y in serial(self.tile.width):
            with when(self.entry(y) >= 0):
                start = let(self.row_starts[y])
                for d in serial(self.squares * lanes, self.head_dim):
                    O[start + d] = self.acc_o[d, y] * scales[0, y]
