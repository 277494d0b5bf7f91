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

    half = stride // 2

    def pixel_at(p, q, b, c, i, j):
        i, j = i + (p + half) // stride - 1, j + (q + half) // stride - 1
        inside = te.all(i >= 0, i < side, j >= 0, j < side)
        return te.if_then_else(inside, x[b, c, i, j], te.const(0, dtype))

    def tap_at(p, q, f, c, u, v):
        return w[
            c, f, (p + half) % stride + stride * (1 - u), (q + half) % stride + stride * (1 - v)
        ]

    pixels = te.compute((stride, stride, batch, channels, side + 1, side + 1), pixel_at, "pixels")
    taps = te.compute((stride, stride, filters, channels, 2, 2), tap_at, "taps")
    c, u, v = te.reduce_axis((0, channels)), te.reduce_axis((0, 2)), te.reduce_axis((0, 2))

    def phase_at(p, q, b, f, i, j):
        pixel, tap = pixels[p, q, b, c, i + u, j + v], taps[p, q, f, c, u, v]
        return te.sum(pixel.astype("float32") * tap.astype("float32"), axis=(c, u, v))

    phases = te.compute((stride, stride, batch, filters, side, side), phase_at, name="phases")

    def output_at(b, f, i, j):
        return phases[i % stride, j % stride, b, f, i // stride, j // stride].astype(dtype)

    return [x, w, te.compute((batch, filters, side * stride, side * stride), output_at, name="y")]


def baseline(x, w, stride):
    import torch

    return torch.conv_transpose2d(x, w, stride=stride, padding=stride // 2)
