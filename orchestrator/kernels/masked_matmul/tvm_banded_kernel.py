"""A sparse, packed W times a dense I on Hopper.

A thread block stays, and works through its list of tiles of `cta_rows` x `cta_cols` outputs. One
warpgroup loads, and the others multiply. It gathers just the grains of I that a tile needs, or
has TMA load whole steps, which the two blocks of a cluster can share.

The product is transposed, since wgmma has 64 rows but as few columns as one likes. So I is its left
factor, and its right factor is a piece of W. A step has a bit for each piece.
"""

import dataclasses
import math
from dataclasses import dataclass

from orchestrator.kernels.common import cuda, mma, wgmma
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    allocate,
    below,
    break_loop,
    let,
    maximum,
    minimum,
    otherwise,
    popcount,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import (
    Pipeline,
    copy_async,
    fence_async_proxy,
    initialized,
)
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile, shared_memory
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.common.tma import TensorMap
from orchestrator.kernels.masked_matmul.tvm_pack_kernel import Packing
from orchestrator.kernels.masked_matmul.tvm_product import Sizes, Strided

_FIRST_STEP, _STEPS, _MATRIX, _LEFT, _GROUP = range(5)  # The last axis of the table of jobs.


@dataclass(frozen=True)
class Config:
    """The kernel's constants. A consumer has `reach` x 64 columns of one of `parts` of the rows."""

    sizes: Sizes
    i: Strided
    packing: Packing
    cta_rows: int
    cta_cols: int
    reach: int
    parts: int
    in_registers: int  # Whether I goes through registers, so that a step's pieces share one read.
    stages: int
    most_pieces: int  # Of one step.
    is_whole: bool  # Whether every step has all its pieces.
    run: int  # So many rows in a row are neighbours.
    cluster: int  # So many thread blocks share I, which TMA loads. With 0, the producer gathers it.

    @property
    def across(self) -> int:
        return self.cta_cols // 64 // self.reach

    @property
    def consumers(self) -> int:
        return self.across * self.parts

    @property
    def part_rows(self) -> int:
        return self.cta_rows // self.parts

    @property
    def piece_size(self) -> int:
        """Of a piece of W, in pieces of shared memory."""
        return self.packing.band * self.packing.grain // 8

    @property
    def chunk(self) -> int:
        """So many rows of 64 outputs leave a consumer at once."""
        return 32 if self.consumers <= 2 and self.part_rows * self.reach >= 64 else 16


