"""Attention that computes every score: torch's fused kernels, or NumPy's three steps."""

import contextlib
import functools
import importlib
import math
import warnings
from collections.abc import Callable
from types import ModuleType

import numpy as np

from orchestrator.masks.algebra import is_within_causal
from orchestrator.masks.mask import Mask
from orchestrator.masks.patterns import Dense
from orchestrator.masks.token_patterns import Causal
from orchestrator.ops.base import Array, Problem
from orchestrator.runtime.launcher import Call, Returning
from orchestrator.util.errors import StageError, Status

SDPA_KERNELS = {
    "cudnn": "CUDNN_ATTENTION",
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
}
_QUERIES_AT_ONCE = 256
_LOWEST = np.finfo(np.float32).min  # As the maximum of a row without keys, it keeps NaN away.


def dense_twin(problem: Problem, may_be_causal: bool) -> Problem:
    """The least work that covers the mask, of what a dense library does at full speed."""
    causal = may_be_causal and is_within_causal(problem.masks["output"])
    return problem.op.problem(Causal(offset=0) if causal else Dense(), problem.dtype)


def bind(
    library: ModuleType, problem: Problem, buffers: dict[str, Array], kernel: str = ""
) -> Call:
    """`kernel` is one of SDPA's, which otherwise chooses by itself."""
    if library is np:
        return _in_numpy(problem.masks["output"], buffers)
    mask, (q, k, v) = problem.masks["output"], (buffers[name] for name in "QKV")
    options: dict[str, object] = {"enable_gqa": q.shape[1] != k.shape[1]}
    if mask.density < 1 and mask.key == _causal(mask).key:
        options["is_causal"] = True
    elif mask.density < 1:  # As the bias that torch would otherwise make of it in each call.
        kept = library.asarray(mask.stacked(), device=q.device)
        options["attn_mask"] = q.new_zeros(kept.shape).masked_fill_(~kept, -math.inf)
    attention = importlib.import_module("torch.nn.attention")
    choice: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    if kernel:
        backend = getattr(attention.SDPBackend, SDPA_KERNELS[kernel])
        choice = functools.partial(attention.sdpa_kernel, backend)

    def call() -> Array:
        with choice():
            return library.nn.functional.scaled_dot_product_attention(q, k, v, **options)

    if kernel:
        try:
            with warnings.catch_warnings(action="ignore"):
                call()
        except RuntimeError as error:
            if "kernel" not in str(error) or "CUDA error" in str(error):
                raise
            message = f"SDPA's {kernel} kernel does not take this problem"
            raise StageError(Status.UNSUPPORTED, message) from error
    return Returning(call)


def _causal(mask: Mask) -> Mask:
    return Causal(offset=0).mask(mask.shape, mask.block)


def _in_numpy(mask: Mask, buffers: dict[str, Array]) -> Call:
    heads = buffers["Q"].shape[1]
    q, k, v, out = (buffers[name].reshape(-1, *buffers[name].shape[-2:]) for name in "QKVO")
    bias = np.where(mask.dense(), np.float32(0), np.float32(-np.inf)) if mask.density < 1 else None

    @np.errstate(over="ignore", invalid="ignore")
    def call() -> None:
        for head in range(len(q)):
            shared = head * len(k) // len(q)
            for top in range(0, q.shape[1], _QUERIES_AT_ONCE):
                rows = slice(top, top + _QUERIES_AT_ONCE)
                scores = q[head, rows] * q.shape[2] ** -0.5 @ k[shared].T
                if bias is not None:
                    scores += bias[mask.layout(*divmod(head, heads)), rows]
                scores -= scores.max(axis=1, keepdims=True, initial=_LOWEST)
                totals = np.exp(scores, out=scores).sum(axis=1, keepdims=True)
                np.divide(scores @ v[shared], totals.clip(min=1e-30), out=out[head, rows])

    return call
