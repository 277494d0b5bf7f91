"""Copies a factor on a GPU, so that k is its last axis.

Tiles of 64 x 64 are transposed in shared memory, so both the loads and the stores of a warp lie
side by side.
"""

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import Buffer, allocate, let, minimum, unroll, when
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.gemm.tvm_factors import Factor


def lay_out(source: Buffer, target: Buffer, *, factor: Factor, matrices: int) -> None:
    lines, k = factor.lines, factor.k
    down, deep = ceil_div(lines, 64), ceil_div(k, 64)
    block, thread, _ = cuda.launch(matrices * down * deep, 256)
    square = allocate(source.dtype, 64, 65 if source.dtype == "float32" else 66, scope="shared")
    matrix = let((block // (down * deep)).to("int64"))
    top = let(block // deep % down * 64)
    front = let(block % deep * 64)
    line = let(minimum(top + thread % 64, lines - 1))
    for turn in unroll(16):
        kk = let(minimum(front + turn * 4 + thread // 64, k - 1))
        square[thread % 64, turn * 4 + thread // 64] = factor.element(source, matrix, line, kk)
    cuda.sync_block()
    for turn in unroll(16):
        y = let(turn * 4 + thread // 64)
        with when((top + y < lines) & (front + thread % 64 < k)):
            target[(matrix * lines + top + y) * k + front + thread % 64] = square[y, thread % 64]