def product(
    W: Buffer, I: Buffer, O: Buffer, jobs: Buffer, steps: Buffer, runs: Buffer, *, c: Config
) -> None:
    sides, i_map = (c.i.matrices, c.sizes.n, c.sizes.k), None
    if c.cluster:
        i_map = TensorMap(I, sides, (c.sizes.n * c.i.pitch, c.i.pitch), c.cta_cols // c.cluster)
    threads = cuda.launch(jobs.shape[1], 128 * (c.consumers + 1), 1, max(1, c.cluster))
    i_stages, outputs, w_stages, barriers = shared_memory(
        threads,
        c.stages * c.cta_cols * 8,
        c.consumers * c.chunk * 16,
        c.stages * c.most_pieces * c.piece_size,
        Pipeline.size(c.stages),
    )
    role = cuda.warpgroup(threads)
    next_job = allocate("int32", 4)
    for field in unroll(4):
        next_job[field] = jobs[0, threads.block, field]
    pipeline = Pipeline(threads, barriers, c.stages, 1 if i_map else 129, 4 * c.consumers)
    initialized(threads)
    stages = _Stages(c, pipeline, i_stages, w_stages)
    # Equal shares of the registers don't do for two consumers with 128 sums each.
    is_tight = c.consumers == 2 and c.part_rows * c.reach == 256
    with when(role == c.consumers):
        if is_tight:
            cuda.set_registers(72, more=False)
        with when(not i_map or threads.thread % 128 < 32):
            _produce(c, threads, stages, W, i_map or I, jobs, steps, next_job)
    with otherwise():
        if is_tight:
            cuda.set_registers(216, more=True)
        consumer = _Consumer(c, threads, role, stages, W.dtype)
        for j in serial(len(jobs) - 1, rolled=True):
            count = cuda.from_lane(jobs[j, threads.block, _STEPS], 0)
            with when(count == 0):
                break_loop()
            consumer.start_job(jobs, runs, j)
            consumer.multiply(count)
            consumer.store(O, outputs)
    pipeline.close()


@dataclass(frozen=True)
class _Stages:
    """The ring. `i` and `w` are the parts of the stage at which this thread is."""

    c: Config
    pipeline: Pipeline
    of_i: Region
    of_w: Region

    def i(self) -> Region:
        return self.of_i + self.pipeline.stage * (self.c.cta_cols * 8)

    def w(self) -> Region:
        return self.of_w + self.pipeline.stage * (self.c.most_pieces * self.c.piece_size)


def _produce(
    c: Config,
    threads: cuda.ThreadBlock,
    stages: _Stages,
    W: Buffer,
    I: Buffer | TensorMap,
    jobs: Buffer,
    steps: Buffer,
    next_job: Buffer,
) -> None:
    """A warp holds the records of eight steps, and reads the next eight long before it needs them.

    A record has the step's four fronts in k, its two words of bits, its first piece and how many.
    """
    pipeline, sizes = stages.pipeline, c.sizes
    lane, member = threads.thread % 32, threads.thread % 128
    w_pieces = W.in_pieces(8)
    ahead = allocate("int32", 2)
    job = allocate("int32", 4)

    def read_ahead(first: Value) -> None:
        first = let(first)
        for half in unroll(2):
            ahead[half] = steps[first + lane // 4, half * 4 + lane % 4]

    def load_w(matrix: Value, low: Value, high: Value, first: Value, count: Value) -> None:
        pipeline.write_note(0, low)
        pipeline.write_note(1, high)
        pipeline.expect(count * c.piece_size + c.cta_cols * 8 * bool(c.cluster))
        with when(count > 0):
            source = w_pieces.address((c.packing.first_piece(matrix, sizes) + first) * c.piece_size)
            pipeline.copy_bulk(stages.w().address(), source, count * c.piece_size)

    def share_i(i_map: TensorMap, front: Value) -> None:
        lines = c.cta_cols // c.cluster
        first = let(threads.block % c.cluster * lines)
        at = job[_MATRIX] % c.i.matrices, job[_LEFT] + first, maximum(front, 0)
        i_map.load(stages.i() + first * 8, at, pipeline.full, c.cluster)

    def gather_i(i_pieces: Buffer, top: Value, line: Value, front: Value) -> None:
        depth = let((front >> 3) + lane % 2)
        inside = below(depth, ceil_div(sizes.k, 8), may_pass=sizes.k % c.packing.grain)
        source = let(line + select(inside, depth, 0))
        tile = SwizzledTile(stages.i(), c.cta_cols)
        target = (tile.region + tile.place(member // 8, member % 8)).computed()
        for turn in unroll(c.cta_cols // 16):
            with when(below(top + turn * 16, sizes.n, may_pass=sizes.n % c.cta_cols)):
                address = i_pieces.address(source + turn.to("int64") * (2 * c.i.pitch))
                copy_async(target.address(turn * 128), address, inside)

    read_ahead(next_job[_FIRST_STEP])
    for j in serial(len(jobs) - 1, rolled=True):
        for field in unroll(4):
            job[field] = next_job[field]
            next_job[field] = jobs[j + 1, threads.block, field]
        matrix = let(job[_MATRIX].to("int64"))
        top = let(job[_LEFT] + member // 8)
        line = let((matrix % c.i.matrices * sizes.n + top) * (c.i.pitch // 8))
        for batch in serial((job[_STEPS] + 7) // 8, rolled=True):
            fronts = let(ahead[0])
            records = let(ahead[1])
            rest = let(job[_STEPS] - batch * 8)
            later = job[_FIRST_STEP] + batch * 8 + 8
            read_ahead(select(rest > 8, later, next_job[_FIRST_STEP]))
            for step in serial(minimum(rest, 8), rolled=True):
                front = cuda.from_lane(fronts, step * 4 + lane % 8 // 2)
                record = [cuda.from_lane(records, step * 4 + word) for word in range(4)]
                pipeline.await_empty()
                with when(member == 0):
                    load_w(matrix, *record)
                    if isinstance(I, TensorMap):
                        share_i(I, front)
                if isinstance(I, Buffer):
                    with when(front >= 0):
                        gather_i(I.in_pieces(8), top, line, front)
                    pipeline.arrive_after_copies()
                pipeline.advance()
    cuda.ptx("cp.async.wait_all")


class _Consumer:
    """A warpgroup that multiplies."""

    def __init__(
        self, c: Config, threads: cuda.ThreadBlock, role: Value, stages: _Stages, dtype: str
    ) -> None:
        self.c, self.block, self.role, self.dtype = c, threads.block, role, dtype
        self.stages, self.pipeline = stages, stages.pipeline
        self.lane, self.member = threads.thread % 32, threads.thread % 128
        self.slots = 64 // c.packing.grain  # The pieces of one band in a step.
        self.pieces = c.part_rows // c.packing.band * self.slots  # Of its part.
        self.acc = allocate("float32", c.reach * c.part_rows // 2)
        self.a = allocate("uint32", 16 * c.reach)
        self.w_piece = Variable("int32")  # Where the next one lies.
        self.run_starts = allocate("int32", ceil_div(c.part_rows // c.run, 32))  # One in each lane.
        self.part = let(role // c.across)
        self.left = let(role % c.across * (64 * c.reach))

    def start_job(self, jobs: Buffer, runs: Buffer, j: Value) -> None:
        count = self.c.part_rows // self.c.run
        for i in unroll(len(self.run_starts)):
            run = self.part * count + minimum(i * 32 + self.lane, count - 1)
            self.run_starts[i] = runs[jobs[j, self.block, _GROUP], run]
        self.col = let(jobs[j, self.block, _LEFT] + self.left + self.member % 8 * 8)
        self.matrix = let(jobs[j, self.block, _MATRIX])
        self.acc.fill(0)
        cuda.pin(self.acc)

    def multiply(self, steps: Value) -> None:
        c, pipeline = self.c, self.pipeline
        # ptxas ends a batch of wgmma at each branch, so only steps without one can overlap.
        overlaps = c.is_whole and not c.in_registers
        for step in serial(steps, rolled=True):
            pipeline.await_full()
            i_tile = SwizzledTile((self.stages.i() + self.left * 8).computed(), 64)
            bits = self._find_pieces()
            if c.in_registers:
                for s in unroll(4 * c.reach):
                    address = i_tile.fragment(self.member // 32 * 16, s, self.lane)
                    mma.load_fragment(self.a, s * 4, address)
            elif not c.cluster:
                fence_async_proxy()
            if c.is_whole:
                self._multiply_all(i_tile)
            else:
                self._multiply_kept(i_tile, bits)
            wgmma.wait(int(overlaps))
            with when(not overlaps or step > 0):
                pipeline.release(pipeline.previous if overlaps else pipeline.stage)
            pipeline.advance()
        if overlaps:
            wgmma.wait(0)
            pipeline.release(pipeline.previous)
        cuda.pin(self.acc)

    def store(self, O: Buffer, outputs: Region) -> None:
        """The sums are transposed in shared memory, so that eight threads store 128 bytes."""
        c, lane, member = self.c, self.lane, self.member
        for i in unroll(c.reach * c.part_rows // c.chunk):
            tile = SwizzledTile((outputs + (self.role * 2 + i % 2) * (c.chunk * 8)).computed(), 16)
            for r in unroll(c.chunk // 16):
                line, piece = lane // 16 * 8 + lane % 8, member // 32 * 2 + lane // 8 % 2
                address, first = tile.address(line, piece, r), i * (c.chunk // 2) + r * 8
                mma.store_fragment(
                    self.dtype, address, self.acc.__getitem__, first, transposed=True
                )
            cuda.sync_warpgroup(self.role + 1)
            for r in unroll(c.chunk // 16):
                top = i * c.chunk % c.part_rows + r * 16
                x = let(self.col + i * c.chunk // c.part_rows * 64)
                self._store_piece(O, top, x, tile, r)

    def _store_piece(self, O: Buffer, top: Value, x: Value, tile: SwizzledTile, r: Value) -> None:
        c, m, n = self.c, self.c.sizes.m, self.c.sizes.n
        y = let(top + self.member // 8)
        start = cuda.from_lane(self.run_starts[top // (32 * c.run)], y // c.run % 32)
        row = let(start + y % c.run)
        out = allocate("uint32x4", 1)
        out[0] = tile.piece(self.member // 8, self.member % 8, r)
        count = math.gcd(n, 8)  # The values of an aligned store.
        target = O.in_pieces(count)
        values = out.view(target.dtype, 8 // count)
        for e in unroll(8 // count):
            inside = below(row, m, m % c.run) & below(x + e * count, n, n % c.cta_cols)
            with when((start >= 0) & inside):
                line = (self.matrix.to("int64") * m + row) * (n // count)
                target[line + x // count + e] = values[e]

    def _find_pieces(self) -> list[Value]:
        """Point `w_piece` at this part's first piece, and return the words of its bits."""
        c, note, pieces, at = self.c, self.pipeline.note, self.pieces, self.w_piece
        at.set(self.stages.w().start)
        if c.is_whole:
            at.set(at + self.part * (pieces * c.piece_size))
            return []
        if c.parts == 1:
            return [cuda.from_lane(note(word), 0) for word in range(ceil_div(pieces, 32))]
        word = cuda.from_lane(note(self.part * pieces // 32), 0)
        bits = let(word >> (self.part * pieces % 32))
        at.set(at + popcount(word & ((1 << (self.part * pieces % 32)) - 1)) * c.piece_size)
        if c.parts * pieces > 32:
            earlier = popcount(cuda.from_lane(note(0), 0))
            at.set(at + self.part * pieces // 32 * earlier * c.piece_size)
        return [bits]

    def _multiply_all(self, i_tile: SwizzledTile) -> None:
        wgmma.fence()
        for piece in range(self.pieces):
            self._multiply_piece(i_tile, piece)
        wgmma.commit()

    def _multiply_kept(self, i_tile: SwizzledTile, bits: list[Value]) -> None:
        def any_of(first: int, count: int) -> Value:
            return (bits[first // 32] >> (first % 32)) & ((1 << count) - 1) != 0

        # A skipped piece costs a branch, so a band's four are first tested at once.
        together = 4 if self.slots == 4 else 1
        for first in range(0, self.pieces, together):
            with when(together == 1 or any_of(first, together)):
                for piece in range(first, first + together):
                    with when(any_of(piece, 1)):
                        wgmma.fence()
                        self._multiply_piece(i_tile, piece)
                        wgmma.commit()

    def _multiply_piece(self, i_tile: SwizzledTile, piece: int) -> None:
        c, band, squares = self.c, self.c.packing.band, self.c.packing.grain // 16
        w = dataclasses.replace(self.stages.of_w, start=self.w_piece)
        for i in range(squares):
            for panel in range(c.reach):
                square = panel * 4 + piece % self.slots * squares + i
                a = (
                    self.a.slice(4 * square, 4)
                    if c.in_registers
                    else wgmma.by_lines(i_tile, square)
                )
                b = wgmma.by_pieces(w + i * 2 * band, band)
                first = (panel * c.part_rows + piece // self.slots * band) // 2
                wgmma.multiply(self.dtype, self.acc.slice(first, band // 2), a, b)
        self.w_piece.set(self.w_piece + c.piece_size)
