"""What a thread block of Hopper's attention works on: its queries, their mask and their outputs."""

import math
from dataclasses import dataclass

from orchestrator.kernels.attention.arguments import (
    ROW_MAX,
    ROW_SUM,
    STATISTICS,
    Arguments,
    divide_by,
    wide,
)
from orchestrator.kernels.common import cuda, mma
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    Variable,
    allocate,
    below,
    let,
    maximum,
    minimum,
    once,
    select,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import copy_async
from orchestrator.kernels.common.shared_memory import SwizzledTile
from orchestrator.kernels.common.softmax import FragmentSoftmax
from orchestrator.kernels.common.space import ceil_div
from orchestrator.planning.attention import FIRST_BITS, START, STEPS, WHOLE_STEPS


@dataclass(frozen=True)
class Config:
    """The kernel's constants."""

    head_dim: int
    run: int  # So many keys of a visit are neighbours.
    tile_rows: int
    tile_cols: int
    stages: int
    min_blocks: int
    keeps_q_shared: bool  # Otherwise the queries lie in registers.

    @property
    def pieces(self) -> int:
        """Of 16 bytes, in a row of Q, K or V."""
        return self.head_dim // 8

    @property
    def panels(self) -> int:
        return ceil_div(self.head_dim, 64)

    @property
    def squares(self) -> int:
        return ceil_div(self.head_dim, 16)

    @property
    def tile_size(self) -> int:
        """The pieces of one step's keys, or of its values."""
        return self.panels * self.tile_cols * 8


