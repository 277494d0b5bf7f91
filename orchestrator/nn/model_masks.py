"""A transformers model's mask as ranges of keys, so that it needn't take a byte for each score."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from orchestrator.nn.mask import Mask

Ranges = tuple[Tensor, Tensor]  # Starts and ends that broadcast to (batch, heads, queries, ranges).
FAR = 2**40  # Past any key.
_OWN_ATTENTION = "this model works on its mask by itself"
_ADVICE = 'kernelsweep cannot run it, so use attn_implementation="eager"'


@dataclass(frozen=True)
class ModelMask:
    """A query keeps the keys that lie in one of its ranges, and are true in `array` if that is set.

    It is no tensor, so a model that would add it to its scores by itself fails.
    """

    starts: Tensor
    ends: Tensor
    array: Tensor | None = None
    ndim = 4  # transformers then doesn't take it for a mask of padding.

    @staticmethod
    def of(kept: Tensor | Ranges) -> "ModelMask":
        if not isinstance(kept, Tensor):
            return ModelMask(*kept)
        zero = kept.new_zeros((1, 1, 1, 1), dtype=torch.int64)
        return ModelMask(zero, zero + FAR, kept)

    def __and__(self, other: "ModelMask") -> "ModelMask":
        """At most one of the two has several ranges for a query."""
        arrays = [array for array in (self.array, other.array) if array is not None]
        array = functools.reduce(torch.logical_and, arrays) if arrays else None
        return ModelMask(self.starts.maximum(other.starts), self.ends.minimum(other.ends), array)

    def from_key(self, first: int) -> "ModelMask":
        """For a cache that has dropped the keys before this one."""
        array = None if self.array is None else self.array[..., first:]
        return ModelMask(self.starts - first, self.ends - first, array)

    def simplified(self, kv_len: int) -> "ModelMask":
        """With its ranges taken into its array, if it has one, so that no layer must do that."""
        if self.array is None:
            return self
        j = torch.arange(kv_len, device=self.array.device)
        starts, ends = torch.broadcast_tensors(self.starts, self.ends)
        inside = (
            (starts[..., r, None] <= j) & (j < ends[..., r, None]) for r in range(starts.shape[-1])
        )
        return ModelMask.of(self.array & functools.reduce(torch.logical_or, inside))

    def to(self, device: torch.device, non_blocking: bool = False) -> "ModelMask":
        tensors = self.starts, self.ends, self.array
        return ModelMask(
            *(x if x is None else x.to(device, non_blocking=non_blocking) for x in tensors)
        )

    def contiguous(self) -> "ModelMask":
        """`generate` asks for this."""
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_OWN_ATTENTION}, and asks the mask for {name}: {_ADVICE}")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"{_OWN_ATTENTION}: {_ADVICE}")

    def for_attention(self) -> Mask | Tensor:
        """It has been simplified."""
        return Mask.ranges(self.starts, self.ends) if self.array is None else self.array


def ranges_of_rule(rule: Callable[..., Any], i: Tensor) -> Ranges | None:
    """For queries at the positions `i`, if the rule is made of transformers' own functions.

    `i` is (batch or 1, queries), as the results are.
    """
    name, given = _known(rule)
    nowhere, everywhere = torch.zeros_like(i), torch.full_like(i, FAR)
    if name in ("causal_mask_function", "bidirectional_mask_function"):
        return nowhere, i + 1 if name.startswith("causal") else everywhere
    if name == "sliding_window_overlay":
        return i + 1 - given["sliding_window"], everywhere
    if name == "sliding_window_bidirectional_overlay":
        return i - given["sliding_window"], i + 1 + given["sliding_window"]
    if name == "chunked_overlay":
        starts = i - (i - given["left_padding"][:, None]) % given["chunk_size"]
        return starts, starts + given["chunk_size"]
    if name == "packed_sequence_mask_function":
        ids = given["packed_sequence_mask"].contiguous()
        if (ids.diff() < 0).any():
            return None
        own = ids.gather(1, i.expand(len(ids), -1))
        return torch.searchsorted(ids, own), torch.searchsorted(ids, own, right=True)
    if name != "and_masks":
        return None
    rules = given["mask_functions"]
    parts = [ranges_of_rule(part, i) or _in_documents(part, rules, i) for part in rules]
    starts, ends = nowhere, everywhere
    for part in parts:
        if part is None:
            return None
        starts, ends = starts.maximum(part[0]), ends.minimum(part[1])
    return starts, ends


def _in_documents(rule: Callable[..., Any], others: Any, i: Tensor) -> Ranges | None:
    """For a rule of positions that start again in each document, where `others` has those."""
    name, given = _known(rule)
    packed = [own for kind, own in map(_known, others) if kind == "packed_sequence_mask_function"]
    if name != "remap_positions_for_packed_sequence" or not packed:
        return None
    positions, ids = given["position_ids"], packed[0]["packed_sequence_mask"]
    if not ((positions.diff() == 1) | (ids.diff() != 0)).all():
        return None
    own = positions.gather(1, i.expand(len(positions), -1))
    found = ranges_of_rule(given["mask_function"], own) if (own >= 0).all() else None
    return found and (found[0] + (i - own), found[1] + (i - own))


def range_of_padding(tokens: Tensor) -> Ranges | None:
    """As (batch, 1), unless a sequence has padding between its tokens."""
    counts = tokens.cumsum(1)
    starts = (counts == 0).sum(1, keepdim=True)
    ends = starts + counts[:, -1:]
    j = torch.arange(tokens.shape[1], device=tokens.device)
    return (starts, ends) if torch.equal(tokens, (starts <= j) & (j < ends)) else None


def _known(rule: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The function of transformers that it is or that has made it, and what it was made with."""
    module = importlib.import_module("transformers.masking_utils")
    if not inspect.isfunction(rule) or rule.__globals__ is not vars(module):
        return "", {}
    return rule.__qualname__.partition(".")[0], dict(inspect.getclosurevars(rule).nonlocals)
