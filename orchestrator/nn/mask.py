"""`nn.Mask`, and how any mask that `nn.attention` takes becomes operands of its op."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from orchestrator.masks.mask import Pair, Stack
from orchestrator.nn.planned import PlannedMask, planned_for_now

_EVERYTHING = 2**30  # The side of a block that covers any mask.
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


class Operands(NamedTuple):
    """A mask as the op takes it."""

    form: str
    arrays: list[Tensor]
    numbers: list[int]


class _Traced(NamedTuple):
    """A mask that a graph must evaluate, since Python doesn't run when the graph does."""

    mask: Any
    q_offset: int | str


class Mask:
    """A mask that is planned once, or, from `ranges`, `documents` or `blocks`, in each call.

    `mask` is a boolean tensor, a `mask_mod`, a `BlockMask`, or a rule of (head, i, j). A tensor is
    read now, and a rule at the first call for each size. Work is skipped by blocks of `block` x
    `block`. A rule's first query is `q_offset`, and with "end" its last query is the last key.
    """

    def __init__(self, mask: Any, *, block: int = 16, q_offset: int | Literal["end"] = 0) -> None:
        self._content: Operands | _Traced | PlannedMask
        if isinstance(mask, Operands | PlannedMask):
            self._content = mask
        elif torch.compiler.is_compiling():
            self._content = _Traced(mask, q_offset)
        else:
            self._content = PlannedMask(_checked(mask), block, q_offset)

    @staticmethod
    def ranges(starts: Tensor | int, ends: Tensor | int) -> "Mask":
        """Query i keeps the keys from starts[..., i, r] to before ends[..., i, r], for each r.

        Both broadcast to (batch, heads, queries, ranges). With one axis, each query has one range.
        Ranges may overlap, be empty, or reach outside the keys.
        """
        model = starts if isinstance(starts, Tensor) else ends
        _require_integers(model, "starts or ends")
        assert isinstance(model, Tensor)
        arrays = []
        for name, bound in (("starts", starts), ("ends", ends)):
            if isinstance(bound, int):
                bound = model.new_full((), bound, dtype=torch.int64)
            _require_integers(bound, name)
            arrays.append(bound)
        return Mask(Operands("ranges", arrays, []))

    @staticmethod
    def documents(ids: Tensor, causal: bool = True) -> "Mask":
        """A token sees those with its own id. `ids` is (keys,) or (batch, keys).

        Fewer queries than keys are the last tokens.
        """
        _require_integers(ids, "ids")
        return Mask(Operands("documents", [ids], [1 if causal else 0]))

    @staticmethod
    def blocks(indices: Tensor, block: int | tuple[int, int] = 64) -> "Mask":
        """Block row i keeps the block columns indices[..., i, :], whole.

        `indices` broadcasts to (batch, heads, block rows, k). An index may repeat, and one outside
        the keys, such as -1, is ignored. `block` is a side, or (queries, keys).
        """
        _require_integers(indices, "indices")
        sides = list(block) if isinstance(block, tuple | list) else [block, block]
        if len(sides) != 2 or not all(isinstance(n, int) and 0 < n <= _EVERYTHING for n in sides):
            raise ValueError(f"block should be one or two sides from 1 to 2^30, and is {block}")
        return Mask(Operands("blocks", [indices], sides))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Mask":
        """With its tensors on that device. A mask that is planned once works on any."""
        if not isinstance(content := self._content, Operands):
            return self
        arrays = [array.to(device, non_blocking=non_blocking) for array in content.arrays]
        return Mask(Operands(content.form, arrays, content.numbers))


