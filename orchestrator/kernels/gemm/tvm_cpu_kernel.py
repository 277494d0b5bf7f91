"""A blocked product on a CPU's register tiles, for matmul and convolution.

The left factor is packed once, in bands of a register tile's rows. A band stays in L1 while it
meets a block of the right factor from L2, which is `depth` deep and `block_tiles` tiles wide.
"""

from dataclasses import dataclass

from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    let,
    load_if,
    minimum,
    otherwise,
    parallel,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.common.vectors import RegisterTile, TileShape, span
from orchestrator.kernels.gemm.tvm_factors import Factor, Matrices


@dataclass(frozen=True)
class Config:
    """The kernel's constants."""

    left: Matrices
    right: Factor
    matrices: int
    tile: TileShape
    depth: int
    block_tiles: int
    parts: int  # So many jobs share the bands for one block's columns.


def matmul(A: Buffer, B: Buffer, O: Buffer, *, c: Config) -> None:
    m, n, k, tile = c.left.lines, c.right.lines, c.left.k, c.tile
    bands, tiles = ceil_div(m, tile.rows), ceil_div(n, tile.width)
    blocks, part_bands = ceil_div(tiles, c.block_tiles), ceil_div(bands, c.parts)
    packed_a = _packed_left(c, A)
    for job in parallel(c.matrices * blocks * c.parts):
        matrix = let((job // (blocks * c.parts)).to("int64"))
        a_matrix = let(matrix % len(packed_a))
        first_tile = let(job // c.parts % blocks * c.block_tiles)
        count = let(minimum(c.block_tiles, tiles - first_tile))
        first_band = let(job % c.parts * part_bands)
        packed_b = allocate("float32", c.block_tiles, c.depth, tile.width)
        for step in serial(ceil_div(k, c.depth)):
            front = let(step * c.depth)
            depth = let(minimum(c.depth, k - front) if k % c.depth else c.depth)
            _pack_right(c, B, packed_b, matrix, first_tile, count, front, depth)
            for offset in serial(minimum(part_bands, bands - first_band)):
                band = let(first_band + offset)
                for t in serial(count):
                    acc = RegisterTile(tile)
                    for kk in serial(depth):
                        a = (packed_a[a_matrix, band, front + kk, r] for r in range(tile.rows))
                        acc.add_product(a, lambda v: packed_b[t, kk, tile.strip(v)])
                    _store(c, O, acc, matrix, band * tile.rows, (first_tile + t) * tile.width, step)


def conv2d(X: Buffer, W: Buffer, O: Buffer, *, c: Config) -> None:
    matmul(W, X, O, c=c)


def _packed_left(c: Config, A: Buffer) -> Buffer:
    m, k, rows = c.left.lines, c.left.k, c.tile.rows
    bands = ceil_div(m, rows)
    packed_a = allocate("float32", len(A) // (m * k), bands, k, rows)
    for job in parallel(len(packed_a) * bands):
        matrix = let((job // bands).to("int64"))
        for kk in serial(k):
            for r in unroll(rows):
                row = minimum(job % bands * rows + r, m - 1)
                packed_a[matrix, job % bands, kk, r] = c.left.element(A, matrix, row, kk)
    return packed_a


def _pack_right(
    c: Config,
    B: Buffer,
    packed: Buffer,
    matrix: Value,
    first_tile: Value,
    count: Value,
    front: Value,
    depth: Value,
) -> None:
    right, strips, lanes, width = c.right, c.tile.strips, c.tile.lanes, c.tile.width

    def element(col: Value, kk: Value) -> Value:
        return right.element(B, matrix, minimum(col, right.lines - 1), front + kk)

    if right.k_is_last:
        for t in serial(count):
            for kk in serial(depth):
                for x in unroll(width):
                    packed[t, kk, x] = element((first_tile + t) * width + x, kk)
        return
    for kk in serial(depth):
        for strip in serial(count * strips):
            col = let(first_tile * width + strip * lanes)
            left = let(strip % strips * lanes)
            with when(right.is_run(col, front + kk, lanes)):
                run = right.run(B, matrix, col, front + kk, lanes)
                packed[strip // strips, kk, span(left, lanes)] = run
            with otherwise():
                for x in serial(lanes):
                    packed[strip // strips, kk, left + x] = element(col + x, kk)


def _store(
    c: Config, O: Buffer, acc: RegisterTile, matrix: Value, top: Value, left: Value, step: Value
) -> None:
    """The first step along k stores its sums, and the later ones add theirs."""
    m, n, tile = c.left.lines, c.right.lines, c.tile
    corner = let((matrix * m + top) * n + left)
    is_ragged = m % tile.rows or n % tile.width

    def place(r: int, v: int) -> Int:
        return span(corner + (r * n + v * tile.lanes), tile.lanes)

    with when((top + tile.rows <= m) & (left + tile.width <= n) if is_ragged else True):
        with when(step == 0):
            for r, v in acc:
                O[place(r, v)] = acc[r, v]
        with otherwise():
            for r, v in acc:
                O[place(r, v)] = acc[r, v] + O[place(r, v)]
    if not is_ragged:
        return
    with otherwise():
        edge = allocate("float32", tile.rows, tile.width)
        for r, v in acc:
            edge[r, tile.strip(v)] = acc[r, v]
        for y in serial(minimum(tile.rows, m - top)):
            for x in serial(minimum(tile.width, n - left)):
                at = let(corner + y.to("int64") * n + x)
                O[at] = edge[y, x] + load_if(step > 0, O[at])
