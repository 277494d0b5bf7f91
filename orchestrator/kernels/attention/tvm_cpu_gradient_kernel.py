"""Attention's backward pass on a CPU. tvm_cpu_job.py says how its operands lie.

    P = exp(S - LSE)    dP = dO · Vᵀ    dS = P (dP - delta)
    dQ = dS · K         dK = dSᵀ · Q    dV = Pᵀ · dO

By query it gives dQ, and by key dK and dV. Each sum is one job's, so its order never changes.
"""

import math
from typing import Any

from orchestrator.kernels.attention.arguments import GradientArguments, Place, wide
from orchestrator.kernels.attention.tvm_cpu_job import Config, Job, VectorScores
from orchestrator.kernels.attention.tvm_scores import Scores
from orchestrator.kernels.common import vectors
from orchestrator.kernels.common.ir import (
    Buffer,
    allocate,
    constant,
    divide,
    let,
    load_if,
    parallel,
    select,
    serial,
    when,
)
from orchestrator.kernels.common.softmax import CPU, LOG2_E
from orchestrator.planning.attention.tables import STEPS


def gradient(*, c: Config, **arguments: Any) -> None:
    a, lanes = GradientArguments(**arguments), c.tile.lanes
    for index in parallel(a.blocks):
        repeat, number = divide(index, a.job_count)
        job = Job(c, a, a.table_row(number, 0))
        first = a.locate(job.job, repeat)
        scores = Scores(a, c.options, CPU, a.by_key)
        own = [job.load(matrix.buffer, matrix.row) for matrix in a.own(first)]
        rows = job.each_row("int32", lambda entry: a.gradient_row(first, entry))
        acc_s, acc_dp, derivatives = (allocate("float32", job.cols, c.tile.width) for _ in range(3))
        sums = [job.zeros() for _ in range(2 if a.by_key else 1)]  # dQ, or dK and dV.
        of_rows = None if a.by_key else _statistics(a, job, rows, first, own[1])

        for member in serial(a.group) if a.by_key else [0]:
            place = first._replace(head=let(first.head + member))
            visit = a.table_row(number, member)
            visited = a.visited(place)
            options = VectorScores(job, scores, lambda e: scores.row(place.sequence, place.head, e))
            for step in serial(a.field(visit, STEPS)):
                job.find_columns(visit, step, a.visited_len)
                job.multiply(acc_s, visited[0], own[0])
                job.multiply(acc_dp, visited[1], own[1])
                job.apply_mask(acc_s, visit, step)
                options.change(acc_s, derivatives)
                for x in serial(job.cols):
                    at = let(wide(a.output_row(place.sequence, place.head, job.columns[x])) * 2)
                    for strip in job.strips:
                        lse, delta = (
                            let(
                                of_rows[i][strip]
                                if of_rows
                                else vectors.splat(a.statistics[at + i], lanes)
                            )
                            for i in range(2)
                        )
                        power = let(acc_s[x, strip] * vectors.splat(scores.scale_log2, lanes) - lse)
                        acc_s[x, strip] = p = CPU.exp2(select(power > 0.0, 0.0, power))
                        ds = p * (acc_dp[x, strip] - delta)
                        acc_dp[x, strip] = ds * derivatives[x, strip] if c.options.softcap else ds
                for acc, matrix, weights in zip(sums, visited, (acc_dp, acc_s), strict=False):
                    job.accumulate(acc, matrix, weights)

        slots = job.slots(repeat)
        for targets, acc, factor in zip(
            a.results, sums, (a.scale, constant(1, "float32")), strict=False
        ):
            job.store(targets, rows, slots, acc, job.each_row("float32", lambda _: factor))


def _statistics(
    a: GradientArguments, job: Job, rows: Buffer, place: Place, do: Buffer
) -> list[Buffer]:
    """The log-sum-exp and the delta of a job's queries, which it also leaves for the keys."""
    o = job.load(a.O, lambda entry: wide(a.gradient_row(place, entry)) * job.head_dim)
    lse, delta = (allocate("float32", job.tile.width) for _ in range(2))
    for y in serial(job.tile.width):
        given = let(a.LSE[wide(rows[y])])
        lse[y] = select(given == -math.inf, math.inf, given * LOG2_E)
        delta[y] = 0.0 - load_if(a.has_dlse != 0, a.dLSE[wide(rows[y])])
    for d in serial(job.head_dim):
        for strip in job.strips:
            delta[strip] += o[d, strip] * do[d, strip]
    for y in serial(job.tile.width):
        with when(job.entry(y) >= 0):
            a.statistics[wide(rows[y]) * 2] = lse[y]
            a.statistics[wide(rows[y]) * 2 + 1] = delta[y]
    return [lse, delta]
