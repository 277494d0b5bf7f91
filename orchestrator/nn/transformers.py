"""`attn_implementation="kernelsweep"` for Hugging Face's transformers."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from orchestrator.masks.mask import Stack
from orchestrator.nn.functional import ScoreArguments, attend
from orchestrator.nn.mask import Mask, for_one_call, kept_by
from orchestrator.nn.model_masks import FAR, ModelMask, range_of_padding, ranges_of_rule

_NAME = "kernelsweep"
# Models pass on whatever they were called with. These are for others, or are in the mask already.
_IGNORED = {"position_ids", "cache_position", "use_cache", "cache", "past_key_values", "seq_idx"}
_IGNORED |= {"max_length_q", "max_length_k", "deterministic", "return_dict", "logits_to_keep"}
_IGNORED |= {"output_hidden_states", "output_router_logits", "num_items_in_batch", "labels"}
_IGNORED |= {"shift_labels", "token_type_ids", "encoder_hidden_states", "position_embeddings"}


def register_transformers(mask: Any = None, *, workdir: "str | os.PathLike[str]" = ".") -> None:
    """Makes `attn_implementation="kernelsweep"` work, for all models of this process.

    Attention follows the model's own mask. `mask` is anything that `nn.attention` takes, and is
    intersected with that. It counts queries and keys from the first token of the padded sequence.
    """
    transformers = importlib.import_module("transformers")
    given = mask if mask is None or isinstance(mask, Mask) else Mask(mask)
    transformers.AttentionMaskInterface.register(_NAME, functools.partial(_model_mask, given))
    transformers.AttentionInterface.register(_NAME, functools.partial(_layer, given, str(workdir)))


def _model_mask(
    given: Mask | None,
    /,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | ModelMask | None = None,
    device: torch.device,
    **others: Any,
) -> ModelMask:
    """It is called once for all layers of a kind. `attention_mask` is false for padding."""
    if isinstance(attention_mask, ModelMask):  # `generate` has made it beforehand.
        return attention_mask
    own = None
    if not torch.compiler.is_compiling():  # A graph can neither look into a rule nor at a value.
        i = torch.arange(q_length, device=device)[None] + q_offset
        own = _as_ranges(mask_function, attention_mask, i)
    if own is None:
        from transformers.masking_utils import sdpa_mask

        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        own = ModelMask.of(
            sdpa_mask(*sizes, mask_function, attention_mask, device=device, **others)
        )
    else:
        own = own.from_key(kv_offset)
    if given is None:
        return own
    stack = Stack(batch_size, others["config"].num_attention_heads)
    kept = kept_by(given, int(q_offset), (q_length, kv_offset + kv_length), stack, device)
    return (own & ModelMask.of(kept).from_key(kv_offset)).simplified(kv_length)


def _as_ranges(rule: Callable[..., Any], tokens: Tensor | None, i: Tensor) -> ModelMask | None:
    found = [ranges_of_rule(rule, i), *([] if tokens is None else [range_of_padding(tokens)])]
    masks = [ModelMask(*(x[:, None, :, None] for x in ranges)) for ranges in found if ranges]
    return functools.reduce(ModelMask.__and__, masks) if len(masks) == len(found) else None


def _layer(
    given: Mask | None,
    workdir: str,
    /,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: ModelMask | BlockMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The output is (batch, queries, heads, head_dim)."""
    _refuse(dropout, position_bias, others)
    mask, bias, (batch, heads, q_len, _) = attention_mask, position_bias, query.shape
    kv_len, parts = key.shape[2], []
    if isinstance(mask, Tensor) and mask.is_floating_point():  # The caller's own, to be added.
        mask, bias, is_causal = None, mask if bias is None else mask + bias, False
    if not isinstance(mask, ModelMask):
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = sliding_window if attention_mask is None else None
        mask = _without_model_mask(mask, query, key, is_causal, window)
        if given is not None:
            kept = kept_by(
                given, max(0, kv_len - q_len), (q_len, kv_len), Stack(batch, heads), query.device
            )
            parts.append(ModelMask.of(kept))
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        parts.append(_documents(cu_seq_lens_q, cu_seq_lens_k, query))
    mask = mask.to(query.device)
    if parts:
        mask = functools.reduce(ModelMask.__and__, parts, mask).simplified(kv_len)
    options = ScoreArguments(softcap, None, bias, sinks if s_aux is None else s_aux)
    arrays = query, key, value
    out, _ = attend(*arrays, mask.for_attention(), scaling, options, by_token=True, workdir=workdir)
    return out.transpose(1, 2), None


def _refuse(dropout: float, position_bias: Tensor | None, others: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(
            f"{_NAME} has no dropout, and the model asks for {dropout}: set the attention dropout "
            "in its config to 0, or call model.eval()"
        )
    if position_bias is not None and position_bias.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{_NAME} has no gradient for position_bias: freeze what it is made from")
    for name, value in others.items():
        if name not in _IGNORED and value is not None and value is not False:
            raise ValueError(f'{_NAME} cannot honour {name}: use attn_implementation="eager"')


def _without_model_mask(
    mask: BlockMask | Tensor | None, q: Tensor, k: Tensor, is_causal: bool, window: int | None
) -> ModelMask:
    """For a caller's own mask, or a layer that has none. There, a single query is the last."""
    if isinstance(mask, BlockMask):
        shape = q.shape[2], k.shape[2]
        return ModelMask.of(
            kept_by(for_one_call(mask, q, k), 0, shape, Stack(*q.shape[:2]), q.device)
        )
    if mask is not None:
        if mask.ndim != 4 or mask.dtype != torch.bool:
            found = f"{mask.dtype} of {tuple(mask.shape)}"
            raise ValueError(
                f"attention_mask should have four axes and booleans or floats, and is {found}"
            )
        return ModelMask.of(mask)
    first, reach = k.shape[2] - 1 if q.shape[2] == 1 else 0, window or FAR
    i = torch.arange(first, first + q.shape[2], device=q.device).view(1, 1, -1, 1)
    return ModelMask(i + 1 - reach, i + (1 if is_causal else reach))


def _documents(of_queries: Tensor | None, of_keys: Tensor | None, q: Tensor) -> ModelMask:
    """The bounds of packed sequences, as FlashAttention takes them."""
    if of_queries is None or of_keys is None or len(q) > 1:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together, and with a batch of 1")
    i, bounds = torch.arange(q.shape[2], device=q.device), of_keys.to(q.device).long()
    document = torch.bucketize(i, of_queries.to(q.device), right=True).view(1, 1, -1, 1)
    last = len(bounds) - 1
    return ModelMask(bounds[(document - 1).clamp(0, last)], bounds[document.clamp(max=last)])
