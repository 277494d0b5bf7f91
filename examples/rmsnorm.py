"""kernelsweep -m op=custom op.path=examples/rmsnorm.py tuning=full +op.cols=1024,4096"""

import torch
import triton
import triton.language as tl

SIZES = {"rows": 32768, "cols": 4096, "eps": 1e-6}
SPACE = {"ROWS": [1, 2, 4], "num_warps": [4, 1, 2, 8, 16]}


@triton.jit
def kernel(x, weight, out, rows, cols, eps, ROWS: tl.constexpr, COLS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    inside = (row < rows) & (col < cols)
    values = tl.load(x + row * cols + col, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / cols + eps)
    tl.store(out + row * cols + col, values * scale * tl.load(weight + col, col < cols), inside)


def shapes(rows, cols):
    return {"x": (rows, cols), "weight": (cols,), "out": (rows, cols)}


def arguments(cols):
    return {"COLS": triton.next_power_of_2(cols)}


def grid(rows, ROWS):
    return (triton.cdiv(rows, ROWS),)


def reference(x, weight, eps):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


baseline = reference  # Timed beside the kernel, in the sweep's dtype.
