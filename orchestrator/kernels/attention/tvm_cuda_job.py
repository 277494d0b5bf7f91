"""What a thread block of Hopper's attention works on in either pass: its rows, and their visit."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.kernels.attention.arguments import (
    Arguments,
    ForwardArguments,
    divide_by,
    wide,
)
from orchestrator.kernels.attention.tvm_cuda_config import Config
from orchestrator.kernels.attention.tvm_scores import Row, Scores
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
    once,
    select,
    unroll,
    when,
)
from orchestrator.kernels.common.shared_memory import SwizzledTile
from orchestrator.planning.attention.tables import FIRST_BITS, START, STEPS, WHOLE_STEPS


class Task(NamedTuple):
    """What a thread block does next."""

    job: Value
    repeat: Value
    split: Value


def scheduled(a: Arguments, block: Value) -> Task:
    """The task that has this place in the order of all."""
    split = let(0)
    if isinstance(a, ForwardArguments):
        block, split = divide_by(block, a.splits, a.splits_inverse)
    is_long = let(block < a.long_jobs * a.repeats)
    index = once(block - select(is_long, 0, a.long_jobs * a.repeats))
    # A turn is one job for some repeats. Rounds of turns over the short jobs follow the long.
    inverse = once(select(is_long, a.repeats_inverse, a.together_inverse))
    turn, repeat = divide_by(index, once(select(is_long, a.repeats, a.together)), inverse)
    rounds, short_job = divide_by(turn, a.job_count - a.long_jobs, a.short_jobs_inverse)
    job = once(select(is_long, turn, a.long_jobs + short_job))
    return Task(job, once(select(is_long, 0, rounds * a.together) + repeat), split)


def share_of(a: Arguments, row: Value, split: Value) -> tuple[Int, Value]:
    """Of the steps of a row of the tables, the first that this split has, and how many."""
    steps = cuda.from_lane(a.field(row, STEPS), 0)
    if not isinstance(a, ForwardArguments):
        return 0, steps
    share = divide_by(steps + a.splits - 1, a.splits, a.splits_inverse)[0]
    first = once(minimum(split * share, steps))
    return first, once(minimum(share, steps - first))


def within_head(c: Config, piece: Value) -> Value:
    """This piece of a row, or the last one if the head ends before it."""
    return minimum(piece, c.pieces - 1) if c.pieces % 8 else piece


class Rows:
    """A warp has 16 of a job's rows. It stores four of them a turn, with eight threads for each.

    A lane works out where one of its warp's rows lies, and the others ask it.
    """

    def __init__(self, c: Config, a: Arguments, thread: Value, job: Value) -> None:
        self.c, self.a = c, a
        self.lane = let(thread % 32)
        self.warp_top = let(thread // 32 * 16)
        self.place = let(wide(job) * c.tile_rows + wide(self.warp_top + self.lane % 16))
        given = let(a.queries[self.place])
        self.exists, self.entry = given >= 0, maximum(given, 0)

    def of_turn(self, own: Value, turn: Int) -> Value:
        """From each lane's value for its own row, that of the row which this thread copies."""
        return cuda.from_lane(own, turn * 4 + self.lane // 8)

    def of_fragment(self, own: Value, row: Int) -> Value:
        """The same for one of the two rows of this thread's sums."""
        return cuda.from_lane(own, self.lane // 4 + row * 8)

    def line(self, turn: Int) -> Value:
        return self.warp_top + turn * 4 + self.lane // 8

    def store(self, rows: list[Value], value: Callable[[Value], Value], tile: SwizzledTile) -> None:
        """The sums pass through the warp's rows of the tile, so eight threads store 128 bytes."""
        c = self.c
        for i in unroll(c.squares):
            address = tile.fragment(self.warp_top, i, self.lane)
            mma.store_fragment(self.a.Q.dtype, address, value, 8 * i)
        cuda.sync_warp()
        words = allocate("uint32", 16 * c.panels)
        places = list(enumerate(itertools.product(range(4), range(c.panels))))
        for at, (turn, panel) in places:  # All loads first, so that none waits for a store.
            piece = tile.piece(self.line(turn), self.lane % 8, panel)
            words.view("uint32x4", len(places))[at] = piece
        for at, (turn, panel) in places:
            piece = panel * 8 + self.lane % 8
            with when((rows[turn] != 0) & below(piece, c.pieces, may_pass=c.pieces % 8)):
                address = (rows[turn] + wide(piece * 16)).as_address()
                cuda.ptx("st.global.v4.b32", address, *words.slice(4 * at, 4))

    def destinations(self, target: Buffer, row: Value, partial: Buffer, slot: Value) -> list[Value]:
        """For `store`: the address of each turn's row, or 0 where the job has none."""
        direct, merged = (
            buffer.number_of(wide(number) * self.c.head_dim)
            for buffer, number in ((target, row), (partial, slot))
        )
        own = once(select(self.exists, select(slot < 0, direct, merged), 0))
        return [self.of_turn(own, turn) for turn in range(4)]


class Visit:
    """A split's steps of one row of the tables."""

    def __init__(self, rows: Rows, row: Value, split: Value) -> None:
        self.rows, self.c, self.a = rows, rows.c, rows.a
        first, self.steps = share_of(self.a, row, split)
        self.start = let(self.a.field(row, START) + first * (self.c.tile_cols // self.c.run))
        self.whole_steps = let(cuda.from_lane(self.a.field(row, WHOLE_STEPS), 0) - first)
        self.first_bits = let(self.a.field(row, FIRST_BITS) - self.whole_steps)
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

    def apply_mask(self, acc_s: Buffer, step: Value) -> None:
        lane, kept = self.rows.lane, self.kept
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
        return let(minimum(found + place % run, self.a.visited_len - 1))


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
