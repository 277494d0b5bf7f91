"""The constants of the masked product's TVM kernels, and the tiles that most of them visit.

planning/tiles.py describes the tables.
"""

import math
from dataclasses import dataclass

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    let,
    load_if,
    minimum,
    select,
    unroll,
    when,
)
from orchestrator.kernels.common.space import ceil_div

Tables = dict[str, Buffer]


@dataclass(frozen=True)
class Strided:
    """How an operand lies. The batch may share one matrix, or one for each layout."""

    matrices: int
    pitch: int  # From one row to the next.


@dataclass(frozen=True)
class Sizes:
    """O has `repeats` x `layouts` matrices of m x n, in blocks of bm x bn."""

    m: int
    n: int
    k: int
    bm: int
    bn: int
    layouts: int
    repeats: int
    packed: bool  # Whether O holds its blocks one after the other.


@dataclass(frozen=True)
class Product:
    """A product over tiles of blocks."""

    sizes: Sizes
    w: Strided
    i: Strided
    bk: int  # The values of k in a block of a tile's list.
    blocks: int  # Of one repeat of a packed output.
    # On a GPU, a slot says from this bit on whether its block is whole, dropped or partly filled.
    flag_bit: int


class Tile:
    """Job `index` is a tile of one of the matrices that have its layout."""

    def __init__(self, product: Product, tables: Tables, index: Value) -> None:
        self.product, self.sizes, self.tables = product, product.sizes, tables
        count, self.height, self.width = tables["slots"].shape
        self.repeat = let((index // count).to("int64"))
        self.tile = let(index % count)
        layouts = self.sizes.layouts
        self.matrix = let(self.repeat * layouts + (self["layouts"] if layouts > 1 else 0))

    def __getitem__(self, table: str) -> Value:
        return self.tables[table][self.tile]

    def matrix_of(self, operand: Strided) -> Value:
        is_own = operand.matrices == self.sizes.repeats * self.sizes.layouts
        return self.matrix if is_own else self.matrix % operand.matrices

    def w_row(self, row: Value) -> Value:
        """Among those of all of W's matrices."""
        return self.matrix_of(self.product.w) * self.sizes.m + row

    def i_row(self, col: Value) -> Value:
        return self.matrix_of(self.product.i) * self.sizes.n + col

    def block_row(self, place: Int) -> Value:
        """Past the tile's end, any will do."""
        return self.tables["rows"][self.tile, minimum(place, self.height - 1)]

    def block_col(self, place: Int) -> Value:
        return self.tables["cols"][self.tile, minimum(place, self.width - 1)]

    def row(self, y: Value) -> Value:
        """The matrix's row at place y of the tile."""
        return self.block_row(y // self.sizes.bm) * self.sizes.bm + y % self.sizes.bm

    def col(self, x: Value) -> Value:
        return self.block_col(x // self.sizes.bn) * self.sizes.bn + x % self.sizes.bn

    def slot(self, block_y: Value, block_x: Value) -> Value:
        """A block's place in the packed output, or -1 for padding."""
        inside = (block_y < self.height) & (block_x < self.width)
        return load_if(inside, self.tables["slots"][self.tile, block_y, block_x], -1)


class GpuOutput:
    """Masks and stores a thread's eight neighbouring outputs, in the widest aligned pieces."""

    def __init__(self, O: Buffer, tile: Tile) -> None:
        self.tile, sizes = tile, tile.sizes
        most = 4 if O.dtype == "float32" else 8
        self.piece = math.gcd(sizes.bn, sizes.bn if sizes.packed else sizes.n, most)
        self.O = O.in_pieces(self.piece)
        self.out = allocate(O.dtype, 8)
        self.out_pieces = self.out.in_pieces(self.piece)

    def __setitem__(self, place: Value, value: Value) -> None:
        self.out[place] = value.to(self.out.dtype)

    def store(self, piece: Value, y: Value, x: Value, entry: Value | None = None) -> None:
        """At place (y, x) of the tile, whose entry in the table of slots may be known."""
        tile, sizes, product, count = self.tile, self.tile.sizes, self.tile.product, self.piece
        y, x, bm, bn = let(y), let(x), sizes.bm, sizes.bn
        entry = let(tile.slot(y // bm, x // bn) if entry is None else entry)
        slot = entry & (2**product.flag_bit - 1) if "kinds" in tile.tables else entry
        with when(entry >= 0):
            if "kinds" in tile.tables:
                self._mask(piece, y % bm, x % bn, entry, slot)
            if sizes.packed:
                block = (tile.repeat * product.blocks + slot) * (bm * bn // count)
                self.O[block + (y % bm * bn + x % bn) // count] = self.out_pieces[piece]
                return
            row = let(tile.row(y))
            col = let(tile.col(x))
            with when((row < sizes.m) & (col < sizes.n)):
                line = (tile.matrix * sizes.m + row) * (sizes.n // count)
                self.O[line + col // count] = self.out_pieces[piece]

    def _mask(self, piece: Value, y: Value, x: Value, entry: Value, slot: Value) -> None:
        kinds, bits = self.tile.tables["kinds"], self.tile.tables["bits"]
        dropped = 2**self.tile.product.flag_bit
        with when(entry >= dropped):
            word = bits[kinds[slot], y, x // 32] >> (x % 32)
            keep = let(load_if(entry >= 2 * dropped, word) if len(bits) > 2 else 0)
            apply_bits(self.out, keep, piece * self.piece, self.piece)


def apply_bits(values: Buffer, keep: Value, start: Int = 0, count: int = 0) -> None:
    """Of so many values, or of all, zero those whose bits aren't set."""
    for e in unroll(count or len(values)):
        values[start + e] = select((keep >> e) & 1 == 0, 0, values[start + e])


def launch_on_tiles(
    product: Product, tables: Tables, rows: int, cols: int, threads: int, min_blocks: int
) -> tuple[cuda.ThreadBlock, Tile, Value, Value]:
    """A thread block for each so many rows and columns of a tile, with their place in it."""
    (count, height, width), sizes = tables["slots"].shape, product.sizes
    bands, panels = ceil_div(height * sizes.bm, rows), ceil_div(width * sizes.bn, cols)
    own = cuda.launch(sizes.repeats * count * bands * panels, threads, min_blocks)
    tile = Tile(product, tables, own.block // (bands * panels))
    top = let(own.block // panels % bands * rows)
    left = let(own.block % panels * cols)
    return own, tile, top, left
