"""A mask from a file, which also sets the problem's shape."""

import functools
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from orchestrator.errors import UsageError
from orchestrator.masks.base import Extent, MaskSource
from orchestrator.masks.build import from_entries, from_layout, from_strips, inverted
from orchestrator.masks.mask import Mask, Pair
from orchestrator.masks.readers.content import about
from orchestrator.masks.readers.detect import read_matrix
from orchestrator.masks.readers.sparse import Sparse

# Masks that are added to attention scores drop with -inf, or with a large negative number.
_ADDITIVE = -1e4
_LONGEST_SIDE = 2**30


class File(MaskSource):
    path: str
    invert: bool = False
    unit: Literal["element", "block"] = "element"
    array: str | None = None
    index: NonNegativeInt | list[NonNegativeInt] | None = None
    shape: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None

    def extent(self, block: Pair) -> Extent:
        mask = _mask(self, block)
        return Extent(mask[1], *mask[0].shape)

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        return _mask(self, block)[0]


@functools.cache  # A sweep keeps what it read first.
def _mask(file: File, block: Pair) -> tuple[Mask, int | None]:
    """The mask, and the file's number of heads."""
    cell = block if file.unit == "element" else (1, 1)
    with about(file.path):
        given = (file.shape[0], file.shape[1]) if file.shape else None
        matrix = read_matrix(file.path, file.array, given)
        if len(matrix.shape) < 2 or 0 in matrix.shape or max(matrix.shape) > _LONGEST_SIDE:
            raise UsageError(
                f"its shape is {matrix.shape}, and a mask has rows and columns, "
                f"from 1 to {_LONGEST_SIDE:,} of each"
            )
        shape = matrix.shape[-2], matrix.shape[-1]
        if given and given != shape:
            raise UsageError(f"it is {shape[0]} x {shape[1]}, but shape={file.shape}")
        heads = 1
        if isinstance(matrix, Sparse):
            if file.index is not None:
                raise UsageError(f"index={file.index}, but it has no leading axes")
            _check_values(matrix.values, file.invert)
            kept = matrix.values != 0  # A stored zero is dropped too.
            mask = from_entries(shape, cell, matrix.rows[kept], matrix.columns[kept])
        else:
            stack = _heads(matrix, file.index)
            _check_values(stack, file.invert)
            heads = len(stack)
            mask = from_strips(shape, cell, heads, lambda head, rows: stack[head, rows] != 0)
        if file.invert:
            mask = inverted(mask)
        if file.unit == "block":
            shape = shape[0] * block[0], shape[1] * block[1]
            mask = from_layout(shape, block, mask.blocks, block)
    return mask, heads if heads > 1 else None


def _heads(array: NDArray[Any], index: int | list[int] | None) -> NDArray[Any]:
    """(heads, rows, columns), after `index` has picked from the first axes."""
    picks = [index] if isinstance(index, int) else index or []
    if len(picks) > array.ndim - 2 or any(map(int.__ge__, picks, array.shape)):
        raise UsageError(f"index={index} is outside the leading axes of its shape {array.shape}")
    rest: NDArray[Any] = array[tuple(picks)]
    if sum(size > 1 for size in rest.shape[:-2]) > 1:
        raise UsageError(
            f"its shape {array.shape} has more than one axis that could be the heads: "
            f"pick from the first ones, as with index={str([*picks, 0]).replace(' ', '')}"
        )
    return rest.reshape(-1, *rest.shape[-2:])


def _check_values(values: NDArray[Any], invert: bool) -> None:
    if values.dtype.kind not in "biufc":
        raise UsageError(f"it holds {values.dtype}, and a mask needs numbers or booleans")
    if values.dtype.kind in "fc" and np.isnan(values).any():
        raise UsageError("it holds NaN, which says neither kept nor dropped")
    signed = values.dtype.kind in "if" and values.size
    if signed and not invert and values.max() <= 0 and float(values.min()) <= _ADDITIVE:
        raise UsageError(
            f"its values of 0 and {values.min()} look like a mask that is added to scores, "
            "where 0 means kept: set invert=true to read it so"
        )
