"""Softmax and layernorm on a GPU. Some threads share a row, and keep it in their registers.

A row that is too long for that is read again in each of the three passes.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    allocate,
    below,
    let,
    maximum,
    minimum,
    serial,
    sqrt,
    unroll,
    when,
)
from orchestrator.kernels.common.space import ceil_div


@dataclass(frozen=True)
class Config:
    """The kernels' constants."""

    m: int
    n: int
    threads: int  # For each row.
    block_rows: int
    piece: int  # The values of one load.
    resident: bool  # Whether registers hold the row.


def softmax(X: Buffer, O: Buffer, *, c: Config) -> None:
    row = _Row(c, X, O)

    def exponential(x: Value) -> Value:
        return cuda.exp2((x - row_max) * math.log2(math.e))

    acc = Variable("float32", -math.inf)
    for i in row.values(is_first_pass=True):
        acc.set(maximum(acc, row.x[i]))
    row.across_threads(acc, maximum)
    row_max = let(acc)
    acc.set(0)
    for i in row.values():
        row.x[i] = exponential(row.x[i])
        acc.set(acc + row.x[i])
    row.across_threads(acc, operator.add)
    scale = let(1.0 / acc)
    weight = (lambda x: x) if c.resident else exponential
    for at, first in row.pieces():
        row.store(at, lambda e: weight(row.x[first + e]) * scale)


def layernorm(
    X: Buffer,
    O: Buffer,
    gamma: Buffer | None = None,
    beta: Buffer | None = None,
    mean: Buffer | None = None,
    rstd: Buffer | None = None,
    *,
    c: Config,
    eps: float,
) -> None:
    row = _Row(c, X, O)
    # Values are loaded as differences from the first, so a large mean costs the sums no digits.
    row.shift = let(X[row.start * c.piece].to("float32"))
    acc = Variable("float32", 0)
    for i in row.values(is_first_pass=True):
        acc.set(acc + row.x[i])
    row.across_threads(acc, operator.add)
    shifted_mean = let(acc * (1 / c.n))
    acc.set(0)
    for i in row.values():
        acc.set(acc + (row.x[i] - shifted_mean) * (row.x[i] - shifted_mean))
    row.across_threads(acc, operator.add)
    scale = let(1.0 / sqrt(acc * (1 / c.n) + eps))
    if mean and rstd:
        with when((row.lane == 0) & (row.index < c.m)):
            mean[row.index] = row.shift + shifted_mean
            rstd[row.index] = scale
    for at, first in row.pieces():
        factors = gamma and gamma.load_piece(at, c.piece)
        offsets = beta and beta.load_piece(at, c.piece)

        def normalised(e: Value) -> Value:
            value = (row.x[first + e] - shifted_mean) * scale
            value = value * factors[e].to("float32") if factors else value
            return value + offsets[e].to("float32") if offsets else value

        row.store(at, normalised)


class _Row:
    """This thread's share of its row, whose pieces are dealt to the row's threads in turn."""

    def __init__(self, c: Config, X: Buffer, O: Buffer) -> None:
        self.c, self.X, self.O, self.count = c, X, O, c.n // c.piece
        self.turns = ceil_div(self.count, c.threads)
        block, self.thread, _ = cuda.launch(ceil_div(c.m, c.block_rows), c.threads * c.block_rows)
        self.x = allocate("float32", c.piece * (self.turns if c.resident else 1))
        self.index = let(block * c.block_rows + self.thread // c.threads)
        self.lane = let(self.thread % c.threads)
        # Threads past the last row repeat it, because all take part in the sums.
        self.start = let(minimum(self.index, c.m - 1).to("int64") * self.count)
        self.shift: Value | None = None  # To subtract from what is loaded.

    def pieces(self, is_first_pass: bool = False) -> Iterator[tuple[Value, Value]]:
        """Each one's place in the row, and that of its first value in `x`."""
        c = self.c
        for turn in unroll(self.turns) if c.resident else serial(self.turns):
            at = let(turn * c.threads + self.lane)
            first = turn * (c.piece if c.resident else 0)
            with when(below(at, self.count, may_pass=self.count % c.threads)):
                if is_first_pass or not c.resident:
                    raw = self.X.load_piece(self.start + at, c.piece)
                    for e in unroll(c.piece):
                        value = raw[e].to("float32")
                        self.x[first + e] = value if self.shift is None else value - self.shift
                yield at, first

    def values(self, is_first_pass: bool = False) -> Iterator[Value]:
        for _, first in self.pieces(is_first_pass):
            for e in unroll(self.c.piece):
                yield first + e

    def store(self, at: Value, value: Callable[[Value], Value]) -> None:
        out = allocate(self.O.dtype, self.c.piece)
        for e in unroll(self.c.piece):
            out[e] = value(e).to(out.dtype)
        with when(below(self.index, self.c.m, may_pass=self.c.m % self.c.block_rows)):
            self.O.store_piece(self.start + at, out)

    def across_threads(self, acc: Variable, combine: Callable[[Value, Value], Value]) -> None:
        threads, warps = self.c.threads, self.c.threads // 32
        cuda.across_lanes(acc, combine, min(threads, 32))
        if warps > 1:
            of_warps = allocate("float32", warps * self.c.block_rows, scope="shared")
            with when(self.lane % 32 == 0):
                of_warps[self.thread // 32] = acc
            cuda.sync_block()
            acc.set(of_warps[self.thread // threads * warps + self.lane % warps])
            cuda.across_lanes(acc, combine, warps)
