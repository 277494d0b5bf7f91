"""Tunes a Triton kernel with two outputs: python examples/tune/row_max.py

Without a GPU, Triton's interpreter checks it.
"""

import torch
import triton
import triton.language as tl

import orchestrator

CONFIGS = [triton.Config({"BLOCK": b}, num_warps=w) for b in (256, 1024, 4096) for w in (2, 8)]


@triton.autotune(CONFIGS, key=["cols"])
@triton.heuristics({"EVEN": lambda args: args["cols"] % args["BLOCK"] == 0})
@triton.jit
def row_max(x, peak, where, cols, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    tops, places = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, cols, BLOCK):
        col = first + tl.arange(0, BLOCK)
        if EVEN:
            values = tl.load(x + row * cols + col)
        else:
            values = tl.load(x + row * cols + col, col < cols, -float("inf"))
        places = tl.where(values > tops, col, places)
        tops = tl.maximum(tops, values)
    top = tl.max(tops)
    tl.store(peak + row, top)
    tl.store(where + row, tl.min(tl.where(tops == top, places, cols)))


device, rows = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2)
x, other = torch.randn(2, rows, 5120, generator=torch.Generator().manual_seed(0)).to(device)
peak, where = x.new_empty(rows), x.new_empty(rows, dtype=torch.int64)

tuning = orchestrator.tune(
    row_max,
    args={"x": x, "peak": peak, "where": where, "cols": x.shape[1]},
    second={"x": other},
    outputs=["peak", "where"],
    grid=(rows,),
    reference=lambda x: x.max(1),
    baseline=lambda x: x.max(1),
)
print(tuning)

if device == "cuda":
    peak, where = tuning.kernel(x)
    assert torch.equal(where, x.argmax(1))
