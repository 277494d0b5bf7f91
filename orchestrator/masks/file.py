"""A mask from a file, which also sets the problem's shape."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from orchestrator.masks import values
from orchestrator.masks.algebra import broadcast, inverted
from orchestrator.masks.base import Extent, MaskSource
from orchestrator.masks.build import from_layout, from_stack
from orchestrator.masks.entries import EntryMask
from orchestrator.masks.mask import ONE_MATRIX, Mask, Pair, Stack
from orchestrator.masks.readers.content import about
from orchestrator.masks.readers.detect import read_matrix
from orchestrator.masks.readers.sparse import Sparse
from orchestrator.masks.values import Reading, differ, reading_of, with_four_axes
from orchestrator.util.caches import per_sweep
from orchestrator.util.errors import UsageError


class File(MaskSource):
    """`mask=file`."""

    by_position = False

    path: str
    additive: bool | None = None
    invert: bool = False
    unit: Literal["element", "block"] = "element"
    array: str | None = None
    index: NonNegativeInt | list[NonNegativeInt] | None = None
    shape: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None

    def extent(self, block: Pair) -> Extent:
        content = _content(self, block)
        batch, heads = (size if size > 1 else None for size in content.stack)
        return Extent(batch, heads, *content.mask.shape, is_array=True)

    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        return broadcast(_in_blocks(self, block), shape)

    def stored_entries(self, block: Pair) -> EntryMask | None:
        mask = _content(self, block).mask
        return mask if isinstance(mask, EntryMask) else None

    def remark(self, block: Pair) -> str | None:
        content = _content(self, block)
        if content.reading.biased:
            return "the mask's file holds a bias, and only its pattern of kept elements is used"
        if content.could_be_added and not content.mask.blocks.any():
            return (
                "the mask's file holds only zeros, which are read as dropped: "
                "set its key additive=true if it is added to scores and keeps everything"
            )
        return None

    def check_only_pattern(self, block: Pair, of_attention: bool) -> None:
        """Refuses an array that says more than which elements are kept."""
        content = _content(self, block)
        if content.reading.biased:
            raise UsageError(
                "the mask is additive and its kept values differ, so it holds a bias, which the "
                "kernel would not add: to leave the bias out, pass booleans that are true where "
                "the mask keeps"
            )
        if of_attention and content.could_be_added:
            raise UsageError(
                "the mask holds floats that could be weights, or be added to the scores as in "
                f"torch's attention: pass booleans, or {values.HOW_TO_SETTLE}"
            )


class _Content(NamedTuple):
    mask: Mask
    stack: Pair  # The file's sequences and heads, which may all have one layout.
    reading: Reading
    # It was taken for weights unasked, and is floats that are all zero or have several values.
    could_be_added: bool = False


@per_sweep
def _in_blocks(file: File, block: Pair) -> Mask:
    mask = _content(file, block).mask
    with about(file.path):
        return mask.in_blocks(block) if isinstance(mask, EntryMask) else mask


@per_sweep  # A sweep keeps what it read first.
def _content(file: File, block: Pair) -> _Content:
    cell = block if file.unit == "element" else (1, 1)
    with about(file.path):
        given = (file.shape[0], file.shape[1]) if file.shape else None
        matrix = read_matrix(file.path, file.array, given)
        shape = values.matrix_shape(matrix.shape)
        if given and given != shape:
            raise UsageError(f"it is {shape[0]} x {shape[1]}, but shape={file.shape}")
        if isinstance(matrix, Sparse):
            content = _of_entries(file, matrix, cell)
        else:
            content = _of_array(file, matrix, cell)
        if file.unit == "element":
            return content
        shape = shape[0] * block[0], shape[1] * block[1]
        cells = content.mask
        return content._replace(mask=from_layout(shape, block, cells.blocks, block, cells.batch))


def _of_entries(file: File, matrix: Sparse, block: Pair) -> _Content:
    """What is not stored is zero, and a stored zero means the same."""
    if file.index is not None:
        raise UsageError(f"index={file.index}, but it has no leading axes")
    zero = np.zeros(1, matrix.values.dtype)
    is_full = len(matrix.values) >= matrix.shape[0] * matrix.shape[1]
    cells = matrix.values if is_full else np.concatenate([matrix.values, zero])
    reading = reading_of(cells, file.additive, file.invert, sparse=True)
    keeps_zeros = reading.keeps(zero)[0]
    others = reading.keeps(matrix.values) != keeps_zeros
    mask = EntryMask.of_entries(matrix.shape, matrix.rows[others], matrix.columns[others])
    return _Content(inverted(mask.in_blocks(block)) if keeps_zeros else mask, (1, 1), reading)


def _of_array(file: File, array: np.ndarray, block: Pair) -> _Content:
    stack = with_four_axes(array, file.index)
    # A layer of nothing but zeros means what zeros mean in the other layers.
    is_blank = stack.dtype.kind in "if" and not stack.any()
    reading = reading_of(array if is_blank else stack, file.additive, file.invert)
    if is_blank:
        reading = Reading(reading.cutoff, reading.invert)
    mask = from_stack(stack, block, reading.keeps)
    unasked = file.additive is None and reading == Reading() and stack.dtype.kind == "f"
    could_be_added = unasked and (not array.any() or differ(stack, stack != 0))
    return _Content(mask, stack.shape[:2], reading, could_be_added)
