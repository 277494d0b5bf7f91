"""A product over tiles on a CPU's register tiles.

A strip is one vector of output columns, and a band is the rows of one register tile.
"""

from collections.abc import Iterator

from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    allocate,
    below,
    let,
    load_if,
    minimum,
    parallel,
    select,
    serial,
    when,
)
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.common.vectors import (
    RegisterTile,
    TileShape,
    span,
    splat,
    store_lanes,
    transposed,
)
from orchestrator.kernels.masked_matmul.tvm_product import Product, Tile


def product(
    W: Buffer, I: Buffer, O: Buffer, *, p: Product, tile: TileShape, **tables: Buffer
) -> None:
    panel = _transposed_i(I, p, tile.lanes)
    for job in parallel(p.sizes.repeats * len(tables["slots"])):
        own = Tile(p, tables, job)
        strips = let(own["widths"] * ceil_div(p.sizes.bn, tile.lanes))
        # Full register tiles first, then what is left of the tile one strip at a time.
        for group in serial(strips // tile.strips):
            _Columns(own, tile, let(group * tile.strips)).compute(W, panel, O)
        for rest in serial(strips % tile.strips) if tile.strips > 1 else ():
            _Columns(own, tile.resized(strips=1), let(strips - 1 - rest)).compute(W, panel, O)


def _transposed_i(I: Buffer, p: Product, lanes: int) -> Buffer:
    """Strip by strip, so that a step along k is one vector load."""
    n, k, bn = p.sizes.n, p.sizes.k, p.sizes.bn
    per_block = ceil_div(bn, lanes)
    strips, squares = ceil_div(n, bn) * per_block, k // lanes if lanes > 1 else 0
    panel = allocate("float32", p.i.matrices, strips, k, lanes)
    for job in parallel(p.i.matrices * strips):
        matrix = let((job // strips).to("int64"))
        strip = let(job % strips)
        first = let(strip // per_block * bn + strip % per_block * lanes)
        for square in serial(squares):

            def vector(row: Value) -> Value:
                return I[span((matrix * n + row) * p.i.pitch + square * lanes, lanes)]

            def padded(row: Value) -> Value:
                return select(row < n, vector(minimum(row, n - 1)), 0)

            rows = map(
                padded if bn % lanes or n % bn else vector, (first + i for i in range(lanes))
            )
            for i, column in enumerate(transposed(rows)):
                panel[matrix, strip, square * lanes + i, span(0, lanes)] = column
        for kk in serial(squares * lanes, k):
            for lane in serial(lanes):
                value = I[(matrix * n + first + lane) * p.i.pitch + kk]
                panel[matrix, strip, kk, lane] = load_if(first + lane < n, value)
    return panel


class _Columns:
    """The strips of one register tile's width, which all bands of the tile meet in turn."""

    def __init__(self, own: Tile, tile: TileShape, first: Value) -> None:
        self.own, self.tile, self.sizes = own, tile, own.sizes
        self.per_block = per_block = ceil_div(own.sizes.bn, tile.lanes)
        self.in_one_block = own.sizes.bm % tile.rows == 0  # Whether each band is.
        self.places: list[Value] = []  # Of each strip's block in the tile.
        self.lefts: list[Value] = []  # Of the strip in its block.
        self.strips: list[Value] = []  # In the panel.
        for v in range(tile.strips):
            place = let((first + v) // per_block)
            left = let((first + v) % per_block * tile.lanes)
            strip = let(own.tables["cols"][own.tile, place] * per_block + (first + v) % per_block)
            self.places.append(place)
            self.lefts.append(left)
            self.strips.append(strip)

    def compute(self, W: Buffer, panel: Buffer, O: Buffer) -> None:
        own, tile = self.own, self.tile
        matrix, lanes = own.matrix_of(own.product.i), span(0, tile.lanes)
        for band in serial(ceil_div(own.height * self.sizes.bm, tile.rows)):
            top = let(band * tile.rows)
            rows, starts = self._rows(top)
            acc = RegisterTile(tile)
            for kk in self._depths():
                weights = (W[start + kk] for start in starts)
                acc.add_product(weights, lambda v: panel[matrix, self.strips[v], kk, lanes])
            for v in range(tile.strips):
                self._store(O, acc, v, top, rows)

    def _rows(self, top: Value) -> tuple[list[Value], list[Value]]:
        """A band's rows in the matrix, and where they start in W."""
        own, m, pitch = self.own, self.sizes.m, self.own.product.w.pitch
        rows, starts = list[Value](), list[Value]()
        for r in range(self.tile.rows):
            follows = r > 0 and self.in_one_block
            row = let(rows[0] + r if follows else own.row(top + r))
            if follows and m % self.sizes.bm == 0:
                start = let(starts[0] + r * pitch)
            else:
                start = let(own.w_row(minimum(row, m - 1)) * pitch)
            rows.append(row)
            starts.append(start)
        return rows, starts

    def _depths(self) -> Iterator[Value]:
        """The values of k that the tile visits."""
        own, k, bk = self.own, self.sizes.k, self.own.product.bk
        if "ks" not in own.tables:
            yield from serial(k)
            return
        for entry in serial(own["depths"]):
            front = let(own.tables["ks"][own["starts"] + entry] * bk)
            for step in serial(minimum(bk, k - front) if k % bk else bk):
                yield let(front + step)

    def _store(self, O: Buffer, acc: RegisterTile, v: int, top: Value, rows: list[Value]) -> None:
        own, sizes, bm, lanes = self.own, self.sizes, self.sizes.bm, self.tile.lanes
        slots, left = own.tables["slots"], self.lefts[v]
        for r, row in enumerate(rows):
            y = top % bm + r if self.in_one_block else (top + r) % bm
            if not self.in_one_block:
                entry = slots[own.tile, (top + r) // bm, self.places[v]]
                slot = let(load_if(top + r < own.height * bm, entry, -1))
            elif r == 0:
                slot = let(slots[own.tile, top // bm, self.places[v]])
            exists = below(row, sizes.m, may_pass=sizes.m % bm)
            with when((slot >= 0) & (sizes.packed or exists)):
                if "kinds" in own.tables:
                    acc[r, v] = self._masked(acc[r, v], slot, y, left)
                if sizes.packed:
                    if exists is not True:
                        acc[r, v] = select(exists, acc[r, v], 0)
                    at = let(((own.repeat * own.product.blocks + slot) * bm + y) * sizes.bn + left)
                    room = let(sizes.bn - left)
                else:
                    col = let(self.strips[v] // self.per_block * sizes.bn + left)
                    at = let((own.matrix * sizes.m + row) * sizes.n + col)
                    room = let(minimum(sizes.bn - left, sizes.n - col))
                whole_blocks = sizes.packed or sizes.n % sizes.bn == 0
                if lanes == 1 or (whole_blocks and sizes.bn % lanes == 0):
                    with when(whole_blocks or room > 0):
                        O[span(at, lanes)] = acc[r, v]
                else:
                    store_lanes(O, at, acc[r, v], span(0, lanes) < splat(room, lanes))

    def _masked(self, sums: Value, slot: Value, y: Value, left: Value) -> Value:
        kinds, bits = self.own.tables["kinds"], self.own.tables["bits"]
        keep = let(bits[kinds[slot], y, left // 32] >> (left % 32))
        # Each lane's bit, spread over the whole lane.
        kept = let((splat(keep, sums.lanes) << (31 - span(0, sums.lanes))) >> 31)
        return (sums.bits_as("int32") & kept).bits_as("float32")
