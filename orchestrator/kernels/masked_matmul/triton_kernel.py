"""O = W · Iᵀ on gathered tiles. A program takes ROWS rows of a tile, and SPAN times COLS columns.

A tile has the block rows `rows[t]` and the block columns `cols[t]`, with -1 in unused places, and
visits `depths[t]` blocks of K from `ks[starts[t]]`. `slots[t, i, j]` is a block's place in a packed
output, or -1. Bit x of bits[kinds[slot], y, word] says whether it keeps (y, 32 * word + x).

With `panels`, W is packed in panels: panel `panels[t]` has the tile's rows, as K x rows.

Inside a tile each block is padded, from BM to PAD_M and likewise for N and K, so that it divides a
program's share or is divided by it. Tables that a problem doesn't need are None.
"""

import triton
import triton.language as tl


@triton.jit
def look_up(
    table: tl.tensor, count: tl.tensor, first: tl.tensor, LANES: tl.constexpr, PAD: tl.constexpr
) -> tl.tensor:
    """The block, or -1, and the place in it, of a run of lanes."""
    lane = tl.arange(0, LANES)
    if PAD >= LANES:
        block = tl.load(table + first // PAD, mask=first // PAD < count, other=-1)
        return tl.zeros((LANES,), tl.int32) + block, first // LANES % (PAD // LANES) * LANES + lane
    elif LANES // PAD <= 4:  # With a tensor of places, each thread would load one for each line.
        blocks = tl.zeros((LANES,), tl.int32)
        for place in tl.static_range(LANES // PAD):
            at = first // PAD + place
            found = tl.load(table + at, mask=at < count, other=-1)
            blocks = tl.where(lane // PAD == place, found, blocks)
        return blocks, lane % PAD
    else:
        places = first // PAD + lane // PAD
        return tl.load(table + places, mask=places < count, other=-1), lane % PAD


@triton.jit
def multiply(w: tl.tensor, i: tl.tensor, acc: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        return tl.dot(i, tl.trans(w), acc, input_precision="ieee")
    else:
        return tl.dot(w, tl.trans(i), acc, input_precision="ieee")


@triton.jit
def product(
    W: tl.tensor,
    I: tl.tensor,
    O: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    slots: tl.tensor,
    widths: tl.tensor,
    layouts: tl.tensor,
    starts: tl.tensor,
    depths: tl.tensor,
    ks: tl.tensor,
    panels: tl.tensor,
    kinds: tl.tensor,
    bits: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PAD_M: tl.constexpr,
    PAD_N: tl.constexpr,
    PAD_K: tl.constexpr,
    W_COUNT: tl.constexpr,  # Matrices, which the batch takes in turn.
    W_SIZE: tl.constexpr,  # Elements from one matrix, row and k to the next.
    W_ROW: tl.constexpr,
    W_STEP: tl.constexpr,
    I_COUNT: tl.constexpr,
    I_SIZE: tl.constexpr,
    I_ROW: tl.constexpr,
    I_STEP: tl.constexpr,
    LAYOUTS: tl.constexpr,
    BLOCKS: tl.constexpr,  # Of a packed output, for each repeat.
    TILES: tl.constexpr,
    HEIGHT: tl.constexpr,  # A tile's places.
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    SWAP: tl.constexpr,  # Compute Oᵀ, since tensor cores want many rows.
) -> None:
    BANDS: tl.constexpr = (HEIGHT * PAD_M + ROWS - 1) // ROWS
    PANELS: tl.constexpr = (WIDTH * PAD_N + SPAN * COLS - 1) // (SPAN * COLS)
    # A packed output is stored in cells. Each lies in one block, and its row in one word of bits.
    HIGH: tl.constexpr = min(PAD_M, ROWS)
    WIDE: tl.constexpr = min(PAD_N, COLS, COLS if kinds is None else 32)
    CELLS: tl.constexpr = ROWS // HIGH * (COLS // WIDE)
    program = tl.program_id(0)
    panel, top = program % PANELS, program // PANELS % BANDS * ROWS
    tile = (program // (PANELS * BANDS) % TILES).to(tl.int64)
    repeat = (program // (PANELS * BANDS * TILES)).to(tl.int64)
    matrix = repeat
    if layouts is not None:
        matrix = repeat * LAYOUTS + tl.load(layouts + tile)

    block_m, y = look_up(rows + tile * HEIGHT, HEIGHT, top, ROWS, PAD_M)
    row = block_m * BM + y
    has_row = (block_m >= 0) & (y < BM) & (row < M)
    if panels is None:
        W += matrix % W_COUNT * W_SIZE + tl.where(has_row, row, 0).to(tl.int64)[:, None] * W_ROW
    else:
        W += repeat % W_COUNT * W_SIZE + tl.load(panels + tile).to(tl.int64) * (K * W_STEP)
        W += top + tl.arange(0, ROWS)[:, None]
    I += matrix % I_COUNT * I_SIZE
    z = tl.arange(0, DEPTH)
    RESIDENT: tl.constexpr = ks is None and K <= DEPTH
    if RESIDENT:
        w = tl.load(W + z[None, :], mask=(z < K)[None, :], other=0.0)

    last = 1
    if SPAN > 1:
        last = tl.minimum(SPAN, tl.cdiv(tl.load(widths + tile) * PAD_N, COLS) - panel * SPAN)
    for step in range(last):
        left = (panel * SPAN + step) * COLS
        block_n, x = look_up(cols + tile * WIDTH, WIDTH, left, COLS, PAD_N)
        has_col = block_n >= 0
        col = tl.where(has_col, block_n, 0) * BN + x
        if PAD_N > BN or N % BN:  # Only then, since it hides from Triton that columns are in runs.
            has_col &= (x < BN) & (col < N)
            col = tl.where(has_col, col, 0)
        lines = I + col.to(tl.int64)[:, None] * I_ROW
        if slots is not None:  # Asked for early, the answer is there when the product is.
            down = top + tl.arange(0, CELLS)[:, None] // (COLS // WIDE) * HIGH
            across = left + tl.arange(0, CELLS)[:, None] % (COLS // WIDE) * WIDE
            placed = (down // PAD_M < HEIGHT) & (across // PAD_N < WIDTH)
            place = (tile * HEIGHT + down // PAD_M) * WIDTH + across // PAD_N
            slot = tl.load(slots + place, mask=placed, other=-1)
        acc = tl.zeros((COLS if SWAP else ROWS, ROWS if SWAP else COLS), tl.float32)
        if RESIDENT:
            i = tl.load(lines + z[None, :], mask=(z < K)[None, :], other=0.0)
            acc = multiply(w, i, acc, SWAP)
        elif ks is None:
            for front in range(0, K, DEPTH):
                k = front + z
                exists = k < K if K % DEPTH else z < DEPTH
                w = tl.load(W + k[None, :], mask=exists[None, :], other=0.0)
                i = tl.load(lines + k[None, :], mask=exists[None, :], other=0.0)
                acc = multiply(w, i, acc, SWAP)
        else:
            own, count = ks + tl.load(starts + tile), tl.load(depths + tile)
            for turn in range(tl.cdiv(count * PAD_K, DEPTH)):
                block_k, place_k = look_up(own, count, turn * DEPTH, DEPTH, PAD_K)
                k = block_k * BK + place_k
                exists = block_k >= 0
                if PAD_K > BK:
                    exists &= place_k < BK
                if K % BK:
                    exists &= k < K
                if W_SIZE >= 2**31 or I_SIZE >= 2**31:
                    k = k.to(tl.int64)
                w = tl.load(W + k[None, :] * W_STEP, mask=exists[None, :], other=0.0)
                i = tl.load(lines + k[None, :] * I_STEP, mask=exists[None, :], other=0.0)
                acc = multiply(w, i, acc, SWAP)
        out = acc.to(O.dtype.element_ty)
        if SWAP:
            out = tl.trans(out)

        if slots is None:
            at = (matrix * M + row)[:, None] * N + col[None, :]
            tl.store(O + at, out, mask=has_row[:, None] & has_col[None, :])
        else:
            if M % BM or N % BN:
                out = tl.where(has_row[:, None] & has_col[None, :], out, 0.0).to(out.dtype)
            cells = tl.reshape(out, (ROWS // HIGH, HIGH, COLS // WIDE, WIDE))
            cells = tl.reshape(tl.permute(cells, (0, 2, 1, 3)), (CELLS, HIGH * WIDE))
            cell_y = tl.arange(0, HIGH * WIDE)[None, :] // WIDE
            cell_x = tl.arange(0, HIGH * WIDE)[None, :] % WIDE
            if PAD_M > HIGH:
                cell_y += down % PAD_M
            if PAD_N > WIDE:
                cell_x += across // WIDE % (PAD_N // WIDE) * WIDE
            stored = slot >= 0
            if PAD_M > BM:
                stored &= cell_y < BM
            if PAD_N > BN:
                stored &= cell_x < BN
            if kinds is not None:
                kind = tl.load(kinds + slot, mask=slot >= 0, other=0).to(tl.int64)
                word = (kind * BM + cell_y) * ((BN + 31) // 32) + cell_x // 32
                found = tl.load(bits + word, mask=stored, other=0)
                cells = tl.where((found >> cell_x % 32) & 1 != 0, cells, 0.0).to(out.dtype)
            at = (repeat * BLOCKS + slot) * (BM * BN) + cell_y * BN + cell_x
            tl.store(O + at, cells, mask=stored)


@triton.jit
def nothing() -> None:
    """For an output with no block, whose call still needs something to time."""
