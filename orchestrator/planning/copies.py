"""Tables for the copies around a product: masking an operand, slicing it, and summing boxes."""

from dataclasses import dataclass

import numpy as np

from orchestrator.masks.mask import Grid, Mask
from orchestrator.masks.patterns import Absent
from orchestrator.ops.base import DType, Operand, Problem
from orchestrator.ops.masked_matmul import MaskedMatmul
from orchestrator.planning.boxes import BoxArray
from orchestrator.planning.planners import Layout, Tables
from orchestrator.planning.tiles import Tiling

# Rows of a copy are padded with zeros to this many elements, which keeps 16-byte loads aligned.
ROW_ALIGNMENT = 8
_ALIGNMENT = 128  # Of each slice and each product, in elements.
_PATCH_ELEMENTS = 4096  # What one thread block copies.
_PATCH_WIDTH = 512

WHOLE, NOTHING = 0, 1  # Kinds of block. Each of the mask's patterns is a further kind.


def bitmaps(mask: Mask, stored: Grid | None = None) -> Tables:
    """`kinds` has each block's kind, or each stored one's. `bits` has the rows of each kind."""
    kinds = np.where(mask.blocks, np.int32(WHOLE), np.int32(NOTHING))
    kinds.flat[mask.partial] = mask.kinds + 2
    height, width = mask.block
    octets = np.zeros((len(mask.patterns) + 2, height, -(-width // 32) * 4), dtype=np.uint8)
    octets[WHOLE] = 255
    if mask.partial.size:
        octets[2:, :, : -(-width // 8)] = np.packbits(mask.patterns, axis=2, bitorder="little")
    if stored is not None:
        kinds = np.broadcast_to(kinds, stored.shape)[stored]
    return {"kinds": np.ascontiguousarray(kinds), "bits": octets.view("<i4")}


def output_bitmaps(problem: Problem, layout: Layout) -> Tables:
    """No tables where every stored block is kept whole."""
    mask = problem.masks.get("output")
    if mask and (mask.partial.size or (layout is Layout.ALL_BLOCKS and mask.density < 1)):
        return bitmaps(mask, layout.stored(problem))
    return {}


def mask_to_apply(problem: Problem, tiling: Tiling, operand: str) -> Mask | None:
    """The operand's mask, if the tiles would reach elements that it drops."""
    mask, work = problem.op.input_masks(problem).get(operand), tiling.work
    one_block = (tiling.height if operand == "W" else tiling.width) == 1
    if mask and one_block and work.skips_k and work.block[2] == mask.block[1]:
        return mask if mask.partial.size else None  # A tile visits only the blocks that are kept.
    return mask


def padded(size: int, multiple: int = ROW_ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def in_elements(problem: Problem, boxes: BoxArray) -> BoxArray:
    block = [1, *(problem.block[axis] for axis in "mnk")]
    sizes = [problem.layouts, *(problem.sizes[axis] for axis in "mnk")]
    return np.minimum(boxes * block, sizes)  # type: ignore[no-any-return]


def sums_partials(problem: Problem) -> bool:
    """Whether boxes may split K, so that their products need more bits than the output has."""
    operands = (mask for role, mask in problem.masks.items() if role != "output")
    return problem.dtype != "float32" and any(mask.block_density < 1 for mask in operands)


class BoxProduct(MaskedMatmul):
    """The dense product of one box of a plan."""

    name = "box"

    # It is one of several terms of a sum, and rounding each of them would show in the total.
    partial: bool

    def operands(self, dtype: DType) -> dict[str, Operand]:
        output = Operand(self.output_shape(), "float32" if self.partial else dtype, "output")
        return super().operands(dtype) | {"O": output}


def box_problem(problem: Problem, box: BoxArray) -> Problem:
    """The dense product of a box. It depends on the box's shape, and not on its place."""
    start, end = in_elements(problem, box)
    layouts, m, n, k = (end - start).tolist()
    matrices = problem.repeats * layouts
    partial = sums_partials(problem)
    op = BoxProduct(batch=matrices, heads=1, m=m, n=n, k=padded(k), partial=partial)
    return op.problem(Absent(), problem.dtype)


@dataclass(frozen=True)
class Packing:
    """Where slices or products lie in a buffer of `size` elements, with a kernel's tables."""

    parts: list[tuple[int, int]]  # Each one's start and size.
    size: int
    tables: Tables


def slices(spans: BoxArray, repeats: int) -> Packing:
    """`spans` is (slices, 2, 3): where each starts and ends in layouts, rows and K.

    A slice is (repeats, layouts, rows, padded K). Equal spans share one. `patches` has, for each
    patch, its layout, row, height, column, width, and the column where its slice ends. Then come
    its place in the buffer, and there the distances between rows and between repeats.
    """
    places: dict[bytes, tuple[int, int]] = {}
    size, patches = 0, [np.zeros((0, 9), dtype=np.int64)]
    for span in spans:
        if span.tobytes() in places:
            continue
        (layout, top, left), (layouts, height, width) = span[0], (span[1] - span[0]).tolist()
        pitch = padded(width)
        across = min(pitch, _PATCH_WIDTH)
        down = _PATCH_ELEMENTS // across
        which, y, x = np.mgrid[:layouts, :height:down, :pitch:across].reshape(3, -1)
        fields = (
            *(layout + which, top + y, np.minimum(down, height - y)),
            *(left + x, np.minimum(across, pitch - x), left + width),
            *(size + (which * height + y) * pitch + x, pitch, layouts * height * pitch),
        )
        patches.append(np.stack(np.broadcast_arrays(*fields), axis=1))
        places[span.tobytes()] = size, repeats * layouts * height * pitch
        size += padded(repeats * layouts * height * pitch, _ALIGNMENT)
    parts = [places[span.tobytes()] for span in spans]
    return Packing(parts, size, {"patches": np.concatenate(patches)})


def sums(problem: Problem, boxes: BoxArray, stored: Grid) -> Packing:
    """`places` has the stored blocks. Block s sums the boxes `terms[firsts[s] : firsts[s + 1]]`.

    Element (layout, row, column) of a box lies at the dot product of (1, repeat, layout, row)
    with the box's row of `strides`, plus the column.
    """
    slots = np.cumsum(stored, dtype=np.int32).reshape(stored.shape) - 1
    parts, strides, size = [], [], 0
    owners = [np.zeros(0, dtype=np.int32)]
    for box, (start, end) in zip(boxes, in_elements(problem, boxes), strict=True):
        layouts, m, n, _ = (end - start).tolist()
        origin = size - int(start[:3] @ (m * n, n, 1))
        strides.append((origin, layouts * m * n, m * n, n))
        parts.append((size, problem.repeats * layouts * m * n))
        size += padded(parts[-1][1], _ALIGNMENT)
        region = tuple(map(slice, box[0, :3], box[1, :3]))
        owners.append(slots[region][stored[region]])
    terms = np.repeat(np.arange(len(boxes)), [len(own) for own in owners[1:]])
    owner = np.concatenate(owners)
    counts = np.bincount(owner, minlength=np.count_nonzero(stored))
    tables = {
        "places": np.flatnonzero(stored).astype(np.int32),
        "firsts": np.r_[0, np.cumsum(counts)].astype(np.int32),
        # A table may not be empty.
        "terms": np.r_[terms[np.argsort(owner, kind="stable")], 0].astype(np.int32),
        "strides": np.array([*strides, (0, 0, 0, 0)], dtype=np.int64),
    }
    return Packing(parts, size, tables)
