"""`nn.attention`, and the torch op behind it."""

import math
import os
from typing import Any, NoReturn

import torch
from torch import Tensor

from orchestrator.kernels.attention.call import Sizes
from orchestrator.kernels.attention.triton import alignment
from orchestrator.nn import calls, forms
from orchestrator.nn.mask import Mask, for_one_call, operands_of
from orchestrator.nn.planned import PlannedMask
from orchestrator.runtime.hosts import dtype_name
from orchestrator.util.errors import as_value_error

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_LONGEST = 2**30  # Of a sequence, and of the stride from token to token.


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any = None,
    scale: float | None = None,
    *,
    workdir: "str | os.PathLike[str]" = ".",
) -> Tensor:
    """softmax(q · kᵀ · scale) · v, over the keys that `mask` gives each query.

    q is (batch, heads, queries, head_dim). k and v are (batch, key heads, keys, head_dim), and the
    key heads divide the heads. `mask` is a boolean tensor that broadcasts as SDPA's, a `mask_mod`
    or `BlockMask` of FlexAttention, or an `nn.Mask`. A query without keys gets zeros. If a sweep in
    `workdir` has tuned a similar problem, its winner runs. There is no backward pass.
    """
    _check(q, k, v)
    shape, dtype = q.shape, q.dtype
    q, k, v = (x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x for x in (q, k, v))
    if q.device.type == "cpu" and dtype != torch.float32:
        q, k, v = q.float(), k.float(), v.float()
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale should be a finite number, and is {scale}")
    if scale is not None and scale <= 0:  # The kernels look for the largest score before scaling.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    mask = mask if isinstance(mask, Mask) else for_one_call(mask, q, k)
    out: Tensor = _attention(q, k, v, *operands_of(mask, q, k), scale, str(workdir))
    return out.to(dtype) if len(shape) == 4 else out.to(dtype).reshape(shape)


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} should be a torch tensor, and is a {type(x).__name__}")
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


@torch.library.custom_op("kernelsweep::attention", mutates_args=())  # type: ignore[untyped-decorator]
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    form: str,
    arrays: list[Tensor],
    numbers: list[int],
    scale: float | None,
    workdir: str,
) -> Tensor:
    """The mask is one of nn/forms.py, or else `numbers` has the handle of a `PlannedMask`."""
    if not q.numel() or not k.numel():
        return q.new_zeros(q.shape)
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
    if max(q_len, kv_len) > _LONGEST:
        raise ValueError(f"there are {q_len:,} queries and {kv_len:,} keys: the limit is 2^30")
    dtype, out = dtype_name(q), q.new_empty(q.shape)
    (q, q_strides), (k, k_strides), (v, v_strides) = (_readable(x, dtype) for x in (q, k, v))
    strides, scale = (*q_strides, *k_strides, *v_strides), scale or head_dim**-0.5
    sizes = Sizes(batch, heads, kv_heads, q_len, kv_len, head_dim, strides, scale)
    target = calls.Target(q.device, dtype, os.path.abspath(os.path.expanduser(workdir)))
    tensors = {"Q": q, "K": k, "V": v, "O": out}
    with as_value_error():
        if form == "planned":
            PlannedMask.by_handle(numbers[0]).attend(target, sizes, tensors)
        else:
            described, sources = forms.described(form, arrays, numbers, sizes, q.device)
            calls.planning_on_device(target, sizes, described).run(tensors | sources)
    return out


def _readable(x: Tensor, dtype: str) -> tuple[Tensor, tuple[int, ...]]:
    """With its strides. It is copied only if the kernels can't load its rows as they lie."""
    shape, given = x.shape, x.stride()
    strides = tuple(given[axis] if shape[axis] > 1 else 0 for axis in range(3))
    is_readable = (given[3] == 1 or shape[3] == 1) and strides[2] < _LONGEST
    if x.is_cuda:
        is_aligned = math.gcd(*strides) % alignment(dtype, shape[3]) == 0
        is_readable = is_readable and is_aligned and x.data_ptr() % 16 == 0
    if is_readable:
        return x, strides
    return _readable(x.clone(memory_format=torch.contiguous_format), dtype)


def _no_backward(*_: object) -> NoReturn:
    raise RuntimeError("nn.attention has no backward pass: call it under torch.no_grad()")


_attention.register_fake(lambda q, *_: q.new_empty(q.shape))
_attention.register_autograd(_no_backward)
