"""The gradient of the sinks. A thread block or a CPU's thread sums up one head's queries."""

import operator

from orchestrator.kernels.attention.arguments import wide
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    allocate,
    divide,
    let,
    parallel,
    serial,
    when,
)
from orchestrator.kernels.common.softmax import CPU, GPU, LOG2_E

_THREADS = 1024


def sink_gradient(
    sinks: Buffer,
    statistics: Buffer,
    dsinks: Buffer,
    blocks: Value,
    batch: Value,
    q_len: Value,
    head_rows: Value,
    query_rows: Value,
    *,
    on_gpu: bool,
) -> None:
    def term(head: Value, index: Value) -> Value:
        """A sink has a probability, and no value."""
        sequence, query = divide(index, q_len)
        at = let(wide(sequence * blocks * q_len + head * head_rows + query * query_rows) * 2)
        probability = (GPU if on_gpu else CPU).exp2(sinks[head] * LOG2_E - statistics[at])
        return probability * statistics[at + 1] * -1.0

    if not on_gpu:
        for head in parallel(blocks):
            total = Variable("float64", 0)
            for index in serial(batch * q_len):
                share = let(term(head, index))
                total.set(total + share.to("float64"))
            dsinks[head] = total.to("float32")
        return
    head, thread, _ = cuda.launch(blocks, _THREADS)
    total, of_warps = Variable("float32", 0), allocate("float32", 32, scope="shared")
    for turn in serial((batch * q_len - thread + (_THREADS - 1)) // _THREADS):
        share = let(term(head, turn * _THREADS + thread))
        total.set(total + share)
    cuda.across_lanes(total, operator.add, 32)
    with when(thread % 32 == 0):
        of_warps[thread // 32] = total
    cuda.sync_block()
    total.set(of_warps[thread % 32])
    cuda.across_lanes(total, operator.add, 32)
    with when(thread == 0):
        dsinks[head] = total
