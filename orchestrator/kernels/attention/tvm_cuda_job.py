"""What a thread block of Hopper's attention works on in either pass: its rows, and their visit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.kernels.attention.arguments import Arguments, ScoreOptions, divide_by, wide
from orchestrator.kernels.attention.tvm_scores import Row, Scores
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
from orchestrator.kernels.common.space import ceil_div
from orchestrator.planning.attention import FIRST_BITS, START, WHOLE_STEPS


@dataclass(frozen=True)
class Config:
    """The kernels' constants."""

    head_dim: int
    run: int  # So many columns of a visit are neighbours.
    options: ScoreOptions
    tile_rows: int
    tile_cols: int
    stages: int
    min_blocks: int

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

    @property
    def rows_size(self) -> int:
        """The pieces of one of a job's own operands."""
        return self.panels * self.tile_rows * 8


def scheduled(a: Arguments, block: Value) -> tuple[Value, Value]:
    """The job and the repeat that have this place in the grid."""
    is_long = let(block < a.long_jobs * a.repeats)
    index = once(block - select(is_long, 0, a.long_jobs * a.repeats))
    # A turn is one job for some repeats. Rounds of turns over the short jobs follow the long.
    inverse = once(select(is_long, a.repeats_inverse, a.together_inverse))
    turn, repeat = divide_by(index, once(select(is_long, a.repeats, a.together)), inverse)
    rounds, short_job = divide_by(turn, a.job_count - a.long_jobs, a.short_jobs_inverse)
    job = once(select(is_long, turn, a.long_jobs + short_job))
    return job, once(select(is_long, 0, rounds * a.together) + repeat)


