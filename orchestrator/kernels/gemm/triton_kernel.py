"""A dense batched product. A_T and B_T say which operands are stored transposed."""

import triton
import triton.language as tl


@triton.jit
def _corner(
    tile: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Tiles go down GROUP rows before they go across, so those that run at once share operands."""
    down, across = tl.cdiv(M, ROWS), tl.cdiv(N, COLS)
    place = tile % (down * across)
    first = place // (GROUP * across) * GROUP
    height = tl.minimum(GROUP, down - first)
    within = place % (GROUP * across)
    return tile // (down * across), (first + within % height) * ROWS, within // height * COLS


@triton.jit
def matmul(
    A: tl.tensor,
    B: tl.tensor,
    O: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    matrix, top, left = _corner(tl.program_id(0), M, N, ROWS, COLS, GROUP)
    matrix = matrix.to(tl.int64)
    rows = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    cols = (left + tl.arange(0, COLS)).to(tl.int64)[None, :]
    ks = tl.arange(0, DEPTH).to(tl.int64)
    a = A + matrix * M * K + (ks[None, :] * M + rows if A_T else rows * K + ks[None, :])
    b = B + matrix * K * N + (cols * K + ks[:, None] if B_T else ks[:, None] * N + cols)
    has_row, has_col = (rows < M) | (M % ROWS == 0), (cols < N) | (N % COLS == 0)
    acc = tl.zeros((ROWS, COLS), tl.float32)
    for front in range(0, K, DEPTH):
        has_k = (ks < K - front) | (K % DEPTH == 0)
        x, y = tl.load(a, has_row & has_k[None, :], 0.0), tl.load(b, has_k[:, None] & has_col, 0.0)
        acc = tl.dot(x, y, acc, input_precision="ieee")
        a += DEPTH * M if A_T else DEPTH
        b += DEPTH if B_T else DEPTH * N
    tl.store(O + (matrix * M + rows) * N + cols, acc, has_row & has_col)


@triton.jit
def _described(
    pointer: tl.tensor,
    MATRICES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    return tl.make_tensor_descriptor(
        pointer, [MATRICES, HEIGHT, WIDTH], [HEIGHT * WIDTH, WIDTH, 1], [1, ROWS, COLS]
    )


@triton.jit
def _factor(
    descriptor: tl.tensor,
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        return descriptor.load([matrix, left, top]).reshape(COLS, ROWS).T
    else:
        return descriptor.load([matrix, top, left]).reshape(ROWS, COLS)


@triton.jit
def matmul_bulk(
    A: tl.tensor,
    B: tl.tensor,
    O: tl.tensor,
    MATRICES: tl.constexpr,
    PROGRAMS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The copy engine moves the tiles, and pads them. Programs stay, and take tile after tile."""
    if A_T:
        a = _described(A, MATRICES, K, M, DEPTH, ROWS)
    else:
        a = _described(A, MATRICES, M, K, ROWS, DEPTH)
    if B_T:
        b = _described(B, MATRICES, N, K, COLS, DEPTH)
    else:
        b = _described(B, MATRICES, K, N, DEPTH, COLS)
    out = _described(O, MATRICES, M, N, ROWS, COLS // 2)
    tiles = MATRICES * tl.cdiv(M, ROWS) * tl.cdiv(N, COLS)
    # With a counter of their own, the stores don't keep the next tile's loads from starting.
    stored = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        matrix, top, left = _corner(tile, M, N, ROWS, COLS, GROUP)
        acc = tl.zeros((ROWS, COLS), tl.float32)
        for step in range(tl.cdiv(K, DEPTH)):
            x = _factor(a, matrix, top, step * DEPTH, ROWS, DEPTH, A_T)
            y = _factor(b, matrix, step * DEPTH, left, DEPTH, COLS, B_T)
            acc = tl.dot(x, y, acc, input_precision="ieee")
        stored += PROGRAMS
        matrix, top, left = _corner(stored, M, N, ROWS, COLS, GROUP)
        # In two halves, which leaves shared memory for another stage.
        first, second = (
            acc.to(O.dtype.element_ty).reshape(ROWS, 2, COLS // 2).permute(0, 2, 1).split()
        )
        out.store([matrix, top, left], first.reshape(1, ROWS, COLS // 2))
        out.store([matrix, top, left + COLS // 2], second.reshape(1, ROWS, COLS // 2))
