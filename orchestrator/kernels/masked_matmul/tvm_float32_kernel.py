"""A product over tiles on a GPU in float32, without TF32.

A thread block takes `cta_rows` x `cta_cols` outputs of a tile, through shared memory 32 values of k
at a time. A thread keeps `thread_rows` x 4 of them in registers.
"""

import math

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import Buffer, Value, allocate, let, load_if, serial, unroll
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.common.vectors import span
from orchestrator.kernels.masked_matmul.tvm_product import GpuOutput, Product, launch_on_tiles


def product(
    W: Buffer,
    I: Buffer,
    O: Buffer,
    *,
    p: Product,
    cta_rows: int,
    cta_cols: int,
    thread_rows: int,
    **tables: Buffer,
) -> None:
    sizes, is_listed = p.sizes, "ks" in tables
    across, down = cta_cols // 4, cta_rows // thread_rows
    threads = across * down
    load = math.gcd(sizes.k, p.bk if is_listed else 4, 4)  # Values at once.
    per_row = 32 // load
    # Left to itself, ptxas spills registers to fit in one more block.
    min_blocks = min(512 // threads, 4)
    own, tile, top, left = launch_on_tiles(p, tables, cta_rows, cta_cols, threads, min_blocks)
    thread = own.thread
    # 36 floats a row put the 16-byte reads of neighbouring rows in different banks.
    w_shared = allocate("float32", cta_rows, 36, scope="shared")
    i_shared = allocate("float32", cta_cols, 36, scope="shared")
    acc = allocate("float32", thread_rows * 4)
    offset = let(thread % per_row * load)

    def depth_of(chunk: Value) -> Value:
        if not is_listed:
            return let(chunk * 32 + offset)
        entry = let((chunk * 32 + offset) // p.bk)
        depth = tables["ks"][tile["starts"] + entry] * p.bk + (chunk * 32 + offset) % p.bk
        return let(load_if(entry < tile["depths"], depth, sizes.k))

    def load_tiles(depth: Value) -> None:
        for turn in unroll(cta_rows * per_row // threads):
            line = let(turn * (threads // per_row) + thread // per_row)
            row = let(tile.row(top + line))
            values = W[span(tile.w_row(row) * p.w.pitch + depth, load)]
            exists = (row < sizes.m) & (depth < sizes.k)
            w_shared[line, span(offset, load)] = load_if(exists, values)
        for turn in unroll(cta_cols * per_row // threads):
            line = let(turn * (threads // per_row) + thread // per_row)
            col = let(tile.col(left + line))
            values = I[span(tile.i_row(col) * p.i.pitch + depth, load)]
            exists = (col < sizes.n) & (depth < sizes.k)
            # Stored so that neighbouring threads, four columns apart, read neighbouring rows.
            i_shared[line % 4 * across + line // 4, span(offset, load)] = load_if(exists, values)

    def multiply() -> None:
        a = allocate("float32", thread_rows, 4)
        b = allocate("float32", 4, 4)
        for step in unroll(8):
            for r in unroll(thread_rows):
                a[r, span(0, 4)] = w_shared[r * down + thread // across, span(step * 4, 4)]
            for j in unroll(4):
                b[j, span(0, 4)] = i_shared[j * across + thread % across, span(step * 4, 4)]
            for e in unroll(4):
                for r in unroll(thread_rows):
                    for j in unroll(4):
                        acc[r * 4 + j] = a[r, e] * b[j, e] + acc[r * 4 + j]

    acc.fill(0)
    chunks = (tile["depths"] * p.bk + 31) // 32 if is_listed else ceil_div(sizes.k, 32)
    for chunk in serial(chunks, rolled=True):
        load_tiles(depth_of(chunk))
        cuda.sync_block()
        multiply()
        cuda.sync_block()

    out = GpuOutput(O, tile)
    for r in unroll(thread_rows):
        for j in unroll(4):
            out[j] = acc[r * 4 + j]
        for piece in unroll(4 // out.piece):
            x = left + thread % across * 4 + piece * out.piece
            out.store(piece, top + r * down + thread // across, x)
