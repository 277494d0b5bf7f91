"""What Triton's kernels of both passes of attention share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def quotient(number: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    product = (number.to(tl.uint32) * 2).to(tl.uint64) * inverse.to(tl.uint32).to(tl.uint64)
    return ((product >> 32).to(tl.uint32) >> (inverse >> 32).to(tl.uint32)).to(tl.int32)


@triton.jit
def gather_keys(
    keys: tl.tensor, step: tl.tensor, RUN: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    lane = tl.arange(0, STEP)
    if STEP // RUN <= 8:  # Loads of scalars take fewer instructions.
        first = tl.zeros((STEP,), tl.int32)
        for place in tl.static_range(STEP // RUN):
            found = tl.load(keys + step * (STEP // RUN) + place)
            first = tl.where(lane // RUN == place, found, first)
    else:
        first = tl.load(keys + step * (STEP // RUN) + lane // RUN)
    return first + lane % RUN


@triton.jit
def rows_of(
    matrix: tl.tensor, rows: tl.tensor, stride: tl.tensor, d: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    """Pointers to whole rows. Counting in ALIGN elements keeps an offset in one register."""
    pieces = (rows * (stride // ALIGN))[:, None] + (d // ALIGN)[None, :]
    return matrix + (pieces.to(tl.uint32).to(tl.int64) * ALIGN + (d % ALIGN)[None, :])


@triton.jit
def slots_of(slots: tl.tensor, y: tl.tensor, repeat: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    """The rows of `partial` for these rows of a job, or -1."""
    slot = tl.load(slots + y, mask=y * 0 < slot_count, other=-1)
    return tl.where(slot < 0, -1, repeat * slot_count + slot).to(tl.int64)


@triton.jit
def store_rows(
    target: tl.tensor,
    row: tl.tensor,
    partial: tl.tensor,
    slot: tl.tensor,
    values: tl.tensor,
    exists: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Each into its slot, or else into its row of the target."""
    d, rounded = tl.arange(0, PADDED_DIM)[None, :], values.to(target.dtype.element_ty)
    tl.store(
        target + row[:, None] * DIM + d, rounded, mask=(exists & (slot < 0))[:, None] & (d < DIM)
    )
    tl.store(
        partial + slot[:, None] * DIM + d, rounded, mask=(exists & (slot >= 0))[:, None] & (d < DIM)
    )


@triton.jit
def masked(
    scores: tl.tensor,
    bits: tl.tensor,
    entry: tl.tensor,
    grain_bits: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """With -inf where this entry of the table of bits drops a score."""
    WORDS: tl.constexpr = (STEP + 31) // 32
    y, x, words = tl.arange(0, ROWS), tl.arange(0, STEP), tl.zeros((ROWS, STEP), tl.int32)
    for word in tl.static_range(WORDS):
        at = (entry * WORDS + word) * (ROWS >> grain_bits) + (y >> grain_bits)
        found = tl.load(bits + at.to(tl.uint32))
        words = tl.where((x // 32 == word)[None, :], found[:, None], words)
    return tl.where((words & (1 << x % 32)[None, :]) != 0, scores, float("-inf"))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To 1e-6 of its value. Near 0 that takes Taylor's series."""
    small, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
    size = (1 - small) / (1 + small)
    series = x * (((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square + 1)
    return tl.where(square < 0.04, series, tl.where(x < 0, -size, size))


@triton.jit
def changed(
    products: tl.tensor,
    sequence: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    scale_log2: tl.tensor,
    softcap: tl.tuple,
    alibi: tl.tuple,
    bias: tl.tuple,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores to base 2, and the softcap's derivative. What the mask has set to -inf stays so.

    `head`, `query` and `key` broadcast to the products. The tuples have each option's arguments.
    """
    scores, derivative = products * scale_log2, 1.0
    if OPTIONS & 1:
        capped = tanh(products * softcap[1])
        scores, derivative = capped * softcap[0], 1 - capped * capped
    if OPTIONS & 2:
        slope = tl.load(alibi[0] + sequence * alibi[1] + head) * LOG2_E
        scores -= slope * tl.abs(query + alibi[2] - key).to(tl.float32)
    if OPTIONS & 4:
        at = sequence * bias[1] + head * bias[2] + query * bias[3] + key * bias[4]
        scores += tl.load(bias[0] + at).to(tl.float32) * LOG2_E
    return tl.where(products == float("-inf"), products, scores), derivative
