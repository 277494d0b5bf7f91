"""What a thread block of Hopper's attention works on: its queries, their mask and their outputs."""

import math
from dataclasses import dataclass

from orchestrator.kernels.attention.tvm_sizes import (
    FIRST_BITS,
    LAYOUT,
    START,
    STEPS,
    WHOLE_STEPS,
    Sizes,
)
from orchestrator.kernels.common import cuda, mma
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    below,
    let,
    maximum,
    minimum,
    select,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import copy_async
from orchestrator.kernels.common.shared_memory import SwizzledTile
from orchestrator.kernels.common.softmax import FragmentSoftmax
from orchestrator.kernels.common.space import ceil_div


@dataclass(frozen=True)
class Config:
    """The kernel's constants."""

    sizes: Sizes
    tile_rows: int
    tile_cols: int
    stages: int
    min_blocks: int
    grain: int  # So many queries in a row share their bits of the mask.
    long_jobs: int  # These come first, for all heads.
    together: int  # The other jobs follow for so many heads at a time.

    @property
    def pieces(self) -> int:
        """Of 16 bytes, in a row of Q, K or V."""
        return self.sizes.head_dim // 8

    @property
    def panels(self) -> int:
        return ceil_div(self.sizes.head_dim, 64)

    @property
    def squares(self) -> int:
        return ceil_div(self.sizes.head_dim, 16)

    @property
    def tile_size(self) -> int:
        """The pieces of one step's keys, or of its values."""
        return self.panels * self.tile_cols * 8


class Job:
    """A warp has 16 queries. It copies four of them a turn, with eight threads for each."""

    def __init__(
        self, c: Config, threads: cuda.ThreadBlock, jobs: Buffer, queries: Buffer, bits: Buffer
    ) -> None:
        self.c, self.thread, self.queries, self.bits = c, threads.thread, queries, bits
        block, repeats, short_jobs = threads.block, c.sizes.repeats, len(jobs) - c.long_jobs
        is_long = let(block < c.long_jobs * repeats)
        late = let(maximum(block - c.long_jobs * repeats, 0))
        short_job = c.long_jobs + late // c.together % short_jobs
        self.job = let(select(is_long, block // repeats, short_job))
        short_repeat = late // (c.together * short_jobs) * c.together + late % c.together
        repeat = let(select(is_long, block % repeats, short_repeat))
        self.head = let((repeat * c.sizes.layouts + jobs[self.job, LAYOUT]).to("int64"))
        self.start = let(jobs[self.job, START])
        self.whole_steps = let(jobs[self.job, WHOLE_STEPS])
        self.steps = let(jobs[self.job, STEPS])
        self.first_bits = let(jobs[self.job, FIRST_BITS] - self.whole_steps)
        self.lane = let(self.thread % 32)
        self.warp_top = let(self.thread // 32 * 16)
        self.first_row = let(self.warp_top + self.lane // 4)  # Of the two whose scores it has.
        self.kept = allocate("int32", 2, c.tile_cols // 32)
        self.is_masked = len(bits) > 1

    def copy_piece(self, target: Value, operand: Buffer, line: Value, panel: Value) -> None:
        """This thread's piece of a row's panel, with zeros past the head's end."""
        piece, count = panel * 8 + self.lane % 8, self.c.pieces
        source = operand.address(line + (minimum(piece, count - 1) if count % 8 else piece))
        copy_async(target, source, below(piece, count, may_pass=count % 8))

    def load_q(self, Q: Buffer, tile: SwizzledTile) -> None:
        pieces = Q.in_pieces(8)
        for turn in unroll(4):
            y = let(self._row(turn))
            line = let(self._line(maximum(self.queries[self.job, y], 0)))
            for panel in unroll(self.c.panels):
                self.copy_piece(tile.address(y, self.lane % 8, panel), pieces, line, panel)

    def load_mask(self, step: Int) -> None:
        if not self.is_masked:
            return
        with when((step >= self.whole_steps) & (step < self.steps)):
            for row in unroll(2):
                band = (self.first_row + row * 8) // self.c.grain
                for word in unroll(self.c.tile_cols // 32):
                    self.kept[row, word] = self.bits[self.first_bits + step, word, band]

    def apply_mask(self, acc_s: Buffer, step: Value) -> None:
        if not self.is_masked:
            return
        with when(step >= self.whole_steps):
            for i in unroll(len(acc_s)):
                word = self.kept[i // 2 % 2, i // 16] >> (self.lane % 4 * 2)
                with when((word & (1 << (i // 4 % 4 * 8 + i % 2))) == 0):
                    acc_s[i] = -math.inf

    def store_o(self, O: Buffer, softmax: FragmentSoftmax, tile: SwizzledTile) -> None:
        """The outputs pass through shared memory, so that eight threads store 128 bytes."""
        c, pieces = self.c, O.in_pieces(8)
        queries = [let(self.queries[self.job, self._row(turn)]) for turn in range(4)]
        output = softmax.finalize()
        cuda.sync_block()
        for i in unroll(c.squares):
            address = tile.fragment(self.warp_top, i, self.lane)
            mma.store_fragment(O.dtype, address, output, 8 * i)
        cuda.sync_warp()
        for turn, query in enumerate(queries):
            for panel in unroll(c.panels):
                with when((query >= 0) & (panel * 8 + self.lane % 8 < c.pieces)):
                    piece = tile.piece(self._row(turn), self.lane % 8, panel)
                    pieces[self._line(query) + panel * 8 + self.lane % 8] = piece

    def _row(self, turn: Int) -> Value:
        return self.warp_top + turn * 4 + self.lane // 8

    def _line(self, query: Value) -> Value:
        return (self.head * self.c.sizes.q_len + query) * self.c.pieces
