"""torch's convolution, or in NumPy a GEMM on the image's windows."""

import functools
from types import ModuleType

import numpy as np

from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.conv2d import Conv2d
from orchestrator.runtime.calls import Call, Returning


def bind(library: ModuleType, problem: Problem, buffers: dict[str, Array], params: Params) -> Call:
    op, x, w = problem.op, buffers["X"], buffers["W"]
    assert isinstance(op, Conv2d)
    if library is np:
        return functools.partial(_in_numpy, op, x, w, buffers["O"])
    library.backends.cudnn.benchmark = True  # The first call then picks its fastest algorithm.
    options = map(op.pair, ("stride", "padding", "dilation"))
    return Returning(functools.partial(library.conv2d, x, w, None, *options, op.groups))


def _in_numpy(op: Conv2d, x: Array, w: Array, out: Array) -> None:
    (sy, sx), (py, px), (dy, dx) = map(op.pair, ("stride", "padding", "dilation"))
    reach = (w.shape[2] - 1) * dy + 1, (w.shape[3] - 1) * dx + 1
    padded = np.pad(x, ((0, 0), (0, 0), (py, py), (px, px)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(2, 3))
    taps = windows[:, :, ::sy, ::sx, ::dy, ::dx].transpose(0, 1, 4, 5, 2, 3)
    columns = taps.reshape(op.batch, op.groups, op.depth, -1)
    by_group = out.reshape(op.batch, op.groups, -1, out.shape[-1])
    np.matmul(w.reshape(op.groups, -1, op.depth), columns, out=by_group)
