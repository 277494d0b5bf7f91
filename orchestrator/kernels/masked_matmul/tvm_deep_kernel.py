"""A deep product over tiles on tensor cores.

A thread block takes `cta_rows` x `cta_cols` outputs of a tile, and gathers `cta_depth` values of k
at a time into a ring of stages. The rows of I are dealt to four mma so that a thread ends up with
eight neighbouring columns: one 16-byte store.
"""

from dataclasses import dataclass

from orchestrator.kernels.common import cuda, mma
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    below,
    let,
    load_if,
    maximum,
    minimum,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import await_copies, commit_copies, copy_async
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile, shared_memory
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.masked_matmul.tvm_product import GpuOutput, Product, Tile, launch_on_tiles


@dataclass(frozen=True)
class Config:
    """The kernel's parameters."""

    cta_rows: int
    cta_cols: int
    cta_depth: int
    warp_rows: int
    warp_cols: int
    stages: int
    min_blocks: int
    mma_k: int
    asynchronous: int  # GPUs before sm_80 have no cp.async.

    @property
    def threads(self) -> int:
        return self.cta_rows // self.warp_rows * (self.cta_cols // self.warp_cols) * 32

    @property
    def stage_size(self) -> int:
        return (self.cta_rows + self.cta_cols) * self.cta_depth // 8


