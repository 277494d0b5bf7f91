"""Checks the tensors of a mask that is planned on the device, by their shapes alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.kernels.attention.call import Sizes
from orchestrator.planning.forms import Form, FormName

_MOST_ITEMS = 2**20


def described(
    name: str, arrays: list[Tensor], numbers: list[int], sizes: Sizes, device: torch.device
) -> tuple[Form, dict[str, Tensor]]:
    """With the planner's buffers."""
    for array in arrays:
        if array.device != device:
            raise ValueError(f"the mask is on {array.device}, and q on {device}: use mask.to")
    if name == "array":
        return _form("array", arrays, sizes, sizes.q_len, sizes.kv_len, "the mask", "queries, keys")
    arrays = [array.long() for array in arrays]
    if name == "documents":
        return _documents(arrays[0], sizes, bool(numbers[0]))
    if name == "ranges":
        return _ranges(arrays, sizes)
    (indices,), block = arrays, (numbers[0], numbers[1])
    rows = -(-sizes.q_len // block[0])
    if indices.ndim < 2 or indices.shape[-2] != rows:
        raise ValueError(
            f"indices should be (..., {rows}, k), with a list for each {block[0]} of the "
            f"{sizes.q_len} queries, and is {tuple(indices.shape)}"
        )
    form, sources = _form("blocks", arrays, sizes, rows, indices.shape[-1], "indices", "rows, k")
    return form._replace(block=block), sources


def _documents(ids: Tensor, sizes: Sizes, causal: bool) -> tuple[Form, dict[str, Tensor]]:
    if tuple(ids.shape) not in ((sizes.kv_len,), (1, sizes.kv_len), (sizes.batch, sizes.kv_len)):
        expected = f"({sizes.kv_len},) or ({sizes.batch}, {sizes.kv_len})"
        raise ValueError(f"ids should be {expected}, one for each key, and is {tuple(ids.shape)}")
    if sizes.q_len > sizes.kv_len:
        raise ValueError(
            f"documents have no place for {sizes.q_len} queries on {sizes.kv_len} keys"
        )
    batch = ids.shape[0] if ids.ndim == 2 and ids.stride(0) else 1
    strides = ids.stride(0) if batch > 1 else 0, 0, 0, ids.stride(-1)
    return Form("documents", batch, 1, 0, strides, causal=causal), {"source": ids}


def _ranges(bounds: list[Tensor], sizes: Sizes) -> tuple[Form, dict[str, Tensor]]:
    bounds = [bound[:, None] if bound.ndim == 1 else bound for bound in bounds]
    for shape in (tuple(bound.shape) for bound in bounds):
        if len(shape) in (2, 3) and shape[-2] == 1 < shape[-1] == sizes.q_len:
            raise ValueError(
                f"the ranges' shape {shape} could have a range for each query, or {shape[-1]} "
                "for all: give all four axes, (batch, heads, queries, ranges)"
            )
    counts = {bound.shape[-1] for bound in bounds if bound.ndim} - {1}
    items = max(counts, default=1)
    return _form("ranges", bounds, sizes, sizes.q_len, items, "a range's bound", "queries, ranges")


def _form(
    name: FormName, arrays: list[Tensor], sizes: Sizes, rows: int, items: int, what: str, axes: str
) -> tuple[Form, dict[str, Tensor]]:
    if name != "array" and items > _MOST_ITEMS:
        raise ValueError(f"a query has {items:,} {name}, and the limit is {_MOST_ITEMS:,}")
    wanted, strides = (sizes.batch, sizes.heads, rows, items), list[int]()
    for array in arrays:
        require_broadcast(array.shape, wanted, what, axes)
        own = (
            step if size > 1 else 0 for size, step in zip(array.shape, array.stride(), strict=True)
        )
        strides += (0, 0, 0, 0, *own)[-4:]
    batch, heads = (wanted[axis] if any(strides[axis::4]) else 1 for axis in (0, 1))
    sources = dict(zip(("source", "ends"), arrays, strict=False))
    return Form(name, batch, heads, items, tuple(strides)), sources


def require_broadcast(shape: Sequence[int], wanted: Sequence[int], what: str, axes: str) -> None:
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    if len(shape) > len(wanted) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{what} has the shape {tuple(shape)}, which doesn't broadcast to "
            f"(batch, heads, {axes}) = {tuple(wanted)}"
        )
