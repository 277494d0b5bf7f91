"""`nn.attention`: it checks its arguments, and puts them as its op takes them."""

import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.nn.forms import require_broadcast
from orchestrator.nn.mask import Mask, for_one_call, operands_of
from orchestrator.nn.ops import forward_op

_DTYPES = torch.float32, torch.float16, torch.bfloat16


class ScoreArguments(NamedTuple):
    """As `attention` takes them."""

    softcap: float | None
    alibi: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any = None,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    workdir: "str | os.PathLike[str]" = ".",
) -> Any:
    """softmax(q · kᵀ · scale) · v, over the keys that `mask` gives each query.

    q is (batch, heads, queries, head_dim). k and v are (batch, key heads, keys, head_dim), and the
    key heads divide the heads. `mask` is a boolean tensor that broadcasts as SDPA's, a `mask_mod`
    or `BlockMask` of FlexAttention, or an `nn.Mask`. A query without keys gets zeros.

    A score becomes softcap · tanh(score / softcap). Then a head's slope in `alibi` times the
    distance is subtracted, and `bias` is added. `sinks` has one more logit for each head. With
    `return_lse`, it also returns each query's log-sum-exp. q, k, v and `sinks` get gradients.

    If a sweep in `workdir` has tuned a similar problem, its winner runs.
    """
    if dropout_p:
        raise ValueError(f"nn.attention has no dropout, and dropout_p is {dropout_p}")
    options = ScoreArguments(softcap, alibi, bias, sinks)
    out, lse = attend(q, k, v, mask, scale, options, return_lse=return_lse, workdir=workdir)
    if q.ndim < 4:
        out, lse = out.reshape(q.shape), lse.reshape(q.shape[:-1]) if return_lse else lse
    return (out, lse) if return_lse else out


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    scale: float | None,
    options: ScoreArguments,
    *,
    return_lse: bool = False,
    by_token: bool = False,
    workdir: "str | os.PathLike[str]",
) -> tuple[Tensor, Tensor]:
    """With `by_token`, the output and the gradients lie as (batch, tokens, heads, head_dim)."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} should be a torch tensor, and is a {type(x).__name__}")
    if q.device.type != "meta" and torch.is_autocast_enabled(q.device.type):
        narrow = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(narrow) if x.dtype in _DTYPES else x for x in (q, k, v))
    _check(q, k, v)
    dtype = q.dtype
    q, k, v = (x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x for x in (q, k, v))
    if q.device.type == "cpu" and dtype != torch.float32:
        q, k, v = q.float(), k.float(), v.float()
    if k.shape[0] != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale should be a finite number, and is {scale}")
    if scale is not None and scale <= 0:  # The kernels look for the largest score before scaling.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    softcap, alibi, bias, sinks = _for_kernels(options, q, k)
    is_trained = any(x is not None and x.requires_grad for x in (q, k, v, sinks))
    has_lse = return_lse or (is_trained and torch.is_grad_enabled())
    mask = mask if isinstance(mask, Mask) else for_one_call(mask, q, k)
    form, arrays, numbers = operands_of(mask, q, k)
    settings = form, numbers, scale, softcap, by_token, str(workdir)
    out, lse = forward_op(has_lse, q, k, v, sinks, alibi, bias, arrays, *settings)
    return out.to(dtype), lse


def _for_kernels(options: ScoreArguments, q: Tensor, k: Tensor) -> ScoreArguments:
    """Checked, and in the types that the kernels read."""
    (softcap, alibi, bias, sinks), (batch, heads, q_len, _) = options, q.shape
    if softcap is not None and not 1e-6 <= softcap <= 1e6:
        raise ValueError(f"softcap should be None or from 1e-6 to 1e6, and is {softcap}")
    for name, x in (("sinks", sinks), ("alibi", alibi), ("bias", bias)):
        if x is None:
            continue
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise TypeError(f"{name} should be a tensor of floats, and is {found}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, and q on {q.device}")
        if name != "sinks" and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and nn.attention has none for it: detach it"
            )
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(
            f"sinks should be ({heads},), a logit for each head, and is {(*sinks.shape,)}"
        )
    if alibi is not None and alibi.shape not in ((heads,), (1, heads), (batch, heads)):
        expected = f"({heads},) or ({batch}, {heads})"
        raise ValueError(
            f"alibi should be {expected}, a slope for each head, and is {(*alibi.shape,)}"
        )
    if bias is not None:
        require_broadcast(bias.shape, (batch, heads, q_len, k.shape[2]), "bias", "queries, keys")
        bias = bias if bias.dtype == q.dtype else bias.float()
    alibi, sinks = (None if x is None else x.float() for x in (alibi, sinks))
    return ScoreArguments(softcap, alibi, bias, sinks)


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            "q, k and v should all be float32, float16 or bfloat16, "
            f"and are {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}")
    if not (
        2 <= q.ndim == k.ndim <= 4
        and k.shape == v.shape
        and q.shape[-1] == k.shape[-1]
        and (q.ndim < 4 or k.shape[0] == 1 or k.shape[0] == q.shape[0])
    ):
        raise ValueError(
            "q should be (batch, heads, queries, head_dim), and both k and v (batch, key heads, "
            f"keys, head_dim): they are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if q.ndim > 2 and q.shape[-3] % max(1, k.shape[-3]):
        raise ValueError(f"the {k.shape[-3]} key heads should divide the {q.shape[-3]} heads")
