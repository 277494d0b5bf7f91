"""A transposed convolution as a tensor expression.

kernelsweep op=expr op.path=examples/conv_transpose.py dtype=float32 tuning=full tuning.trials=128
"""

from tvm import te

SIZES = {"side": 16, "channels": 128, "filters": 64, "stride": 2}


def expression(batch, side, channels, filters, stride, dtype):
    """It enlarges an image by an even stride, with a kernel of twice that.

    Each of the stride x stride phases of the output is a plain convolution with 2 x 2 taps. So no
    work goes into the zeros that topi.nn.conv2d_transpose_nchw puts between the pixels.
    """
    x = te.placeholder((batch, channels, side, side), dtype, name="x")
    w = te.placeholder((channels, filters, 2 * stride, 2 * stride), dtype, name="w")

    def padded_at(b, c, i, j):
        inside = te.all(i > 0, i <= side, j > 0, j <= side)
        return te.if_then_else(inside, x[b, c, i - 1, j - 1], te.const(0, dtype))

    padded = te.compute((batch, channels, side + 2, side + 2), padded_at, name="padded")
    c, u, v = te.reduce_axis((0, channels)), te.reduce_axis((0, 2)), te.reduce_axis((0, 2))

    def phase_at(p, q, b, f, i, j):
        down, across = p + stride // 2, q + stride // 2
        pixel = padded[b, c, i + down // stride + u, j + across // stride + v]
        weight = w[c, f, down % stride + stride * (1 - u), across % stride + stride * (1 - v)]
        return te.sum(pixel.astype("float32") * weight.astype("float32"), axis=(c, u, v))

    phases = te.compute((stride, stride, batch, filters, side, side), phase_at, name="phases")

    def output_at(b, f, i, j):
        return phases[i % stride, j % stride, b, f, i // stride, j // stride].astype(dtype)

    return [x, w, te.compute((batch, filters, side * stride, side * stride), output_at, name="y")]


def baseline(x, w, stride):
    import torch

    return torch.conv_transpose2d(x, w, stride=stride, padding=stride // 2)