def product(W: Buffer, I: Buffer, O: Buffer, *, p: Product, c: Config, **tables: Buffer) -> None:
    own, tile, top, left = launch_on_tiles(
        p, tables, c.cta_rows, c.cta_cols, c.threads, c.min_blocks
    )
    (stages,) = shared_memory(own, c.stages * c.stage_size)
    thread, warps_across = own.thread, c.cta_cols // c.warp_cols
    warp_top = let(thread // (32 * warps_across) * c.warp_rows)
    warp_left = let(thread // 32 % warps_across * c.warp_cols)
    squares, groups = c.warp_rows // 16, c.warp_cols // 32  # A group is four mma wide.
    acc = allocate("float32", squares * groups * 16)

    def multiply(stage: SwizzledTile) -> None:
        a = allocate("uint32", squares * 4)
        b = allocate("uint32", 8)
        for s in unroll(c.cta_depth // 16):
            for i in unroll(squares):
                line = warp_top + i * 16 + thread % 16
                mma.load_fragment(a, i * 4, stage.address(line, s * 2 + thread // 16 % 2))
            for g in unroll(groups):
                for j in unroll(2):
                    first = c.cta_rows + warp_left + g * 32 + j * 16
                    line = first + thread // 16 % 2 * 8 + thread % 8
                    mma.load_fragment(b, j * 4, stage.address(line, s * 2 + thread // 8 % 2))
                for i in unroll(squares):
                    for j in unroll(4):
                        sums = (i * groups + g) * 16 + j * 4
                        mma.multiply(W.dtype, c.mma_k, (acc, sums), (a, i * 4), (b, j * 2))

    ring = _Ring(c, tile, stages, thread, W, I)
    ring.find_lines(top, left)
    ring.start()
    acc.fill(0)
    for step in serial(ring.steps, rolled=True):
        if c.asynchronous:
            await_copies(c.stages - 2)
        else:
            cuda.sync_block()
        ring.load_next(step)
        multiply(ring.stage(step))

    out = GpuOutput(O, tile)
    for r in unroll(2 * squares):
        for g in unroll(groups):
            for e in unroll(8):
                out[e] = acc[(r // 2 * groups + g) * 16 + e // 2 * 4 + r % 2 * 2 + e % 2]
            for piece in unroll(8 // out.piece):
                x = left + warp_left + g * 32 + thread % 4 * 8 + piece * out.piece
                out.store(piece, top + warp_top + r * 8 + thread % 32 // 4, x)


class _Ring:
    """Gathers W's lines and then I's into the stages, with zeros where there is nothing.

    The tile's list of k is read a step ahead, so that no copy waits for it.
    """

    def __init__(
        self, c: Config, tile: Tile, stages: Region, thread: Value, W: Buffer, I: Buffer
    ) -> None:
        self.c, self.tile, self.stages, self.thread = c, tile, stages, thread
        self.W = W.in_pieces(8)
        self.I = I.in_pieces(8)
        self.width, self.bk = c.cta_depth // 8, tile.product.bk
        self.piece = let(thread % self.width)
        self.is_listed = "ks" in tile.tables
        if self.is_listed:
            self.first_block = let(tile["starts"])
            self.blocks = let(tile["depths"])
            self.steps = let((self.blocks * self.bk + (c.cta_depth - 1)) // c.cta_depth)
        else:
            self.steps = let(ceil_div(tile.sizes.k, c.cta_depth))
        # Where this thread's lines start, or -1.
        self.w_lines = allocate("int64", ceil_div(c.cta_rows * self.width, c.threads))
        self.i_lines = allocate("int64", ceil_div(c.cta_cols * self.width, c.threads))
        self.ahead = allocate("int32", c.stages)

    def find_lines(self, top: Value, left: Value) -> None:
        tile, sizes, p = self.tile, self.tile.sizes, self.tile.product
        for turn in unroll(len(self.w_lines)):
            row = let(tile.row(top + self._line(turn)))
            exists = below(row, sizes.m, may_pass=sizes.m % sizes.bm)
            self.w_lines[turn] = select(exists, tile.w_row(row) * (p.w.pitch // 8), -1)
        for turn in unroll(len(self.i_lines)):
            x = let(self._line(turn))
            col = let(tile.col(left + x // 32 * 32 + x % 8 // 2 * 8 + x % 32 // 8 * 2 + x % 2))
            exists = below(col, sizes.n, may_pass=sizes.n % sizes.bn)
            self.i_lines[turn] = select(exists, tile.i_row(col) * (p.i.pitch // 8), -1)

    def stage(self, step: Value) -> SwizzledTile:
        region = (self.stages + step % self.c.stages * self.c.stage_size).computed()
        return SwizzledTile(region, self.c.cta_rows + self.c.cta_cols, self.width)

    def start(self) -> None:
        for step in unroll(self.c.stages):
            self.ahead[step] = self._look_up(step)
        for step in unroll(self.c.stages - 1):
            self._load(step, step)

    def load_next(self, step: Value) -> None:
        last = self.c.stages - 1
        self._load(step + last, last)
        self.ahead[last] = self._look_up(step + self.c.stages)

    def _line(self, turn: Value) -> Value:
        return turn * (self.c.threads // self.width) + self.thread // self.width

    def _look_up(self, step: Value) -> Int:
        if not self.is_listed:
            return 0
        entry = minimum((step * self.c.cta_depth + self.piece * 8) // self.bk, self.blocks - 1)
        return self.tile.tables["ks"][self.first_block + maximum(0, entry)]

    def _load(self, step: Value, looked_up: Int) -> None:
        c, sizes = self.c, self.tile.sizes
        with when(step < self.steps):
            depth = walked = let(step * c.cta_depth + self.piece * 8)
            if self.is_listed:
                depth = let(self.ahead[looked_up] * self.bk + walked % self.bk)
            in_list = not self.is_listed or walked < self.blocks * self.bk
            wanted = let((depth < sizes.k) & in_list)
            offset = let(select(wanted, depth // 8, 0))
            stage = self.stage(step)
            for operand, starts, first, count, is_ragged in (
                (self.W, self.w_lines, 0, c.cta_rows, sizes.m % sizes.bm),
                (self.I, self.i_lines, c.cta_rows, c.cta_cols, sizes.n % sizes.bn),
            ):
                for turn in unroll(len(starts)):
                    with when(self._line(turn) < count):
                        target = stage.region + stage.place(first + self._line(turn), self.piece)
                        exists = wanted & (not is_ragged or starts[turn] >= 0)
                        start = maximum(starts[turn], 0) if is_ragged else starts[turn]
                        self._copy(target.computed(), let(exists), operand, let(start + offset))
        if c.asynchronous:
            commit_copies()

    def _copy(self, target: Region, exists: Value, operand: Buffer, source: Value) -> None:
        if self.c.asynchronous:
            copy_async(target.address(), operand.address(source), exists)
        else:
            target[0] = load_if(exists, operand[source])