def for_one_call(mask: Any, q: Tensor, k: Tensor) -> Mask:
    """A bare tensor or rule may have changed since the last call."""
    if mask is None:
        return Mask.blocks(q.new_zeros((1, 1), dtype=torch.int64), _EVERYTHING)
    is_graph = torch.compiler.is_compiling() or (
        q.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    if is_graph or isinstance(mask, Tensor):
        return Mask(_as_array(_Traced(mask, 0), q, k))
    return Mask(planned_for_now(_checked(mask)))


def operands_of(mask: Mask, q: Tensor, k: Tensor) -> Operands:
    content = mask._content
    if isinstance(content, PlannedMask):
        return Operands("planned", [], [content.handle])
    return content if isinstance(content, Operands) else _as_array(content, q, k)


def kept_by(
    mask: Mask, first: int, shape: Pair, stack: Stack, device: torch.device
) -> Tensor | tuple[Tensor, Tensor]:
    """What the queries from position `first` on keep of the first keys: booleans, or ranges."""
    if isinstance(content := mask._content, PlannedMask):
        return content.kept(first, shape, stack, device)
    assert isinstance(content, Operands)
    form, arrays, numbers = content.form, [x.to(device) for x in content.arrays], content.numbers
    i = torch.arange(first, first + shape[0], device=device)
    j = torch.arange(shape[1], device=device)

    def rows(array: Tensor, side: int = 1) -> Tensor:
        array = array[(None,) * (4 - array.ndim)]
        if 1 < array.shape[2] <= (first + shape[0] - 1) // side:
            raise ValueError(
                f"the mask has {array.shape[2] * side} queries, not {first + shape[0]}"
            )
        return array if array.shape[2] == 1 else array[:, :, i // side]

    if form == "array":
        return rows(arrays[0])[..., : shape[1]]
    if form == "documents":
        ids = rows(arrays[0].reshape(-1, 1, arrays[0].shape[-1], 1))
        keys = arrays[0].reshape(-1, 1, 1, arrays[0].shape[-1])[..., : shape[1]]
        same = ids == torch.nn.functional.pad(keys, (0, shape[1] - keys.shape[-1]))
        return same & (j <= i[:, None]) if numbers[0] else same & (j < keys.shape[-1])
    if form == "blocks":
        starts = rows(arrays[0].long().clamp(-1, shape[1]), numbers[0]) * numbers[1]
        return starts, starts + numbers[1]
    starts, ends = (
        rows(x[:, None] if x.ndim == 1 else x).long().clamp(0, shape[1]) for x in arrays
    )
    return starts, ends


def _as_array(traced: _Traced, q: Tensor, k: Tensor) -> Operands:
    mask, (batch, heads, q_len, _), kv_len = _checked(traced.mask), q.shape, k.shape[2]
    first = kv_len - q_len if traced.q_offset == "end" else traced.q_offset

    def evaluated(mask_mod: Any) -> Tensor:
        def shifted(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return mask_mod(b, h, q_idx + first, kv_idx)

        return create_mask(shifted, batch, heads, q_len, kv_len, q.device)

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        down, across = mask.BLOCK_SIZE
        spare = (kv_len + across - 1) // across
        is_listed = torch.arange(indices.shape[-1], device=q.device) < counts[..., None]
        columns = torch.where(is_listed, indices.long(), spare).clamp(0, spare)
        grid = is_listed.new_zeros((*counts.shape, spare + 1)).scatter(-1, columns, True)
        i, j = torch.arange(q_len, device=q.device), torch.arange(kv_len, device=q.device)
        return grid[..., i[:, None] // down, j // across]

    if isinstance(mask, BlockMask):
        if tuple(mask.seq_lengths) != (q_len, kv_len):
            raise ValueError(f"the BlockMask is {mask.seq_lengths}, not {(q_len, kv_len)}")
        kept = listed(mask.kv_num_blocks, mask.kv_indices) & evaluated(mask.mask_mod)
        if mask.full_kv_num_blocks is not None:
            kept = kept | listed(mask.full_kv_num_blocks, mask.full_kv_indices)
        return Operands("array", [kept], [])
    return Operands("array", [mask if isinstance(mask, Tensor) else evaluated(mask)], [])


def _checked(mask: Any) -> Any:
    if isinstance(mask, np.ndarray):
        mask = torch.tensor(mask)
    if isinstance(mask, Tensor) and mask.dtype != torch.bool:
        raise TypeError(
            f"the mask is {mask.dtype}, and should be booleans that are true where a query keeps a "
            "key: pass what is to be added to the scores as `bias`"
        )
    if not (isinstance(mask, Tensor | BlockMask) or callable(mask)):
        kinds = "a boolean tensor, a mask_mod, a BlockMask or an nn.Mask"
        raise TypeError(f"the mask should be {kinds}, and is a {type(mask).__name__}")
    return mask


def _require_integers(array: Any, name: str) -> None:
    if not isinstance(array, Tensor) or array.dtype not in _INTEGERS:
        found = array.dtype if isinstance(array, Tensor) else type(array).__name__
        raise TypeError(f"{name} should be a tensor of integers, and is {found}")
