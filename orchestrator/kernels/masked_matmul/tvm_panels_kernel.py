"""A sparse, packed W times a dense I on a CPU's register tiles.

A job transposes a panel of I, which then stays in the core's cache while W streams past.
"""

from dataclasses import dataclass

from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    allocate,
    let,
    load_if,
    maximum,
    minimum,
    parallel,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.common.vectors import (
    RegisterTile,
    TileShape,
    prefetch,
    span,
    store_lanes,
    transposed,
)
from orchestrator.kernels.masked_matmul.tvm_pack_kernel import Packing
from orchestrator.kernels.masked_matmul.tvm_product import Sizes, Strided

_MATRIX, _LEFT, _FIRST_GROUP, _END_GROUP = range(4)  # The columns of the table of jobs.


@dataclass(frozen=True)
class Ahead:
    """The shares of the next job's I and of this tile's O that each piece of W prefetches."""

    i_vectors: int
    o_rows: int


@dataclass(frozen=True)
class Config:
    """The kernel's constants."""

    sizes: Sizes
    i: Strided
    packing: Packing
    tile: TileShape
    panel_tiles: int  # A panel is so many register tiles wide.
    ahead: Ahead | None


def product(
    W: Buffer,
    I: Buffer,
    O: Buffer,
    jobs: Buffer,
    shares: Buffer,
    lines: Buffer,
    starts: Buffer,
    fronts: Buffer,
    *,
    c: Config,
) -> None:
    depth = ceil_div(c.sizes.k, c.packing.grain) * c.packing.grain
    for thread in parallel(len(shares) - 1):
        panel = allocate("float32", c.panel_tiles, depth, c.tile.width)
        for index in serial(shares[thread], shares[thread + 1]):
            job = _Job(c, jobs, index, panel)
            job.load_panel(I)
            first_copy = let(c.packing.first_piece(job.matrix, c.sizes))
            ahead = c.ahead and _Prefetcher(c.ahead, job, shares[thread + 1] - 1, starts)
            for group in serial(jobs[index, _FIRST_GROUP], jobs[index, _END_GROUP]):
                for t in serial(job.tiles):
                    col = let(job.left + t * c.tile.width)
                    acc = RegisterTile(c.tile)
                    for piece in serial(starts[group], starts[group + 1]):
                        front = let(fronts[piece])
                        if ahead:
                            ahead.next_panel(I, piece, t)
                            ahead.outputs(O, lines, group, piece, col)
                            next_front = let(fronts[minimum(piece + 1, c.packing.count - 1)])
                        for step in serial(c.packing.grain):
                            weights = (first_copy + piece) * c.packing.grain + step
                            if ahead:
                                ahead.factors(W, weights, t, next_front + step)
                            job.multiply(acc, W, weights, t, front + step)
                    job.store(O, acc, lines, group, col)


class _Job:
    """Some groups of W's rows, times a panel of I that is `tiles` register tiles wide."""

    def __init__(self, c: Config, jobs: Buffer, index: Value, panel: Buffer) -> None:
        self.c, self.jobs, self.index, self.panel = c, jobs, index, panel
        self.matrix = let(jobs[index, _MATRIX].to("int64"))
        self.left = let(jobs[index, _LEFT])
        rest = (c.sizes.n + c.tile.width - 1 - self.left) // c.tile.width
        self.tiles = let(minimum(c.panel_tiles, rest))

    def load_panel(self, I: Buffer) -> None:
        c, panel = self.c, self.panel
        n, k, lanes, strips, pitch = c.sizes.n, c.sizes.k, c.tile.lanes, c.tile.strips, c.i.pitch
        first_row = let(self.matrix % c.i.matrices * n)
        for strip in serial(self.tiles * strips):
            first = let(self.left + strip * lanes)
            t = let(strip // strips)
            x = let(strip % strips * lanes)
            cols = [first + i for i in range(lanes)]
            cols = [minimum(col, n - 1) for col in cols] if n % c.tile.width else cols
            for square in serial(k // lanes):
                rows = (I[span((first_row + col) * pitch + square * lanes, lanes)] for col in cols)
                for i, column in enumerate(transposed(rows)):
                    panel[t, square * lanes + i, span(x, lanes)] = column
            for kk in serial(k // lanes * lanes, panel.shape[1]):
                for lane in serial(lanes):
                    value = I[(first_row + minimum(first + lane, n - 1)) * pitch + kk]
                    panel[t, kk, x + lane] = load_if(kk < k, value)

    def multiply(self, acc: RegisterTile, W: Buffer, weights: Value, t: Value, kk: Value) -> None:
        tile = self.c.tile
        inputs = [let(self.panel[t, kk, tile.strip(v)]) for v in range(tile.strips)]
        acc.add_product((W[weights * tile.rows + r] for r in range(tile.rows)), inputs.__getitem__)

    def store(self, O: Buffer, acc: RegisterTile, lines: Buffer, group: Value, col: Value) -> None:
        sizes, tile, lanes = self.c.sizes, self.c.tile, self.c.tile.lanes
        for r in range(tile.rows):
            with when(lines[group, r] >= 0):
                at = let((self.matrix * sizes.m + lines[group, r]) * sizes.n + col)
                if sizes.n % tile.width:
                    with when(col + tile.width > sizes.n):
                        for v in unroll(tile.strips):
                            inside = span(col + v * lanes, lanes) < sizes.n
                            store_lanes(O, at + v * lanes, acc[r, v], inside)
                with when(sizes.n % tile.width == 0 or col + tile.width <= sizes.n):
                    for v in unroll(tile.strips):
                        O[span(at + v * lanes, lanes)] = acc[r, v]


class _Prefetcher:
    """Spreads the prefetches of a job between its FMAs."""

    def __init__(self, shares: Ahead, job: _Job, last_job: Value, starts: Buffer) -> None:
        self.shares, self.job, self.starts, self.c, jobs = shares, job, starts, job.c, job.jobs
        next_job = let(minimum(job.index + 1, last_job))
        matrix = jobs[next_job, _MATRIX].to("int64") % self.c.i.matrices
        self.next_start = let((matrix * self.c.sizes.n + jobs[next_job, _LEFT]) * self.c.i.pitch)
        self.first_piece = let(starts[jobs[job.index, _FIRST_GROUP]])

    def next_panel(self, I: Buffer, piece: Value, t: Value) -> None:
        c, vectors = self.c, self.shares.i_vectors
        turn = (piece - self.first_piece).to("int64") * self.job.tiles + t
        fetched = let(turn * (vectors * c.tile.lanes))
        with when(fetched < c.panel_tiles * c.tile.width * c.i.pitch):
            for v in unroll(vectors):
                prefetch(I.address(self.next_start + fetched + v * c.tile.lanes), cache=2)

    def outputs(self, O: Buffer, lines: Buffer, group: Value, piece: Value, col: Value) -> None:
        sizes, tile = self.c.sizes, self.c.tile
        for r in unroll(self.shares.o_rows):
            y = let((piece - self.starts[group]) * self.shares.o_rows + r)
            with when(y < tile.rows):
                at = let((self.job.matrix * sizes.m + maximum(lines[group, y], 0)) * sizes.n + col)
                for v in unroll(tile.strips):
                    prefetch(O.address(at + v * tile.lanes), cache=1)

    def factors(self, W: Buffer, weights: Value, t: Value, kk: Value) -> None:
        tile = self.c.tile
        prefetch(W.address((weights + 16) * tile.rows), cache=1)
        for v in unroll(tile.strips):
            prefetch(self.job.panel.address(t, kk, v * tile.lanes), cache=1)
