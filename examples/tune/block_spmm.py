"""A C kernel that takes a mask's block lists, for op=custom: kernelsweep +experiment=own_spmm"""

import numpy as np

kernel = "block_spmm.c"
OUTPUTS = ["out"]
SPACE = {"ROWS": [4, 2, 8], "WIDTH": [16, 8, 32]}


def args(seq_len, mask, block_starts, block_columns, mask_block, rng):
    assert mask_block == 16
    assert seq_len % 32 == 0
    w, x, out = rng.standard_normal((3, seq_len, seq_len), dtype=np.float32)
    lists = {"starts": block_starts, "columns": block_columns}
    return {"w": w * mask, **lists, "x": x, "out": out, "n": seq_len}


def reference(w, x):
    return w @ x


def baseline(w, x, out):
    np.matmul(w, x, out=out)


def flops(n, density):
    return 2 * n**3 * density
