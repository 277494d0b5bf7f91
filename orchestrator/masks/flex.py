"""FlexAttention's masks: a `mask_mod` of (b, h, q_idx, kv_idx), and a `BlockMask`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_mask
from torch.overrides import TorchFunctionMode

from orchestrator.masks.algebra import combined
from orchestrator.masks.base import Extent
from orchestrator.masks.build import Strip, assembled, from_layout
from orchestrator.masks.mask import Grid, Mask, Pair, Stack, grid_shape
from orchestrator.masks.rules import MOST_VALUES, booleans, check_count
from orchestrator.util.devices import is_gpu_exclusive
from orchestrator.util.errors import UsageError

MaskMod = Callable[[Any, Any, Any, Any], Any]

_AT_ONCE, _MOST_AT_ONCE = 2**21, 2**27  # On a CPU, and on a GPU that has the room.
_BYTES_PER_VALUE = 256  # Room for a rule's temporaries.
_WORTH_STARTING_CUDA = 2**28  # Values. A CPU has fewer done before a GPU's context is there.


class _OnDevice(TorchFunctionMode):  # type: ignore[misc]
    """Brings the tensors that a rule has captured to the device of its indices."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = {name: self._moved(value) for name, value in (kwargs or {}).items()}
        return function(*self._moved(args), **options)

    def _moved(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._moved, value))
        is_elsewhere = isinstance(value, torch.Tensor) and value.device != self._device
        return value.to(self._device) if is_elsewhere else value


def evaluate(mask_mod: MaskMod, shape: Pair, block: Pair, stack: Stack, first: int = 0) -> Mask:
    """Row 0 of the mask is q_idx = `first`. The rule runs under vmap, as in FlexAttention."""
    _, _, across = grid_shape(shape, block, 1, stack.most_blocks)
    # Under vmap, an answer that doesn't depend on an index has a stride of 0 along its axis.
    sides = min(2, stack.batch), min(2, stack.heads), 1, 1
    trial = _answers(mask_mod, (0, 0, first), sides, torch.device("cpu"))
    # On a GPU, an index past the end of a captured tensor would spoil the context.
    last = stack.batch - 1, stack.heads - 1, first + shape[0] - 1
    _answers(mask_mod, last, (1, 1, 1, shape[1]), torch.device("cpu"))
    batch, heads = (size if trial.stride(axis) else 1 for axis, size in enumerate(stack[:2]))
    grid_shape(shape, block, batch * heads, stack.most_blocks)
    check_count(batch * heads, shape, MOST_VALUES)
    on_gpu = torch.cuda.is_available() and _takes_the_gpu(batch * heads * math.prod(shape))
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def strip(layout: int, rows: slice) -> Strip:
        corner, count = (*divmod(layout, heads), first + rows.start), rows.stop - rows.start
        kept = _answers(mask_mod, corner, (1, 1, count, shape[1]), device)[0, 0]
        for axis, side in enumerate(block):
            if over := -kept.shape[axis] % side:
                last = kept.narrow(axis, kept.shape[axis] - 1, 1)
                kept = torch.cat([kept, last.repeat_interleave(over, axis)], axis)
        cells = kept.reshape(-1, block[0], across, block[1])
        return Strip.of(cells, lambda t: t.cpu().numpy()) if on_gpu else Strip.of(cells.numpy())

    fitting = torch.cuda.mem_get_info()[0] // _BYTES_PER_VALUE if on_gpu else _AT_ONCE
    try:
        return assembled(shape, block, batch * heads, strip, batch, 1, min(fitting, _MOST_AT_ONCE))
    finally:
        if on_gpu:
            torch.cuda.empty_cache()  # A measuring process may need the room.


def _takes_the_gpu(values: int) -> bool:
    """On a GPU that admits one process only, this one would lock the measuring ones out."""
    return torch.cuda.is_initialized() or (
        values >= _WORTH_STARTING_CUDA and not is_gpu_exclusive()
    )


def _answers(
    mask_mod: MaskMod, corner: tuple[int, ...], sides: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """For a box of (b, h, q_idx, kv_idx), which starts at the first key."""

    def shifted(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        indices = b + corner[0], h + corner[1], q_idx + corner[2], kv_idx.clone()
        with _OnDevice(device):
            return torch.as_tensor(mask_mod(*indices)).to(device)

    answers = create_mask(shifted, *sides, device=device)
    if answers.ndim != 4:
        raise UsageError(f"it should return one boolean, and gave {(*answers.shape[4:],)} of them")
    if answers.dtype != torch.bool:
        booleans(answers.numpy(force=True))
    return answers.bool()


def extent_of(block_mask: Any) -> Extent:
    batch, heads = [1, 1, *block_mask.kv_num_blocks.shape[:-1]][-2:]
    return Extent(
        batch if batch > 1 else None, heads if heads > 1 else None, *block_mask.seq_lengths
    )


def from_block_mask(block_mask: Any, block: Pair, by_rule: Callable[[MaskMod], Mask]) -> Mask:
    """Its full blocks, and what its rule keeps of its other blocks."""
    shape, unit = tuple(block_mask.seq_lengths), tuple(block_mask.BLOCK_SIZE)
    batch = extent_of(block_mask).batch or 1

    def listed(counts: torch.Tensor, indices: torch.Tensor) -> Mask:
        return from_layout(shape, block, _grid(counts, indices, shape, unit), unit, batch)

    mask = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    if mask.blocks.any():
        mask = combined([mask, by_rule(block_mask.mask_mod)], np.logical_and)
    if block_mask.full_kv_num_blocks is None:
        return mask
    full = listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return combined([mask, full], np.logical_or)


def _grid(counts: torch.Tensor, indices: torch.Tensor, shape: Pair, unit: Pair) -> Grid:
    lists = indices.numpy(force=True).reshape(-1, *indices.shape[-2:])
    grid = np.zeros(grid_shape(shape, unit, len(lists)), dtype=bool)
    is_listed = np.arange(lists.shape[2]) < counts.numpy(force=True).reshape(len(lists), -1, 1)
    layout, row, _ = np.nonzero(is_listed)
    column = lists[is_listed]
    if (column < 0).any() or (column >= grid.shape[2]).any() or (row >= grid.shape[1]).any():
        raise UsageError(
            f"the BlockMask lists a block outside its {shape[0]} x {shape[1]} elements"
        )
    grid[layout, row, column] = True
    return grid
