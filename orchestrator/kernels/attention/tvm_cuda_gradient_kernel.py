"""Attention's backward pass on Hopper. tvm_cpu_gradient_kernel.py has its formulas.

By query, a job has some queries and visits their keys and values, which gives dQ. By key
it has some keys and visits their queries and dO, for each head that shares them, which gives dK
and dV. That takes seven products where five would do, but no atomic sums.

The threads work on one product's result while the tensor cores run the next.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from orchestrator.kernels.attention.arguments import GradientArguments, wide
from orchestrator.kernels.attention.tvm_cuda_config import Config
from orchestrator.kernels.attention.tvm_cuda_job import (
    FragmentScores,
    Rows,
    Task,
    Visit,
    within_head,
)
from orchestrator.kernels.attention.tvm_cuda_producer import consumed
from orchestrator.kernels.attention.tvm_cuda_stages import Stages
from orchestrator.kernels.attention.tvm_scores import Scores
from orchestrator.kernels.common import cuda, wgmma
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    allocate,
    let,
    load_if,
    maximum,
    once,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.shared_memory import SwizzledTile
from orchestrator.kernels.common.softmax import GPU, LOG2_E


def gradient(*, c: Config, **arguments: Any) -> None:
    a = GradientArguments(**arguments)
    for stages, task in consumed(c, a):
        _differentiate(c, a, stages, task)


def _differentiate(c: Config, a: GradientArguments, stages: Stages, task: Task) -> None:
    job, repeat, split = task
    dtype, first = a.Q.dtype, a.locate(a.table_row(job, 0), repeat)
    rows = Rows(c, a, stages.threads.thread, a.table_row(job, 0))
    out_row = once(select(rows.exists, a.gradient_row(first, rows.entry), -1))
    scores = Scores(a, c.options, GPU, a.by_key)
    acc_s, acc_dp = (allocate("float32", c.tile_cols // 2) for _ in range(2))
    p, ds = (allocate("uint32", c.tile_cols // 4) for _ in range(2))  # In pairs, for wgmma.
    sums = [allocate("float32", c.panels * 32) for _ in range(1 + a.by_key)]  # dQ, or dK and dV.
    of_rows = None if a.by_key else _RowStatistics(a, rows, out_row)
    stages.await_own()
    if of_rows:
        of_rows.finish(stages.own_tile(1))
    for acc in sums:
        acc.fill(0)

    def multiply(acc: Buffer, which: int, stage: Value) -> None:
        """In registers the own operands are no faster, and CUDA 13.0's ptxas may overwrite them."""
        own = stages.own_tile(which, stages.role)
        wgmma.fence()
        for i in range(c.squares):
            left, right = wgmma.by_lines(own, i), wgmma.by_lines(stages.tile(stage), i)
            wgmma.multiply(dtype, acc.slice(0, len(acc)), left, right, add=i > 0)
        wgmma.commit()

    def accumulate(weights: Buffer, which: int, stage: Value) -> None:
        cuda.pin(weights)
        wgmma.fence()
        for i in range(c.tile_cols // 16):
            acc, right = sums[which], wgmma.by_columns(stages.tile(stage), i)
            wgmma.multiply(dtype, acc.slice(0, len(acc)), weights.slice(4 * i, 4), right)
        wgmma.commit()

    def statistic(which: int, stage: Value) -> Callable[[Value], Value]:
        """The log-sum-exp or the delta for each of a thread's registers."""
        if of_rows:
            values = of_rows.of_fragments
            return lambda register: values[which * 2 + register // 2 % 2]
        words, room = allocate("uint32", c.tile_cols // 4), stages.statistics(stage)
        for square in unroll(c.tile_cols // 16):
            words.view("uint32x4", c.tile_cols // 16)[square] = room[square * 4 + rows.lane % 4]
        return lambda register: words[register // 4 * 2 + register % 2].bits_as("float32")

    def exponentiate(step: Value, lse: Callable[[Value], Value]) -> None:
        """From the products to `p`. `acc_s` keeps P, times the softcap's derivative."""
        pair = allocate("float32", 2)
        for word in unroll(len(p)):
            for i in unroll(2):
                register = word * 2 + i
                score, derivative = options.changed(acc_s, step, register)
                power = let(score * scores.scale_log2 - lse(register))
                if c.options.changes_scores:  # A large bias leaves the log-sum-exp few digits.
                    power = select(power > 0.0, 0.0, power)
                cuda.ptx("ex2.approx.ftz.f32", pair[i], power)
                acc_s[register] = pair[i] if derivative is None else pair[i] * derivative
            if a.by_key:
                cuda.round_pair(dtype, p[word], pair[0], pair[1])

    def score_gradients(delta: Callable[[Value], Value]) -> None:
        def weight(i: Value) -> Value:
            return cuda.half_of(dtype, p[i // 2], i % 2) if c.rounds_weights else acc_s[i]

        for word in unroll(len(ds)):
            pair = (weight(i) * (acc_dp[i] - delta(i)) for i in (word * 2, word * 2 + 1))
            cuda.round_pair(dtype, ds[word], *pair)

    for member in serial(a.group, rolled=True) if a.by_key else [0]:
        visit = Visit(rows, a.table_row(job, member), split)
        own_row = scores.row(first.sequence, let(first.head + member), rows.entry)
        options = FragmentScores(visit, scores, own_row)
        visit.load_mask(0)
        for step in serial(visit.steps, rolled=True):
            left = stages.take()
            lse = statistic(0, left)  # Once the products run, they leave shared memory no time.
            multiply(acc_s, 0, left)
            right = stages.take()
            multiply(acc_dp, 1, right)
            wgmma.wait(1, acc_s)
            visit.apply_mask(acc_s, step)
            visit.load_mask(step + 1)
            exponentiate(step, lse)
            if a.by_key:
                accumulate(p, 1, right)
            else:
                cuda.pin(acc_s)
            wgmma.wait(int(a.by_key), acc_dp)
            score_gradients(statistic(1, right))
            accumulate(ds, 0, left)
            if a.by_key:
                wgmma.wait(1, sums[1])
            stages.ring.release(right)
            wgmma.wait(0, *sums)
            stages.ring.release(left)

    slot = a.slot(rows.place, repeat)
    for which, (target, partial) in enumerate(a.results):
        factor = 1.0 if which else a.scale
        rows.store(
            rows.destinations(target, out_row, partial, slot),
            lambda i: sums[which][i] * factor,
            stages.own_tile(which),
        )


class _RowStatistics:
    """The log-sum-exp and the delta of a job's queries, which it also leaves for the keys."""

    def __init__(self, a: GradientArguments, rows: Rows, out_row: Value) -> None:
        """Its loads start here."""
        self._a, self._rows, self._out_row = a, rows, out_row
        own, c = once(maximum(out_row, 0)), rows.c
        self._lse = once(a.LSE[wide(own)])
        self._dlse = once(load_if(a.has_dlse != 0, a.dLSE[wide(own)]))
        lines = [let(wide(rows.of_turn(own, turn)) * c.pieces) for turn in range(4)]
        pieces = [panel * 8 + rows.lane % 8 for panel in range(c.panels)]
        self._o = [
            [a.O.load_piece(line + wide(within_head(c, piece)), 8) for piece in pieces]
            for line in lines
        ]
        self.of_fragments = allocate("float32", 4)  # By statistic, and then by this thread's row.

    def finish(self, do_tile: SwizzledTile) -> None:
        a, rows, delta = self._a, self._rows, Variable("float32", 0)
        do = allocate(a.O.dtype, 8)
        for turn, pieces in enumerate(self._o):
            total = Variable("float32", 0)
            for panel, o in enumerate(pieces):
                do.in_pieces(8)[0] = do_tile.piece(rows.line(turn), rows.lane % 8, panel)
                for i in unroll(8):
                    total.set(total + o[i].to("float32") * do[i].to("float32"))
            cuda.across_lanes(total, operator.add, 8)
            own = cuda.from_lane(total, rows.lane % 4 * 8)
            delta.set(select(rows.lane % 16 // 4 == turn, own, delta))
        lse = select(self._lse == -math.inf, math.inf, self._lse * LOG2_E)
        for which, value in enumerate((once(lse), once(delta - self._dlse))):
            with when((self._out_row >= 0) & (rows.lane // 16 == which)):
                a.statistics[wide(self._out_row) * 2 + which] = value
            for row in range(2):
                self.of_fragments[which * 2 + row] = rows.of_fragment(value, row)