class Job:
    """A warp has 16 queries. It copies four of them a turn, with eight threads for each."""

    def __init__(self, c: Config, a: Arguments, threads: cuda.ThreadBlock) -> None:
        self.c, self.a, self.thread, self._block = c, a, threads.thread, threads.block
        block, split = divide_by(threads.block, a.splits, a.splits_inverse)
        is_long = let(block < a.long_jobs * a.repeats)
        index = once(block - select(is_long, 0, a.long_jobs * a.repeats))
        # A turn is one job for some repeats. Rounds of turns over the short jobs follow the long.
        inverse = once(select(is_long, a.repeats_inverse, a.together_inverse))
        turn, repeat = divide_by(index, once(select(is_long, a.repeats, a.together)), inverse)
        rounds, short_job = divide_by(turn, a.job_count - a.long_jobs, a.short_jobs_inverse)
        job = once(select(is_long, turn, a.long_jobs + short_job))
        self.origins = a.locate(job, once(select(is_long, 0, rounds * a.together) + repeat))
        steps = let(a.field(job, STEPS))
        share = divide_by(steps + a.splits - 1, a.splits, a.splits_inverse)[0]
        first = once(minimum(split * share, steps))
        self.start = let(a.field(job, START) + first * (c.tile_cols // c.run))
        self.whole_steps = let(a.field(job, WHOLE_STEPS) - first)
        self.steps = once(minimum(share, steps - first))
        self.first_bits = let(a.field(job, FIRST_BITS) - self.whole_steps)
        self.lane = let(self.thread % 32)
        self.warp_top = let(self.thread // 32 * 16)
        # The bits of a warp's queries for one step, spread over its lanes.
        self.kept = allocate("int32", c.tile_cols // 64)
        self.kept.fill(0)
        # A lane works out where one of its warp's queries lies, and the others ask it.
        row = wide(job) * c.tile_rows + wide(self.warp_top + self.lane % 16)
        self._entry = let(a.queries[row])
        self._o_row = once(select(self._entry < 0, -1, self.origins.o + a.o_offset(self._entry)))

    def piece_of(self, panel: Int) -> Value:
        """This thread's piece of a row's panel, or the last piece if the head ends before it."""
        piece, count = panel * 8 + self.lane % 8, self.c.pieces
        return minimum(piece, count - 1) if count % 8 else piece

    def copy_piece(
        self, target: Value, source: Value, panel: Int, l2_policy: Value | None = None
    ) -> None:
        """With zeros past the head's end."""
        count = self.c.pieces
        copy_async(
            target, source, below(panel * 8 + self.lane % 8, count, may_pass=count % 8), l2_policy
        )

    def load_q(self, tile: SwizzledTile, after: list[Buffer]) -> None:
        """The copies seem to need what is loaded into `after`, or ptxas would load that later."""
        a, loaded = self.a, Variable("int32", 0)
        for buffer in after:
            for i in unroll(len(buffer)):
                loaded.set(loaded | buffer[i])
        zero = let(loaded & (a.splits >> 30))
        own = once(a.Q.number_of(self.origins.q + a.q_offset(maximum(self._entry, 0))))
        for turn in unroll(4):
            row = cuda.from_lane(own, turn * 4 + self.lane // 8)
            for panel in unroll(self.c.panels):
                source = (row + wide(self.piece_of(panel) * 16 + zero)).as_address()
                self.copy_piece(tile.address(self._row(turn), self.lane % 8, panel), source, panel)

    def load_mask(self, step: Int) -> None:
        c, shift = self.c, self.a.grain_bits
        with when((step >= self.whole_steps) & (step < self.steps)):
            first = let((self.first_bits + step) * ((c.tile_cols // 32 * c.tile_rows) >> shift))
            for pair in unroll(len(self.kept)):
                word, row = pair * 2 + self.lane // 16, self.warp_top + self.lane % 16
                self.kept[pair] = self.a.bits[wide(first + ((word * c.tile_rows + row) >> shift))]

    def apply_mask(self, acc_s: Buffer, step: Value) -> None:
        with when(step >= self.whole_steps):
            words = allocate("int32", 4 * len(self.kept))  # By word, and then by this thread's row.
            for i in unroll(len(words)):
                words[i] = cuda.from_lane(self.kept[i // 4], i % 4 * 8 + self.lane // 4)
            for i in unroll(len(acc_s)):
                word = words[i // 16 * 2 + i // 2 % 2] >> (self.lane % 4 * 2)
                with when((word & (1 << (i // 4 % 4 * 8 + i % 2))) == 0):
                    acc_s[i] = -math.inf

    def store_o(self, softmax: FragmentSoftmax, tile: SwizzledTile) -> None:
        """The outputs pass through shared memory, so that eight threads store 128 bytes."""
        c, pieces = self.c, self.a.O.in_pieces(8)
        rows = [cuda.from_lane(self._o_row, turn * 4 + self.lane // 8) for turn in range(4)]
        output = softmax.finalize()
        cuda.sync_block()
        for i in unroll(c.squares):
            address = tile.fragment(self.warp_top, i, self.lane)
            mma.store_fragment(self.a.O.dtype, address, output, 8 * i)
        cuda.sync_warp()
        for turn, row in enumerate(rows):
            line = let(wide(row) * c.pieces)
            for panel in unroll(c.panels):
                with when((row >= 0) & (panel * 8 + self.lane % 8 < c.pieces)):
                    piece = tile.piece(self._row(turn), self.lane % 8, panel)
                    pieces[line + wide(panel * 8 + self.lane % 8)] = piece

    def store_partial(self, softmax: FragmentSoftmax, acc_o: Buffer) -> None:
        """What this thread block's share of the keys gives, for tvm_combine_kernel.py."""
        a, head_dim = self.a, self.c.head_dim
        split = divide_by(self._block, a.splits, a.splits_inverse)[1]
        for row in range(2):
            o_row, row_sum = (
                cuda.from_lane(self._o_row, self.lane // 4 + row * 8),
                softmax.whole_sum(row),
            )
            with when(o_row >= 0):
                part = wide(o_row) * wide(a.splits) + wide(split)
                start = let(part * (head_dim + STATISTICS))
                for i in unroll(head_dim // 4):
                    column = i // 2 * 8 + self.lane % 4 * 2 + i % 2
                    a.partial[start + wide(column)] = acc_o[i // 2 * 4 + row * 2 + i % 2]
                a.partial[start + head_dim + ROW_MAX] = softmax.row_max[row]
                a.partial[start + head_dim + ROW_SUM] = row_sum

    def _row(self, turn: Int) -> Value:
        return self.warp_top + turn * 4 + self.lane // 8
