"""Attention's forward pass on a CPU. tvm_cpu_job.py says how its operands lie."""

from typing import Any

from orchestrator.kernels.attention.arguments import ForwardArguments, wide
from orchestrator.kernels.attention.tvm_cpu_job import Config, Job, VectorScores
from orchestrator.kernels.attention.tvm_scores import Row, Scores
from orchestrator.kernels.common.ir import Value, allocate, divide, parallel, serial, when
from orchestrator.kernels.common.softmax import CPU, VectorSoftmax
from orchestrator.planning.attention import STEPS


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
        scales, lse = (allocate("float32", c.tile.width) for _ in range(2))
        sinks = a.sinks and job.each_row(
            "float32", lambda e: a.sinks[place.head + a.unpacked(e)[1]]
        )
        for v, strip in enumerate(job.strips):
            ending = softmax.finish(v, sinks[strip] if sinks else None)
            scales[strip] = ending.scale
            with when(a.has_lse != 0):
                lse[strip] = ending.lse()
        job.store(a.O, rows, acc_o, scales)
        for y in serial(c.tile.width):
            with when((a.has_lse != 0) & (job.entry(y) >= 0)):
                a.LSE[wide(rows[y])] = lse[y]
