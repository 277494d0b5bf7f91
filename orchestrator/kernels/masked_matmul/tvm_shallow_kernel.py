"""A shallow product over tiles on tensor cores.

A warp takes `warp_rows` rows of a tile, and visits its columns 32 at a time. Nothing passes through
shared memory. A dot product may take k in any order, so a thread loads eight neighbouring values of
k and hands them to mma as they lie. The rows of I are dealt to the four mma of a step so that a
thread ends up with eight neighbouring columns: one 16-byte store.
"""

import math
from dataclasses import dataclass

from orchestrator.kernels.common import cuda, mma
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    below,
    let,
    maximum,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.masked_matmul.tvm_product import GpuOutput, Product, Tile


@dataclass(frozen=True)
class Config:
    """The kernel's parameters."""

    warp_rows: int
    warps: int
    resident: int  # Whether W's rows stay in registers from step to step.
    min_blocks: int
    mma_k: int


def product(W: Buffer, I: Buffer, O: Buffer, *, p: Product, c: Config, **tables: Buffer) -> None:
    count, height, width = tables["slots"].shape
    bands, bn = ceil_div(height * p.sizes.bm, c.warp_rows), p.sizes.bn
    jobs, chunks = p.sizes.repeats * count * bands, ceil_div(p.sizes.k, 32)
    block, thread, _ = cuda.launch(ceil_div(jobs, c.warps), 32 * c.warps, c.min_blocks)
    job = let(block * c.warps + thread // 32)
    with when(job < jobs):
        tile = Tile(p, tables, job // bands)
        warp = _Warp(c, tile, thread, let(job % bands * c.warp_rows), W, I, O)
        # The table of columns is read one step ahead, so the loads of I never wait for it.
        warp.look_up_columns(0)
        warp.find_rows()
        for chunk in unroll(chunks) if c.resident else ():
            warp.load_w(chunk)
        # If there could be no step, the loads of W would be moved behind the wait for the width.
        steps = 1 if width * bn <= 32 else maximum(1, (tile["widths"] * bn + 31) // 32)
        for step in serial(steps, rolled=True):
            warp.find_columns(step)
            warp.look_up_columns(step + 1)
            warp.look_up_slots(step)
            warp.acc.fill(0)
            for chunk in unroll(chunks) if chunks <= 4 else serial(chunks):
                warp.load_i(chunk)
                if not c.resident:
                    warp.load_w(chunk)
                warp.multiply(chunk)
            warp.store(step)


class _Warp:
    """Its rows come in octets. A thread has one line of each, and a quarter of 32 values of k."""

    def __init__(
        self, c: Config, tile: Tile, thread: Value, top: Value, W: Buffer, I: Buffer, O: Buffer
    ) -> None:
        self.c, self.tile, self.sizes, self.top, self.W, self.I = c, tile, tile.sizes, top, W, I
        self.octets, sizes = c.warp_rows // 8, tile.sizes
        self.whole_rows = sizes.m % sizes.bm == 0 and tile.height * sizes.bm % c.warp_rows == 0
        self.whole_cols = sizes.n % sizes.bn == 0
        self.line = let(thread % 32 // 4)
        self.quad = let(thread % 4)
        self.out = GpuOutput(O, tile)
        self.a = allocate("uint32", 4 * self.octets * (ceil_div(sizes.k, 32) if c.resident else 1))
        self.b = allocate("uint32", 16)
        self.acc = allocate("float32", 8 * self.octets)
        self.w_rows = allocate("int64", self.octets)  # -1 past the matrix's end.
        self.i_rows = allocate("int64", 4)
        self.block_cols = allocate("int32", 4)
        self.slots = allocate("int32", self.octets, 8 // self.out.piece)

    def look_up_columns(self, step: Int) -> None:
        bn = self.sizes.bn
        for j in unroll(4):
            # Spelt so that what shares a block also shares one load from the table.
            self.block_cols[j] = self.tile.block_col(self._x(step, j if bn % 8 else None) // bn)

    def find_rows(self) -> None:
        tile, m, bm = self.tile, self.sizes.m, self.sizes.bm
        for r in unroll(self.octets):
            row = let(tile.block_row(self._block_y(r)) * bm + (self.top + r * 8 + self.line) % bm)
            self.w_rows[r] = select(self.whole_rows or row < m, tile.w_row(row), -1)

    def find_columns(self, step: Value) -> None:
        n, bn = self.sizes.n, self.sizes.bn
        for j in unroll(4):
            col = let(self.block_cols[j] * bn + self._x(step, j) % bn)
            self.i_rows[j] = select(self.whole_cols or col < n, self.tile.i_row(col), -1)

    def look_up_slots(self, step: Value) -> None:
        for r in unroll(self.octets):
            for piece in unroll(8 // self.out.piece):
                block_y = let(self._block_y(r))
                block_x = let(self._output_x(step, piece) // self.sizes.bn)
                self.slots[r, piece] = self.tile.slot(block_y, block_x)

    def load_w(self, chunk: Value) -> None:
        pitch = self.tile.product.w.pitch
        for r in unroll(self.octets):
            at = self._first_octet(chunk) + r
            self._load(self.a, at, self.W, pitch, self.w_rows[r], self.whole_rows, chunk)

    def load_i(self, chunk: Value) -> None:
        pitch = self.tile.product.i.pitch
        for j in unroll(4):
            self._load(self.b, j, self.I, pitch, self.i_rows[j], self.whole_cols, chunk)

    def multiply(self, chunk: Value) -> None:
        for s in unroll(2):
            for i in unroll(self.octets // 2):
                for j in unroll(4):
                    acc = self.acc, i * 16 + j * 4
                    a = self.a, self._first_octet(chunk) * 4 + i * 8 + s * 2
                    b = self.b, j * 4 + s * 2
                    mma.multiply(self.W.dtype, self.c.mma_k, acc, a, b, a_order=(0, 4, 1, 5))

    def store(self, step: Value) -> None:
        for r in unroll(self.octets):
            for e in unroll(8):
                self.out[e] = self.acc[r // 2 * 16 + e // 2 * 4 + r % 2 * 2 + e % 2]
            for piece in unroll(8 // self.out.piece):
                y = self.top + r * 8 + self.line
                self.out.store(piece, y, self._output_x(step, piece), self.slots[r, piece])

    def _first_octet(self, chunk: Value) -> Int:
        return chunk * self.octets if self.c.resident else 0

    def _block_y(self, r: Value) -> Value:
        return (self.top + r * 8 + (self.line if self.sizes.bm % 8 else 0)) // self.sizes.bm

    def _x(self, step: Int, j: Value | None) -> Value:
        """The column whose row of I this thread gives to mma j, or the first of its eight."""
        first = step * 32 + self.line // 2 * 8
        return first if j is None else first + j * 2 + self.line % 2

    def _output_x(self, step: Value, piece: Value) -> Value:
        return step * 32 + self.quad * 8 + piece * self.out.piece

    def _load(
        self,
        registers: Buffer,
        at: Value,
        operand: Buffer,
        pitch: int,
        row: Value,
        row_exists: bool,
        chunk: Value,
    ) -> None:
        """Eight values of k, in the widest aligned pieces. Zeros where the row or k has ended."""
        k, row = self.sizes.k, let(row)
        load = math.gcd(k, 8)
        source = operand.in_pieces(load)
        target = registers.view(source.dtype, 2 * len(registers) // load)
        for piece in unroll(8 // load):
            depth = let((chunk * 4 + self.quad) * (8 // load) + piece)
            exists = (row_exists or row >= 0) & below(depth, k // load, may_pass=k % 32)
            if exists is not True:
                target[at * (8 // load) + piece] = 0
            with when(exists):
                target[at * (8 // load) + piece] = source[row * (pitch // load) + depth]
