"""A dense product on Hopper, whose factors may each have k first or last.

A thread block stays, and takes tile after tile. One thread loads both factors with TMA, 64 values
of k a step. Each consumer warpgroup multiplies 64 rows of the tile. The blocks of a cluster have
tiles above each other, so each loads a share of B for all of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.kernels.common import cuda, mma, wgmma
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    allocate,
    let,
    minimum,
    otherwise,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import Pipeline, fence_async_proxy, initialized
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile, shared_memory
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.common.tma import TensorMap, await_stores
from orchestrator.kernels.gemm.tvm_factors import Matrices

PANEL = 64 * 8  # The pieces of shared memory that 64 x 64 values take.
_GROUP_ROWS = 2048  # Tiles go down so many rows before they go across, so that L2 holds their A.


@dataclass(frozen=True)
class Config:
    """The kernel's constants."""

    a: Matrices
    b: Matrices
    matrices: int
    tile_rows: int
    tile_cols: int
    stages: int
    cluster: int
    clusters: int  # So many run at once.
    min_blocks: int

    @property
    def consumers(self) -> int:
        return self.tile_rows // 64

    @property
    def panels(self) -> int:
        return self.tile_cols // 64


def matmul(A: Buffer, B: Buffer, O: Buffer, *, c: Config) -> None:
    a_map = _map_of(A, c.a)
    b_map = _map_of(B, c.b)
    o_map = TensorMap.of_contiguous(O, c.a.lines, c.b.lines, lines=16)
    threads = cuda.launch(c.clusters * c.cluster, 128 * (c.consumers + 1), c.min_blocks, c.cluster)
    stage_size, steps = (c.consumers + c.panels) * PANEL, ceil_div(c.a.k, 64)
    stages, outputs, barriers = shared_memory(
        threads, c.stages * stage_size, 2 * c.consumers * PANEL, Pipeline.size(c.stages)
    )
    role = cuda.warpgroup(threads)
    rank = let(threads.block % c.cluster)
    pipeline = Pipeline(threads, barriers, c.stages, arrivals=1, warps=4 * c.consumers)
    initialized(threads)

    def load_step(matrix: Value, top: Value, left: Value, front: Value) -> None:
        stage = (stages + pipeline.stage * stage_size).computed()
        pipeline.expect(stage_size)
        for panel in range(c.consumers):
            at = _box(c.a, matrix, top + 64 * panel, front)
            a_map.load(stage + panel * PANEL, at, pipeline.full)
        for own in range(c.panels // c.cluster):
            shared = rank * (c.panels // c.cluster) + own
            at = _box(c.b, matrix, left + 64 * shared, front)
            b_map.load(stage + (c.consumers + shared) * PANEL, at, pipeline.full, c.cluster)

    def multiply_step(acc: Buffer, step: Value) -> None:
        stage = (stages + pipeline.stage * stage_size).computed()
        wgmma.fence()
        for square in range(4):
            a = _factor(c.a, stage + role * PANEL, square)
            b = _factor(c.b, stage + c.consumers * PANEL, square)
            wgmma.multiply(A.dtype, acc.slice(0, len(acc)), a, b, add=square > 0 or step > 0)
        wgmma.commit()

    def store_tile(acc: Buffer, matrix: Value, top: Value, left: Value) -> None:
        """Each warp stores its own 16 rows, a panel at a time, through two buffers in turn."""
        warp, lane = threads.thread // 32, threads.thread % 32
        for panel in unroll(c.panels):
            rows = SwizzledTile(outputs + (warp * 2 + panel % 2) * (PANEL // 4), 16)
            await_stores(pending=1 - c.panels % 2)  # An odd count uses a buffer twice in a row.
            cuda.sync_warp()
            for square in unroll(4):
                address = rows.fragment(0, square, lane)
                mma.store_fragment(O.dtype, address, acc.__getitem__, panel * 32 + square * 8)
            fence_async_proxy()
            cuda.sync_warp()
            with when(lane == 0):
                o_map.store(rows.region, (matrix, top + warp * 16, left + panel * 64))

    is_tight = c.consumers == 2 and c.tile_cols == 256  # Equal shares of the registers won't do.
    with when(role == c.consumers):
        if is_tight:
            cuda.set_registers(40, more=False)
        with when(threads.thread % 128 == 0):
            for tile in _tiles(c, threads.block, rank):
                for step in serial(steps, rolled=True):
                    pipeline.await_empty()
                    load_step(*tile, front=step * 64)
                    pipeline.advance()
    with otherwise():
        if is_tight:
            cuda.set_registers(232, more=True)
        acc = allocate("float32", c.tile_cols // 2)
        for tile in _tiles(c, threads.block, rank):
            for step in serial(steps, rolled=True):
                pipeline.await_full()
                multiply_step(acc, step)
                wgmma.wait(pending=1)
                with when(step > 0):
                    pipeline.release(pipeline.previous)
                pipeline.advance()
            wgmma.wait(0, acc)
            pipeline.release(pipeline.previous)
            store_tile(acc, *tile)
        await_stores(pending=0)
    pipeline.close()


def _tiles(c: Config, block: Value, rank: Value) -> Iterator[tuple[Value, Value, Value]]:
    """The matrix, first row and first column of each of a thread block's tiles."""
    rows, first = c.tile_rows * c.cluster, block // c.cluster
    down, across = ceil_div(c.a.lines, rows), ceil_div(c.b.lines, c.tile_cols)
    group = min(down, _GROUP_ROWS // rows)
    turns = (c.matrices * down * across + c.clusters - 1 - first) // c.clusters
    for turn in serial(turns, rolled=True):
        index = let(turn * c.clusters + first)
        matrix = let(index // (down * across))
        group_top = let(index % (down * across) // (group * across) * group)
        within = let(index % (down * across) % (group * across))
        height = let(minimum(group, down - group_top) if down % group else group)
        top = let((group_top + within % height) * rows + rank * c.tile_rows)
        left = let(within // height * c.tile_cols)
        yield matrix, top, left


def _map_of(operand: Buffer, factor: Matrices) -> TensorMap:
    sides = (factor.lines, factor.k) if factor.k_is_last else (factor.k, factor.lines)
    return TensorMap.of_contiguous(operand, *sides, lines=64)


def _box(factor: Matrices, matrix: Value, line: Value, front: Value) -> tuple[Value, Value, Value]:
    return (matrix, line, front) if factor.k_is_last else (matrix, front, line)


def _factor(factor: Matrices, start: Region, square: int) -> wgmma.Factor:
    describe = wgmma.by_lines if factor.k_is_last else wgmma.by_columns
    return describe(SwizzledTile(start, 64), square)
