"""Layernorm and softmax: torch's fused kernels, or NumPy's several passes."""

import functools
from types import ModuleType

import numpy as np

from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.layernorm import Layernorm
from orchestrator.runtime.calls import Call, Returning


def bind(library: ModuleType, problem: Problem, buffers: dict[str, Array], params: Params) -> Call:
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
