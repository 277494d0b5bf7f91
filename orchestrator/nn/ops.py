"""The torch ops behind `nn.attention`, and the gradient that joins them."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from orchestrator.kernels.attention.arguments import ScoreOptions
from orchestrator.kernels.attention.call import BACKWARD, FORWARD, Part, Scoring, Sizes
from orchestrator.kernels.attention.triton import alignment
from orchestrator.nn import calls, forms
from orchestrator.nn.planned import PlannedMask
from orchestrator.util.arrays import dtype_name
from orchestrator.util.errors import as_value_error

_LONGEST = 2**30  # Of a sequence, and of the stride from token to token.
# The mask is one of nn/forms.py, or else `numbers` has the handle of a `PlannedMask`. With
# `by_token`, the results lie as (batch, tokens, heads).
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? bias, Tensor[] arrays, "
    "str form, SymInt[] numbers, float? scale, float? softcap, bool by_token, str workdir"
)


def _forward(has_lse: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, lse = _empty_results(has_lse, q, k, v, *rest)
    sinks, _, _, _, form, numbers, *_ = rest
    if not q.numel() or not k.numel():
        if has_lse:
            lse[...] = -math.inf if sinks is None else sinks[:, None]
        return out.zero_(), lse
    _run(FORWARD, {"O": out} | ({"LSE": lse} if has_lse else {}), q, k, v, *rest)
    if has_lse and form == "planned":  # A compiled backward pass has only the handle.
        lse.untyped_storage().mask = PlannedMask.by_handle(numbers[0])
    return out, lse


def _backward(
    do: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    gradients = _empty_gradients(do, dlse, out, lse, *arguments)
    q, k, _, sinks, *_, by_token, _ = arguments
    if not q.numel() or not k.numel():
        *of_arrays, dsinks = (gradient.zero_() for gradient in gradients)
        return *of_arrays, dsinks if sinks is None or dlse is None else dlse.sum((0, 2))
    given = {"O": out, "LSE": lse} | ({} if dlse is None else {"dLSE": dlse})
    tensors = {name: _laid_out(x, by_token) for name, x in given.items()} | {"dO": do}
    tensors |= zip(("dQ", "dK", "dV", "dsinks"), gradients, strict=True)
    _run(BACKWARD, tensors, *arguments)
    return gradients


def _run(
    parts: tuple[Part, ...],
    tensors: dict[str, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    slopes: Tensor | None,
    bias: Tensor | None,
    arrays: list[Tensor],
    form: str,
    numbers: list[int],
    scale: float | None,
    softcap: float | None,
    by_token: bool,
    workdir: str,
) -> None:
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
    if max(q_len, kv_len) > _LONGEST:
        raise ValueError(f"there are {q_len:,} queries and {kv_len:,} keys: the limit is 2^30")
    dtype, strides = dtype_name(q), list[int]()
    for name, x in (("Q", q), ("K", k), ("V", v), ("dO", tensors.get("dO"))):
        if x is not None:
            tensors[name], own = _readable(x, dtype)
            strides += own
    bias_dtype = "" if bias is None else dtype_name(bias)
    options = ScoreOptions(bool(softcap), slopes is not None, bias_dtype, sinks is not None)
    scoring = Scoring(scale or head_dim**-0.5, options, softcap or 1.0)
    if sinks is not None:
        tensors["sinks"] = sinks.contiguous()
    if slopes is not None:
        tensors["slopes"] = slopes.contiguous()
        stride = heads if slopes.numel() > heads else 0
        scoring = scoring._replace(first_query=kv_len - q_len, slopes_stride=stride)
    if bias is not None:
        tensors["bias"] = bias.expand(batch, heads, q_len, kv_len)
        scoring = scoring._replace(bias_strides=tensors["bias"].stride())
    sides = batch, heads, kv_heads, q_len, kv_len, head_dim
    sizes = Sizes(*sides, tuple(strides), scoring, "LSE" in tensors, "dLSE" in tensors, by_token)
    target = calls.Target(q.device, dtype, parts, os.path.abspath(os.path.expanduser(workdir)))
    with as_value_error():
        if form == "planned":
            PlannedMask.by_handle(numbers[0]).attend(target, sizes, tensors)
        else:
            described, sources = forms.described(form, arrays, numbers, sizes, q.device)
            calls.planning_on_device(target, sizes, described).run(tensors | sources)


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


def _laid_out(x: Tensor, by_token: bool) -> Tensor:
    return x.transpose(1, 2).contiguous() if by_token else x.contiguous()


def _empty(model: Tensor, shape: Any, by_token: bool, dtype: torch.dtype | None = None) -> Tensor:
    if not by_token:
        return model.new_empty(shape, dtype=dtype)
    return model.new_empty((shape[0], shape[2], shape[1], *shape[3:]), dtype=dtype).transpose(1, 2)


def _empty_results(has_lse: bool, q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:3] if has_lse else (0, 0, 0)
    return _empty(q, q.shape, rest[-2]), _empty(q, rows, rest[-2], torch.float32)


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    _, _, _, lse, q, k, v, sinks, *_, by_token, _ = arguments
    dsinks = lse.new_empty(0 if sinks is None else sinks.shape)
    return *(_empty(x, x.shape, by_token) for x in (q, k, v)), dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, arrays, ctx.settings = inputs[1:7], inputs[7], inputs[8:]
    ctx.save_for_backward(*output, *tensors, *arrays)
    ctx.set_materialize_grads(False)
    form, numbers, *_ = ctx.settings
    if form == "planned" and isinstance(numbers[0], int):  # Checkpointing drops what is saved.
        ctx.mask = PlannedMask.by_handle(numbers[0])


def _gradients(ctx: Any, do: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    out, lse, q, k, v, sinks, slopes, bias, *arrays = ctx.saved_tensors
    do = torch.zeros_like(out) if do is None else do
    inputs = q, k, v, sinks, slopes, bias, arrays, *ctx.settings
    *found, dsinks = _backward_op(do, dlse, out, lse, *inputs)
    rest = ([None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad[5:])
    return None, *found, None if sinks is None else dsinks, *rest


forward_op = torch.library.custom_op(
    "kernelsweep::attention",
    _forward,
    mutates_args=(),
    schema=f"(bool has_lse, {_ARGUMENTS}) -> (Tensor, Tensor)",
)
_backward_op = torch.library.custom_op(
    "kernelsweep::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor do, Tensor? dlse, Tensor out, Tensor lse, {_ARGUMENTS}) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
)
forward_op.register_fake(_empty_results)
_backward_op.register_fake(_empty_gradients)
forward_op.register_autograd(_gradients, setup_context=_save)
