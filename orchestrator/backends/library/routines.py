"""The dense routine of NumPy or torch for each family of ops, on the harness's buffers."""

import functools
from types import ModuleType

import numpy as np

from orchestrator.backends.library import attention
from orchestrator.masks.entries import EntryMask
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.gemm import Conv2d, Matmul
from orchestrator.ops.masked_matmul import has_transposed_i
from orchestrator.ops.norm import Layernorm
from orchestrator.ops.user import UserOp
from orchestrator.runtime.launcher import Call, Returning, in_order


def _masked_matmul(library: ModuleType, problem: Problem, buffers: dict[str, Array]) -> Call:
    """One batched matmul. Operands are masked first; the output is not."""
    operands, out = {name: buffers[name] for name in "WI"}, buffers["O"]
    calls: list[Call] = []
    if isinstance(entries := problem.masks.get("weight"), EntryMask):
        operands["W"], scatter = _scattered(library, entries, operands["W"])
        operands["I"] = operands["I"].mT if has_transposed_i(problem) else operands["I"]
        scatter()
        calls += [] if "W" in problem.op.static_operands else [scatter]
    for name, mask in problem.op.input_masks(problem).items():
        whole = operands[name]
        keep = library.asarray(mask.dense(), dtype=whole.dtype, device=whole.device)
        if whole.ndim == 2 and mask.heads > 1:
            whole = library.broadcast_to(whole, (len(out), *whole.shape))
        operands[name] = library.empty(whole.shape, dtype=whole.dtype, device=whole.device)
        source, target = (array.reshape(-1, *keep.shape) for array in (whole, operands[name]))
        multiply = functools.partial(library.multiply, source, keep, out=target)
        if name in problem.op.static_operands:
            multiply()
        else:
            calls.append(multiply)
    w, i = operands.values()
    if w.ndim == 3 and i.ndim == 2:  # The whole batch is then one tall product.
        w, out = w.reshape(-1, w.shape[-1]), out.reshape(-1, out.shape[-1])
    else:
        w, i = (library.broadcast_to(array, (len(out), *array.shape[-2:])) for array in (w, i))
    # The transpose is a view, which both libraries pass to GEMM as a flag.
    return in_order([*calls, functools.partial(library.matmul, w, i.swapaxes(-1, -2), out=out)])


def _scattered(library: ModuleType, mask: EntryMask, values: Array) -> tuple[Array, Call]:
    """A dense matrix, and the call that puts the entries' values into it."""
    dense = library.zeros(
        (*values.shape[:-1], *mask.shape), dtype=values.dtype, device=values.device
    )
    lines = (
        library.asarray(own, device=values.device) for own in (mask.entry_rows(), mask.columns)
    )
    return dense, functools.partial(dense.__setitem__, (..., *lines), values)


def _linear(library: ModuleType, problem: Problem, buffers: dict[str, Array]) -> Call:
    w, i, bias, out = (buffers[name] for name in ("W", "I", "bias", "O"))
    for mask in problem.op.input_masks(problem).values():
        w = w * library.asarray(mask.dense()[0], device=w.device)
    if library is np:
        return lambda: np.add(np.matmul(i, w.T, out=out[0]), bias, out=out[0])
    return Returning(functools.partial(library.nn.functional.linear, i, w, bias))


def _matmul(library: ModuleType, problem: Problem, buffers: dict[str, Array]) -> Call:
    assert isinstance(problem.op, Matmul)
    return functools.partial(library.matmul, *problem.op.factors(buffers), out=buffers["O"])


def _conv2d(library: ModuleType, problem: Problem, buffers: dict[str, Array]) -> Call:
    op, x, w = problem.op, buffers["X"], buffers["W"]
    assert isinstance(op, Conv2d)
    if library is np:
        return functools.partial(_conv2d_in_numpy, op, x, w, buffers["O"])
    library.backends.cudnn.benchmark = True  # The first call then picks its fastest algorithm.
    options = map(op.pair, ("stride", "padding", "dilation"))
    return Returning(functools.partial(library.conv2d, x, w, None, *options, op.groups))


def _conv2d_in_numpy(op: Conv2d, x: Array, w: Array, out: Array) -> None:
    (sy, sx), (py, px), (dy, dx) = map(op.pair, ("stride", "padding", "dilation"))
    reach = (w.shape[2] - 1) * dy + 1, (w.shape[3] - 1) * dx + 1
    padded = np.pad(x, ((0, 0), (0, 0), (py, py), (px, px)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(2, 3))
    taps = windows[:, :, ::sy, ::sx, ::dy, ::dx].transpose(0, 1, 4, 5, 2, 3)
    columns = taps.reshape(op.batch, op.groups, op.depth, -1)
    by_group = out.reshape(op.batch, op.groups, -1, out.shape[-1])
    np.matmul(w.reshape(op.groups, -1, op.depth), columns, out=by_group)


def _norm(library: ModuleType, problem: Problem, buffers: dict[str, Array]) -> Call:
    op, out = problem.op, buffers["O"]
    x = buffers["X"].reshape(out.shape)
    if not isinstance(op, Layernorm):
        if library is np:
            return functools.partial(_softmax, x, out)
        return functools.partial(library.softmax, x, -1, out=out)
    gamma, beta = (buffers[n].reshape(-1) if n in buffers else None for n in ("gamma", "beta"))
    if library is np:
        stats = [buffers[name].reshape(-1) for name in ("mean", "rstd") if op.stats]
        return functools.partial(_layernorm, x, gamma, beta, op.eps, out, stats)
    routine = library.native_layer_norm if op.stats else library.layer_norm
    return Returning(functools.partial(routine, x, x.shape[-1:], gamma, beta, op.eps))


@np.errstate(over="ignore", invalid="ignore")
def _softmax(x: Array, out: Array) -> None:
    np.exp(np.subtract(x, x.max(axis=-1, keepdims=True), out=out), out=out)
    out *= 1 / out.sum(axis=-1, keepdims=True)


def _layernorm(
    x: Array, gamma: Array, beta: Array, eps: float, out: Array, stats: list[Array]
) -> None:
    np.subtract(x, x[..., :1], out=out)  # A large mean then costs the sums no digits.
    out -= (shifted_mean := np.einsum("...i->...", out)[..., None] / x.shape[-1])
    out *= (rstd := (np.vecdot(out, out)[..., None] / x.shape[-1] + eps) ** -0.5)
    if stats:
        stats[0][:], stats[1][:] = (x[..., :1] + shifted_mean).ravel(), rstd.ravel()
    if gamma is not None:
        out *= gamma
    if beta is not None:
        out += beta


def _user(library: ModuleType, problem: Problem, buffers: dict[str, Array]) -> Call:
    assert isinstance(problem.op, UserOp)
    return Returning(problem.op.bound("baseline", buffers))


ROUTINES = {"masked_matmul": _masked_matmul, "matmul": _matmul, "conv2d": _conv2d, "rows": _norm}
ROUTINES |= {"linear": _linear, "attention": attention.bind, "custom": _user, "expr": _user}
