"""Plans a weight that a GPU loads as bitmaps and values, and expands for its tensor cores.

A *group* is 16, 32 or 64 rows of W, and a *step* is 64 of its columns. Each 16 rows of a step are
four fragments of `mma.sync`, of which a lane holds eight elements each. One word has their bits. A
step's kept values lie by word, then by each *span* of its bits, then by lane. So a warp's lanes
read neighbouring values, in different banks. A step fills whole pieces of 16 bytes.
"""

from typing import Any

import numpy as np

from orchestrator.masks.mask import Mask
from orchestrator.planning.planners import Tables

STEP = 64
PIECE = 8  # Values.
_SPARSE = 0.22  # Up to this density, a fragment's values mostly fit in the 32 banks.


def element_of(lane: Any, bit: Any) -> tuple[Any, Any]:
    """Its row and column among a word's 16 x 64 elements.

    The order of k is free, and is such that a lane reads 16 bytes of I for each two fragments.
    """
    column = bit // 16 * 32 + lane % 4 * 8 + bit // 4 % 4 * 2 + bit % 2
    return bit // 2 % 2 * 8 + lane // 4, column


def plan_bitmaps(mask: Mask, group_rows: int) -> Tables:
    """`bitmaps` is (steps, lanes, words), for the steps of each group of each layout in turn.

    `offsets` has each step's first piece, and the end of the last.
    """
    (m, k), words = mask.shape, group_rows // 16
    row, column = element_of(*np.indices((32, 32)))
    order, groups = row * STEP + column, []
    for layout in range(mask.layouts):
        for top in range(0, m, group_rows):
            kept = mask.rows(layout, slice(top, min(m, top + group_rows)))
            kept = np.pad(kept, ((0, group_rows - len(kept)), (0, -k % STEP)))
            cells = kept.reshape(words, 16, -1, STEP).transpose(2, 0, 1, 3).reshape(-1, 16 * STEP)
            bits = np.packbits(cells.take(order, axis=1), bitorder="little").view("<u4")
            groups.append(bits.reshape(-1, words, 32).swapaxes(1, 2))
    bitmaps = np.ascontiguousarray(np.concatenate(groups))
    pieces = -(-np.bitwise_count(bitmaps).sum(axis=(1, 2), dtype=np.int64) // PIECE)
    return {
        "bitmaps": bitmaps.view(np.int32),
        "offsets": np.r_[0, pieces.cumsum()].astype(np.int32),
    }


def span_for(mask: Mask, bitmaps: np.ndarray) -> int:
    """Spans of 8 bits halve the scans. But their lanes may share banks, and 256 fits in no byte."""
    if mask.density > _SPARSE:
        return 4
    whole_in_all_lanes = np.bitwise_and.reduce(bitmaps, axis=1).view(np.uint8) == 255
    return 4 if whole_in_all_lanes.any() else 8
