"""Sums the boxes' products into each block of the output, and masks it.

planning/copies.py describes the tables.
"""

import math

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    allocate,
    let,
    parallel,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.space import ceil_div
from orchestrator.kernels.masked_matmul.tvm_product import Sizes, apply_bits


def combine(products: Buffer, O: Buffer, *, sizes: Sizes, on_gpu: bool, **tables: Buffer) -> None:
    m, n, bm, bn = sizes.m, sizes.n, sizes.bm, sizes.bn
    places, firsts, strides = tables["places"], tables["firsts"], tables["strides"]
    piece = math.gcd(bn, n, 4 if on_gpu and products.dtype == "float32" else 8)
    across, rows, columns = bn // piece, ceil_div(m, bm), ceil_div(n, bn)

    def locate(block: Value) -> tuple[Value, ...]:
        repeat = let((block // len(places)).to("int64"))
        slot = let((block % len(places)).to("int32"))
        layout = let(places[slot] // (rows * columns))
        top = let(places[slot] // columns % rows * bm)
        left = let(places[slot] % columns * bn)
        return repeat, slot, layout, top, left

    def sum_piece(block: tuple[Value, ...], y: Value, x: Value) -> None:
        repeat, slot, layout, top, left = block
        total = allocate("float32", piece)
        total.fill(0)
        inside = let((top + y < m) & (left + x < n))
        with when(inside):
            for entry in serial(firsts[slot], firsts[slot + 1]):
                box = let(tables["terms"][entry])
                matrix = strides[box, 0] + repeat * strides[box, 1] + layout * strides[box, 2]
                at = let(matrix + (top + y) * strides[box, 3] + left + x)
                term = products.load_piece(at // piece, piece)
                for e in unroll(piece):
                    total[e] += term[e].to("float32")
        if "kinds" in tables:
            apply_bits(total, let(tables["bits"][tables["kinds"][slot], y, x // 32] >> (x % 32)))
        out = allocate(O.dtype, piece)
        for e in unroll(piece):
            out[e] = total[e].to(O.dtype)
        if sizes.packed:
            O.store_piece(((repeat * len(places) + slot) * bm + y) * across + x // piece, out)
            return
        with when(inside):
            row = (repeat * sizes.layouts + layout) * m + top + y
            O.store_piece(row * (n // piece) + (left + x) // piece, out)

    if on_gpu:
        for job in cuda.each_thread(sizes.repeats * len(places) * bm * across):
            block = locate(job // (bm * across))
            y = let((job // across % bm).to("int32"))
            sum_piece(block, y, let((job % across).to("int32") * piece))
        return
    for job in parallel(sizes.repeats * len(places)):
        block = locate(job)
        for y in serial(bm):
            for step in serial(across):
                sum_piece(block, y, let(step * piece))
