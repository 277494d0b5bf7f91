"""Copies an operand, with zeros where its mask drops elements, and perhaps in another order.

The target has PANELS panels of LANES lines for each matrix. Without `members` the one panel is the
whole operand. With them, panel p has the block rows `members[p]`, each padded to PAD lines, and
belongs to layout `owners[p]`.

Bit x of bits[kinds[layout, i, j], y, word] says whether block (i, j) keeps (y, 32 * word + x).
"""

import triton
import triton.language as tl


@triton.jit
def copy(
    source: tl.tensor,
    target: tl.tensor,
    members: tl.tensor,
    owners: tl.tensor,
    kinds: tl.tensor,
    bits: tl.tensor,
    SOURCES: tl.constexpr,  # Matrices, which the batch takes in turn.
    LAYOUTS: tl.constexpr,  # Of the problem, and of this mask.
    OWN_LAYOUTS: tl.constexpr,
    LINES: tl.constexpr,
    K: tl.constexpr,
    SIDE: tl.constexpr,  # A block's rows.
    BK: tl.constexpr,
    PANELS: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    PAD: tl.constexpr,
    ROW: tl.constexpr,  # In a panel, elements from one line and k to the next.
    STEP: tl.constexpr,
    ROWS: tl.constexpr,  # What a program copies.
    COLS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (K + COLS - 1) // COLS
    DOWN: tl.constexpr = (LANES + ROWS - 1) // ROWS
    program = tl.program_id(0)
    panel = (program // (ACROSS * DOWN)).to(tl.int64)
    lane = program // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)[:, None]
    k = program % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    matrix, row, wanted = panel, lane, lane < LINES
    if members is not None:
        matrix = panel // PANELS * LAYOUTS + tl.load(owners + panel % PANELS)
        place = members + panel % PANELS * HEIGHT + lane // PAD
        block = tl.load(place, mask=lane // PAD < HEIGHT, other=-1)
        row = block * SIDE + lane % PAD
        wanted = (block >= 0) & (lane % PAD < SIDE) & (row < LINES)
    inside = wanted & (k < K)
    values = tl.load(source + (matrix % SOURCES * LINES + row) * K + k, mask=inside, other=0.0)
    if kinds is not None:
        line = matrix % OWN_LAYOUTS * ((LINES + SIDE - 1) // SIDE) + row // SIDE
        kind = tl.load(kinds + line * ((K + BK - 1) // BK) + k // BK, mask=inside, other=0)
        word = (kind.to(tl.int64) * SIDE + row % SIDE) * ((BK + 31) // 32) + k % BK // 32
        found = tl.load(bits + word, mask=inside, other=0)
        values = tl.where((found >> k % BK % 32) & 1 != 0, values, 0.0).to(values.dtype)
    at = panel * LANES * K + lane.to(tl.int64) * ROW + k.to(tl.int64) * STEP
    tl.store(target + at, values, mask=(lane < LANES) & (k < K))