class Rows:
    """A warp has 16 of a job's rows. It copies four of them a turn, with eight threads for each.

    A lane works out where one of its warp's rows lies, and the others ask it.
    """

    def __init__(self, c: Config, a: Arguments, thread: Value, job: Value) -> None:
        self.c, self.a, self.thread = c, a, thread
        self.lane = let(thread % 32)
        self.warp_top = let(thread // 32 * 16)
        given = let(a.queries[wide(job) * c.tile_rows + wide(self.warp_top + self.lane % 16)])
        self.exists, self.entry = given >= 0, maximum(given, 0)

    def of_turn(self, own: Value, turn: Int) -> Value:
        """From each lane's value for its own row, that of the row which this thread copies."""
        return cuda.from_lane(own, turn * 4 + self.lane // 8)

    def of_fragment(self, own: Value, row: Int) -> Value:
        """The same for one of the two rows of this thread's sums."""
        return cuda.from_lane(own, self.lane // 4 + row * 8)

    def line(self, turn: Int) -> Value:
        return self.warp_top + turn * 4 + self.lane // 8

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

    def load(self, tile: SwizzledTile, operand: Buffer, start: Value, after: list[Buffer]) -> None:
        """The copies seem to need what is loaded into `after`, or ptxas would load that later."""
        own, loaded = once(operand.number_of(start)), Variable("int32", 0)
        for buffer in after:
            for i in unroll(len(buffer)):
                loaded.set(loaded | buffer[i])
        zero = let(loaded & (self.a.grain_bits >> 30))
        for turn in unroll(4):
            row = self.of_turn(own, turn)
            for panel in unroll(self.c.panels):
                source = (row + wide(self.piece_of(panel) * 16 + zero)).as_address()
                self.copy_piece(tile.address(self.line(turn), self.lane % 8, panel), source, panel)

    def store(
        self, target: Buffer, own: Value, value: Callable[[Value], Value], tile: SwizzledTile
    ) -> None:
        """The sums pass through shared memory, so that eight threads store 128 bytes.

        `own` is a lane's row of the target, or -1. No warp may still be reading the tile.
        """
        c, pieces = self.c, target.in_pieces(8)
        rows = [self.of_turn(own, turn) for turn in range(4)]
        for i in unroll(c.squares):
            address = tile.fragment(self.warp_top, i, self.lane)
            mma.store_fragment(target.dtype, address, value, 8 * i)
        cuda.sync_warp()
        for turn, row in enumerate(rows):
            line = let(wide(row) * c.pieces)
            for panel in unroll(c.panels):
                with when((row >= 0) & (panel * 8 + self.lane % 8 < c.pieces)):
                    piece = tile.piece(self.line(turn), self.lane % 8, panel)
                    pieces[line + wide(panel * 8 + self.lane % 8)] = piece


class Visit:
    """So many steps of a job from its step `first` on, among `length` tokens."""

    def __init__(self, rows: Rows, job: Value, first: Int, steps: Value, length: Value) -> None:
        self.rows, self.c, self.a, self.length = rows, rows.c, rows.a, length
        self.start = let(self.a.field(job, START) + first * (self.c.tile_cols // self.c.run))
        self.whole_steps = let(self.a.field(job, WHOLE_STEPS) - first)
        self.steps = steps
        self.first_bits = let(self.a.field(job, FIRST_BITS) - self.whole_steps)
        # The bits of a warp's rows for one step, spread over its lanes.
        self.kept = allocate("int32", self.c.tile_cols // 64)
        self.kept.fill(0)

    def load_mask(self, step: Int) -> None:
        c, shift, lane = self.c, self.a.grain_bits, self.rows.lane
        with when((step >= self.whole_steps) & (step < self.steps)):
            first = let((self.first_bits + step) * ((c.tile_cols // 32 * c.tile_rows) >> shift))
            for pair in unroll(len(self.kept)):
                word, row = pair * 2 + lane // 16, self.rows.warp_top + lane % 16
                self.kept[pair] = self.a.bits[wide(first + ((word * c.tile_rows + row) >> shift))]

    def apply_mask(self, acc_s: Buffer, step: Value, kept: Buffer) -> None:
        lane = self.rows.lane
        with when(step >= self.whole_steps):
            words = allocate("int32", 4 * len(kept))  # By word, and then by this thread's row.
            for i in unroll(len(words)):
                words[i] = cuda.from_lane(kept[i // 4], i % 4 * 8 + lane // 4)
            for i in unroll(len(acc_s)):
                word = words[i // 16 * 2 + i // 2 % 2] >> (lane % 4 * 2)
                with when((word & (1 << (i // 4 % 4 * 8 + i % 2))) == 0):
                    acc_s[i] = -math.inf

    def column(self, step: Value, register: Value) -> Value:
        """The token whose score this thread has in that register."""
        run, octet = self.c.run, register // 4 * 8
        place = octet + self.rows.lane % 4 * 2 + register % 2
        first = wide(let(self.start + step * (self.c.tile_cols // run)))
        found = self.a.keys[first + wide((octet if run >= 8 else place) // run)]
        return let(minimum(found + place % run, self.length - 1))


class FragmentScores:
    """The score options for the two rows of which a thread has a quarter."""

    def __init__(self, visit: Visit, scores: Scores, own: Row) -> None:
        """`own` is for the lane's own row."""
        self._visit, self._scores = visit, scores
        self._terms = [allocate(term.dtype, 2) for term in own]
        for row in unroll(2) if scores.options.changes_scores else ():
            for term, buffer in zip(own, self._terms, strict=True):
                buffer[row] = visit.rows.of_fragment(term, row)

    def changed(self, acc_s: Buffer, step: Value, register: Value) -> tuple[Value, Value | None]:
        """One score, and the softcap's derivative."""
        scores = self._scores
        if not scores.options.changes_scores:
            return let(acc_s[register]), None
        row = Row(*(let(term[register // 2 % 2]) for term in self._terms))
        column = self._visit.column(step, register)
        bias = let(scores.bias(row.bias_start, column)) if scores.options.bias else None
        return scores.changed(acc_s[register], row.slope, row.position - column, bias)
