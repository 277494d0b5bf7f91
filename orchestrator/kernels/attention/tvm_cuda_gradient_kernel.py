"""Attention's backward pass on Hopper. tvm_cpu_gradient_kernel.py has its formulas.

By query, a thread block has some queries and gathers their keys and values, which gives dQ. By key
it has some keys and gathers their queries and dO, for each head that shares them, which gives dK
and dV. That takes seven products where five would do, but no atomic sums.

The threads work on one product's result while the tensor cores run the next.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from orchestrator.kernels.attention.arguments import GradientArguments, Matrix, wide
from orchestrator.kernels.attention.tvm_cuda_job import (
    Config,
    FragmentScores,
    Rows,
    Visit,
    scheduled,
)
from orchestrator.kernels.attention.tvm_cuda_ring import GradientRing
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
from orchestrator.kernels.common.pipeline import await_copies, commit_copies
from orchestrator.kernels.common.shared_memory import SwizzledTile, shared_memory
from orchestrator.kernels.common.softmax import GPU, LOG2_E
from orchestrator.planning.attention import STEPS


def gradient(*, c: Config, **arguments: Any) -> None:
    a, dtype, last = GradientArguments(**arguments), arguments["Q"].dtype, c.stages - 1
    threads = cuda.launch(a.blocks, 2 * c.tile_rows, c.min_blocks)
    # A job's own operands stay in shared memory. In registers they are no faster, and the ptxas of
    # CUDA 13.0 then overwrites them with the weights of the later products.
    sizes = c.stages * 2 * c.tile_size, 2 * c.rows_size, c.stages * c.tile_cols // 2 * a.by_key
    stages, own_room, statistics_room = shared_memory(threads, *sizes)
    own_tiles = [SwizzledTile(own_room + i * c.rows_size, c.tile_rows) for i in range(2)]
    top = cuda.warpgroup(threads) * (64 * 8) if c.tile_rows > 64 else 0
    of_warpgroup = [SwizzledTile(tile.region + top, c.tile_rows) for tile in own_tiles]
    job, repeat = scheduled(a, threads.block)
    first = a.locate(a.table_row(job, 0), repeat)
    rows = Rows(c, a, threads.thread, a.table_row(job, 0))
    out_row = once(select(rows.exists, a.gradient_row(first, rows.entry), -1))
    scores = Scores(a, c.options, GPU, a.by_key)
    acc_s, acc_dp = (allocate("float32", c.tile_cols // 2) for _ in range(2))
    p, ds = (allocate("uint32", c.tile_cols // 4) for _ in range(2))  # In pairs, for wgmma.
    sums = [allocate("float32", c.panels * 32) for _ in range(1 + a.by_key)]  # dQ, or dK and dV.
    for acc in sums:
        acc.fill(0)

    def multiply(acc: Buffer, which: int) -> None:
        for i in range(c.squares):
            left = wgmma.by_lines(of_warpgroup[which], i)
            right = wgmma.by_lines(ring.tile(stage, which), i)
            wgmma.multiply(dtype, acc.slice(0, len(acc)), left, right, add=i > 0)
        wgmma.commit()

    def accumulate(weights: Buffer, which: int) -> None:
        cuda.pin(weights)
        wgmma.fence()
        for i in range(c.tile_cols // 16):
            acc, right = sums[which], wgmma.by_columns(ring.tile(stage, which), i)
            wgmma.multiply(dtype, acc.slice(0, len(acc)), weights.slice(4 * i, 4), right)
        wgmma.commit()

    def statistic(which: int, square: Value) -> Callable[[Value], Value]:
        if of_rows:
            values = of_rows.of_fragments
            return lambda register: values[which * 2 + register // 2 % 2]
        return ring.statistics(let(stage), which, square)

    def exponentiate(step: Value) -> None:
        """From the products to `p`. `acc_s` keeps P, times the softcap's derivative."""
        pair = allocate("float32", 2)
        for square in unroll(c.tile_cols // 16):
            lse = statistic(0, square)
            for word in unroll(4):
                for i in unroll(2):
                    register = square * 8 + word * 2 + i
                    score, derivative = options.changed(acc_s, step, register)
                    power = let(score * scores.scale_log2 - lse(word * 2 + i))
                    if c.options.changes_scores:  # A large bias leaves the log-sum-exp few digits.
                        power = select(power > 0.0, 0.0, power)
                    cuda.ptx("ex2.approx.ftz.f32", pair[i], power)
                    acc_s[register] = pair[i] if derivative is None else pair[i] * derivative
                if a.by_key:
                    cuda.round_pair(dtype, p[square * 4 + word], pair[0], pair[1])

    def differentiate() -> None:
        for square in unroll(c.tile_cols // 16):
            delta = statistic(1, square)
            for word in unroll(4):
                pair = (
                    acc_s[square * 8 + i] * (acc_dp[square * 8 + i] - delta(i))
                    for i in (word * 2, word * 2 + 1)
                )
                cuda.round_pair(dtype, ds[square * 4 + word], *pair)

    for member in serial(a.group, rolled=True) if a.by_key else [0]:
        place, row = first._replace(head=let(first.head + member)), a.table_row(job, member)
        visit = Visit(rows, row, 0, let(a.field(row, STEPS)), a.visited_len)
        start = let(wide(a.output_row(place.sequence, place.head, 0)) * 2)
        of_columns = Matrix(a.statistics, start, let(a.query_rows * 2)) if a.by_key else None
        ring = GradientRing(visit, stages, a.visited(place), of_columns, statistics_room)
        options = FragmentScores(visit, scores, scores.row(place.sequence, place.head, rows.entry))
        of_rows = None if a.by_key else _RowStatistics(a, rows, out_row)
        visit.load_mask(0)
        with when(member == 0):
            for tile, matrix in zip(own_tiles, a.own(place), strict=True):
                rows.load(tile, matrix.buffer, matrix.row(rows.entry), [*ring.runs, visit.kept])
        commit_copies()
        ring.start()
        if of_rows:
            await_copies(last)
            of_rows.finish(own_tiles[1])

        stage, previous = Variable("int32", 0), Variable("int32", last)
        kept = allocate("int32", len(visit.kept))
        for step in serial(visit.steps, rolled=True):
            await_copies(c.stages - 2, for_wgmma=True)
            wgmma.fence()
            multiply(acc_s, 0)
            multiply(acc_dp, 1)
            for i in unroll(len(kept)):
                kept[i] = visit.kept[i]
            visit.load_mask(step + 1)
            ring.load_next(step, let(previous))
            wgmma.wait(1, acc_s)
            visit.apply_mask(acc_s, step, kept)
            exponentiate(step)
            if a.by_key:
                accumulate(p, 1)
            else:
                cuda.pin(acc_s)
            wgmma.wait(int(a.by_key), acc_dp)
            differentiate()
            accumulate(ds, 0)
            previous.set(stage)
            stage.set(select(stage == last, 0, stage + 1))
            wgmma.wait(0, *sums)
        await_copies(0)

    tiles = [SwizzledTile(stages + i * c.rows_size, c.tile_rows) for i in range(2)]
    rows.store(a.dK if a.by_key else a.dQ, out_row, lambda i: sums[0][i] * a.scale, tiles[0])
    if a.by_key:
        rows.store(a.dV, out_row, lambda i: sums[1][i], tiles[1])


class _RowStatistics:
    """The log-sum-exp and the delta of a job's queries, which it also leaves for the keys."""

    def __init__(self, a: GradientArguments, rows: Rows, out_row: Value) -> None:
        """Its loads start here, ahead of the copies."""
        self._a, self._rows, self._out_row = a, rows, out_row
        own, c = once(maximum(out_row, 0)), rows.c
        self._lse = once(a.LSE[wide(own)])
        self._dlse = once(load_if(a.has_dlse != 0, a.dLSE[wide(own)]))
        lines = [let(wide(rows.of_turn(own, turn)) * c.pieces) for turn in range(4)]
        self._o = [
            [a.O.load_piece(line + wide(rows.piece_of(panel)), 8) for panel in range(c.panels)]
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
