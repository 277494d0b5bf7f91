"""Attention that computes every score: torch's fused kernels, or NumPy's three steps."""

import contextlib
import functools
import importlib
import math
import warnings
from collections.abc import Callable
from types import ModuleType

import numpy as np

from orchestrator.backends.library.passes import Results, bind_passes
from orchestrator.masks.algebra import is_within_causal
from orchestrator.masks.mask import Mask
from orchestrator.masks.patterns import Dense
from orchestrator.masks.token_patterns import Causal
from orchestrator.ops.attention import attention_of
from orchestrator.ops.attention_reference import PlainAttention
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
    plain = {"softcap": None, "alibi": False, "bias": False, "sinks": False, "lse": False}
    op = problem.op.model_copy(update=plain | {"q_offset": None})
    return op.problem(Causal(offset=0) if causal else Dense(), problem.dtype)


def bind(
    library: ModuleType, problem: Problem, buffers: dict[str, Array], kernel: str = ""
) -> Call:
    """`kernel` is one of SDPA's, which otherwise chooses by itself."""
    op, mask, q = attention_of(problem), problem.masks["output"], buffers["Q"]
    if library is np:
        has_more = op.has_backward or op.score_options or op.lse
        return (_by_definition if has_more else _in_numpy)(problem, buffers)
    options: dict[str, object] = {"enable_gqa": op.group > 1, "scale": op.scale}
    if mask.density < 1 and mask.key == _causal(mask).key and not op.score_options:
        options["is_causal"] = True
    elif mask.density < 1 or op.score_options:
        options["attn_mask"] = _bias(library, problem, buffers).to(q.dtype)
    attention = importlib.import_module("torch.nn.attention")
    choice: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    if kernel:
        backend = getattr(attention.SDPBackend, SDPA_KERNELS[kernel])
        choice = functools.partial(attention.sdpa_kernel, backend)

    def attend(*arrays: Array) -> Results:
        with choice():
            return {"O": library.nn.functional.scaled_dot_product_attention(*arrays, **options)}

    if kernel:
        try:
            with warnings.catch_warnings(action="ignore"):
                attend(*(buffers[name].detach().requires_grad_(op.has_backward) for name in "QKV"))
        except RuntimeError as error:
            if "kernel" not in str(error) or "CUDA error" in str(error):
                raise
            message = f"SDPA's {kernel} kernel does not take this problem"
            raise StageError(Status.UNSUPPORTED, message) from error
    return bind_passes(problem, buffers, attend)


def _bias(torch: ModuleType, problem: Problem, buffers: dict[str, Array]) -> Array:
    """All that is added to the scores, which torch would otherwise make of a mask in each call."""
    op, q = attention_of(problem), buffers["Q"]
    kept = torch.asarray(problem.masks["output"].stacked(), device=q.device)
    bias = q.new_zeros(kept.shape).masked_fill_(~kept, -math.inf)
    if op.alibi:
        i, j = (torch.arange(length, device=q.device) for length in (op.q_len, op.kv_len))
        bias = bias - buffers["slopes"][:, None, None] * (i[:, None] + op.first_query - j).abs()
    return bias + buffers["bias"] if op.bias else bias


def _by_definition(problem: Problem, buffers: dict[str, Array]) -> Call:
    op, plain = attention_of(problem), PlainAttention(problem, buffers, np.asarray)

    def call() -> Results:
        results = plain.outputs() if op.has_forward else {}
        return results | (plain.gradients() if op.has_backward else {})

    return Returning(call)


def _causal(mask: Mask) -> Mask:
    return Causal(offset=0).mask(mask.shape, mask.block)


def _in_numpy(problem: Problem, buffers: dict[str, Array]) -> Call:
    op, mask = attention_of(problem), problem.masks["output"]
    q, k, v, out = (buffers[name].reshape(-1, *buffers[name].shape[-2:]) for name in "QKVO")
    bias = np.where(mask.dense(), np.float32(0), np.float32(-np.inf)) if mask.density < 1 else None

    @np.errstate(over="ignore", invalid="ignore")
    def call() -> None:
        for head in range(len(q)):
            shared = head * len(k) // len(q)
            for top in range(0, q.shape[1], _QUERIES_AT_ONCE):
                rows = slice(top, top + _QUERIES_AT_ONCE)
                scores = q[head, rows] * op.score_scale @ k[shared].T
                if bias is not None:
                    scores += bias[mask.layout(*divmod(head, op.heads)), rows]
                scores -= scores.max(axis=1, keepdims=True, initial=_LOWEST)
                totals = np.exp(scores, out=scores).sum(axis=1, keepdims=True)
                np.divide(scores @ v[shared], totals.clip(min=1e-30), out=out[head, rows])

    return call
