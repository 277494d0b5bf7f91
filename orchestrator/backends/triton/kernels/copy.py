"""Copies an operand, with zeros where its mask drops elements, and perhaps in another order.

Bit x of bits[kinds[layout, i, j], y, word] says whether block (i, j) keeps (y, 32 * word + x).
"""

import triton
import triton.language as tl


@triton.jit
def copy(
    source: tl.tensor,
    target: tl.tensor,
    kinds: tl.tensor,
    bits: tl.tensor,
    SOURCES: tl.constexpr,  # Matrices, which the targets take in turn.
    LAYOUTS: tl.constexpr,
    LINES: tl.constexpr,
    K: tl.constexpr,
    SIDE: tl.constexpr,  # A block's rows.
    BK: tl.constexpr,
    SIZE: tl.constexpr,  # In the target, elements from one matrix, row and block of K to the next.
    ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,  # What a program copies.
    COLS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (K + COLS - 1) // COLS
    DOWN: tl.constexpr = (LINES + ROWS - 1) // ROWS
    program = tl.program_id(0)
    matrix = (program // (ACROSS * DOWN)).to(tl.int64)
    row = program // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)[:, None]
    k = program % ACROSS * COLS + tl.arange(0, COLS)[None, :]
    inside = (row < LINES) & (k < K)
    values = tl.load(source + (matrix % SOURCES * LINES + row) * K + k, mask=inside)
    if kinds is not None:
        line = matrix % LAYOUTS * ((LINES + SIDE - 1) // SIDE) + row // SIDE
        kind = tl.load(kinds + line * ((K + BK - 1) // BK) + k // BK, mask=inside, other=0)
        word = (kind.to(tl.int64) * SIDE + row % SIDE) * ((BK + 31) // 32) + k % BK // 32
        found = tl.load(bits + word, mask=inside, other=0)
        values = tl.where((found >> k % BK % 32) & 1 != 0, values, 0.0).to(values.dtype)
    at = matrix * SIZE + row.to(tl.int64) * ROW + (k // BK).to(tl.int64) * BLOCK + k % BK
    tl.store(target + at, values, mask=inside)
