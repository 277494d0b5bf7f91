"""Attention's forward pass on a CPU. tvm_cpu_job.py says how its operands lie."""

from typing import Any

from orchestrator.kernels.attention.arguments import ForwardArguments
from orchestrator.kernels.attention.tvm_cpu_job import Config, Job, VectorScores
from orchestrator.kernels.attention.tvm_scores import Row, Scores
from orchestrator.kernels.common.ir import (
    Value,
    allocate,
    divide,
    let,
    maximum,
    parallel,
    serial,
    when,
)
from orchestrator.kernels.common.softmax import CPU, VectorSoftmax
from orchestrator.planning.attention.tables import STEPS


def attention(*, c: Config, **arguments: Any) -> None:
    a = ForwardArguments(**arguments)
    for index in parallel(a.blocks):
        repeat, number = divide(index, a.job_count)
        job, place = Job(c, a, number), a.locate(number, repeat)
        queries, keys, values = (a.matrix(name, place) for name in "QKV")
        scores = Scores(a, c.options, CPU, by_key=False)

        def row_of(entry: Value) -> Row:
            query, head = a.unpacked(entry)
            return scores.row(place.sequence, place.head + head, query)

        q = job.load(a.Q, lambda entry: a.q_start(queries, entry))
        acc_s, acc_o = allocate("float32", job.cols, c.tile.width), job.zeros()
        options = VectorScores(job, scores, row_of)
        softmax = VectorSoftmax(c.tile, scores.scale_log2)
        for step in serial(a.field(number, STEPS)):
            job.find_columns(number, step, a.kv_len)
            job.multiply(acc_s, keys, q)
            job.apply_mask(acc_s, number, step)
            options.change(acc_s)
            row_scale = softmax.online_softmax(acc_s)
            job.accumulate(acc_o, values, acc_s, row_scale)

        rows = job.each_row("int32", lambda entry: a.o_row(place, entry))
        slots = job.slots(repeat)
        scales, lse, row_max, row_sum, sinks = (allocate("float32", c.tile.width) for _ in range(5))
        for y in serial(c.tile.width) if a.sinks else ():
            sinks[y] = a.sink(place.head + a.unpacked(maximum(job.entry(y), 0))[1], slots[y])
        for v, strip in enumerate(job.strips):
            ending = softmax.finish(v, sinks[strip] if a.sinks else None)
            scales[strip], row_sum[strip] = ending.scale, ending.row_sum
            row_max[strip], lse[strip] = softmax.row_max[v], 0
            with when(a.has_lse != 0):
                lse[strip] = ending.lse()
        job.store((a.O, a.partial), rows, slots, acc_o, scales)
        for y in serial(c.tile.width):
            with when(job.entry(y) >= 0):
                own = let(rows[y]), let(slots[y]), let(row_max[y]), let(row_sum[y])
                a.store_statistics(*own, lambda: lse[y])
