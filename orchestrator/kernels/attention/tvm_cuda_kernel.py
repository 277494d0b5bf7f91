"""Attention on Hopper. A job has `tile_rows` queries, and visits `tile_cols` keys a step.

A consumer sends a step's scores and the last step's outputs to the tensor cores together, and works
on its softmax once the scores are there. The other consumers' products run meanwhile too. Making
them take turns by barriers gains nothing.
"""

from typing import Any

from orchestrator.kernels.attention.arguments import ForwardArguments
from orchestrator.kernels.attention.tvm_cuda_config import Config
from orchestrator.kernels.attention.tvm_cuda_job import FragmentScores, Rows, Task, Visit
from orchestrator.kernels.attention.tvm_cuda_producer import consumed
from orchestrator.kernels.attention.tvm_cuda_stages import Stages
from orchestrator.kernels.attention.tvm_scores import Scores
from orchestrator.kernels.common import wgmma
from orchestrator.kernels.common.ir import (
    Value,
    Variable,
    allocate,
    let,
    once,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.softmax import GPU, FragmentSoftmax


def attention(*, c: Config, **arguments: Any) -> None:
    a = ForwardArguments(**arguments)
    for stages, task in consumed(c, a):
        _attend(c, a, stages, task)


def _attend(c: Config, a: ForwardArguments, stages: Stages, task: Task) -> None:
    job, repeat, split = task
    place = a.locate(job, repeat)
    rows = Rows(c, a, stages.threads.thread, job)
    visit = Visit(rows, job, split)
    planned_slot = a.slot(rows.place, repeat)
    acc_s = allocate("float32", c.tile_cols // 2)
    # Changed in place, the scores would make ptxas wait for each wgmma.
    changed = allocate("float32", len(acc_s)) if c.options.changes_scores else acc_s
    acc_o = allocate("float32", c.panels * 32)
    query, head = a.unpacked(rows.entry)
    scores = Scores(a, c.options, GPU, by_key=False)
    options = FragmentScores(visit, scores, scores.row(place.sequence, place.head + head, query))

    def gemm_qk() -> Value:
        stage, q_tile = stages.take(), stages.own_tile(0, stages.role)
        wgmma.fence()
        for i in range(c.squares):
            q, k = wgmma.by_lines(q_tile, i), wgmma.by_lines(stages.tile(stage), i)
            wgmma.multiply(a.Q.dtype, acc_s.slice(0, len(acc_s)), q, k, add=i > 0)
        wgmma.commit()
        return stage

    def gemm_pv() -> Value:
        stage, p = stages.take(), softmax.probabilities
        wgmma.fence()
        for i in range(c.tile_cols // 16):
            v = wgmma.by_columns(stages.tile(stage), i)
            wgmma.multiply(a.Q.dtype, acc_o.slice(0, len(acc_o)), p.slice(4 * i, 4), v)
        wgmma.commit()
        return stage

    def prepare_scores(step: Value) -> None:
        visit.apply_mask(acc_s, step)
        visit.load_mask(step + 1)
        for i in unroll(len(acc_s)) if c.options.changes_scores else ():
            changed[i] = options.changed(acc_s, step, i)[0]

    visit.load_mask(0)
    acc_o.fill(0)
    softmax = FragmentSoftmax(changed, acc_o, a.Q.dtype, scores.scale_log2)
    last = Variable("int32", -1)
    stages.await_own()
    with when(visit.steps > 0):
        first = gemm_qk()
        wgmma.wait(0, acc_s)
        stages.ring.release(first)
        prepare_scores(let(0))
        softmax.start()
        for step in serial(1, visit.steps, rolled=True):
            keys, values = gemm_qk(), gemm_pv()
            wgmma.wait(1, acc_s)
            stages.ring.release(keys)
            prepare_scores(step)
            softmax.online_softmax(lambda: wgmma.wait(0, acc_o, softmax.probabilities), a.zero)
            stages.ring.release(values)
        last.set(gemm_pv())

    # The last product runs while the rows find their places.
    o_row = once(select(rows.exists, a.o_row(place, rows.entry), -1))
    slot = once(select(a.splits > 1, o_row * a.splits + split, planned_slot))
    sink = once(a.sink(place.head + head, slot)) if c.options.sinks else None
    addresses, row_scale = rows.destinations(a.O, o_row, a.partial, slot), allocate("float32", 2)
    endings = [
        softmax.finish(row, None if sink is None else rows.of_fragment(sink, row))
        for row in range(2)
    ]
    with when((a.has_lse != 0) | (a.splits > 1) | (a.slot_count > 0)):
        for row, ending in enumerate(endings):
            at, own_slot = (rows.of_fragment(number, row) for number in (o_row, slot))
            with when((at >= 0) & (rows.lane % 4 == 0)):
                a.store_statistics(at, own_slot, softmax.row_max[row], ending.row_sum, ending.lse)
    row_scale[0], row_scale[1] = (ending.scale for ending in endings)
    wgmma.wait(0, acc_o)
    with when(last >= 0):
        stages.ring.release(last)
    rows.store(addresses, lambda i: acc_o[i] * row_scale[i // 2 % 2], stages.own_tile(0))
