"""Masks that a sweep may time, but with which `tuned` would not compute what its caller means."""

from collections.abc import Mapping
from typing import Any

from orchestrator.masks.base import MaskSource
from orchestrator.masks.file import File
from orchestrator.masks.token_patterns import Causal
from orchestrator.ops.attention import Attention
from orchestrator.ops.base import Op
from orchestrator.util.errors import UsageError


def check_masks(
    op: Op, asked: Mapping[str, Any], masks: Mapping[str, MaskSource], block: int
) -> None:
    """`asked` has the op's keys before any mask's file set its sizes."""
    leaves = [leaf for mask in masks.values() for leaf in mask.leaves()]
    for leaf in leaves:
        if isinstance(leaf, File):
            leaf.check_only_pattern((block, block), of_attention=isinstance(op, Attention))
    if not isinstance(op, Attention):
        return
    sizes = {"batch": "sequences", "heads": "heads", "q_len": "queries", "kv_len": "keys"}
    for key, what in sizes.items():
        if getattr(op, key) != asked[key]:
            raise UsageError(
                f"the mask is for {getattr(op, key)} {what}, and the arrays have {asked[key]}: "
                "its shape must broadcast to (batch, heads, queries, keys)"
            )
    if op.q_len < op.kv_len and op.q_offset is None and any(map(_counts_from_zero, leaves)):
        raise UsageError(
            f"there are fewer queries than keys ({op.q_len} and {op.kv_len}), so the mask needs an "
            "offset: add op.q_offset=end to the overrides if the queries are the last tokens, as "
            "in generation, or op.q_offset=0 if they are the first"
        )


def _counts_from_zero(mask: MaskSource) -> bool:
    return mask.by_position and not (isinstance(mask, Causal) and mask.offset)
