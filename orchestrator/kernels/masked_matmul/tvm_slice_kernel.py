"""Copies patches of an operand's rows, with zeros where its mask drops them and after their end.

planning/copies.py describes the tables.
"""

import math
from collections.abc import Iterator

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    allocate,
    let,
    parallel,
    serial,
    when,
)
from orchestrator.kernels.masked_matmul.tvm_product import apply_bits

_THREADS = 256


def slice_operand(
    source: Buffer,
    target: Buffer,
    patches: Buffer,
    kinds: Buffer | None = None,
    bits: Buffer | None = None,
    *,
    shape: tuple[int, int, int],
    block: tuple[int, int],
    layouts: int,
    repeats: int,
    on_gpu: bool,
) -> None:
    (matrices, rows, k), (block_rows, bk) = shape, block
    piece = math.gcd(k, bk, 4 if on_gpu and source.dtype == "float32" else 8)
    threads = cuda.launch(repeats * len(patches), _THREADS) if on_gpu else None

    def places(height: Value, across: Value) -> Iterator[tuple[Value, Value]]:
        if threads:
            for turn in serial((height * across - threads.thread + (_THREADS - 1)) // _THREADS):
                place = turn * _THREADS + threads.thread
                yield let(place // across), let(place % across)
            return
        for y in serial(height):
            for x in serial(across):
                yield y, x

    def load(values: Buffer, layout: Value, matrix: Value, row: Value, col: Value) -> None:
        kind = let(kinds[layout % len(kinds), row // block_rows, col // bk]) if kinds else None
        with when(kind is None or kind != 1):
            at = (matrix * rows + row) * (k // piece) + col // piece
            values.in_pieces(piece)[0] = source.in_pieces(piece)[at]
        if kind is not None and bits and len(bits) > 2:
            with when(kind > 1):
                keep = let(bits[kind, row % block_rows, col % bk // 32] >> (col % bk % 32))
                apply_bits(values, keep)

    for job in [threads.block] if threads else parallel(repeats * len(patches)):
        repeat = let((job // len(patches)).to("int64"))
        patch = let(job % len(patches))
        layout, top, height, left, width, end = (
            let(patches[patch, i].to("int32")) for i in range(6)
        )
        origin = let(patches[patch, 6] + repeat * patches[patch, 8])
        pitch = let(patches[patch, 7])
        matrix = let((repeat * layouts + layout) % matrices)
        for y, x in places(height, let(width // piece)):
            row = let(top + y)
            col = let(left + x * piece)
            values = allocate(source.dtype, piece)
            values.fill(0)
            with when(col < end):
                load(values, layout, matrix, row, col)
            target.store_piece((origin + y * pitch) // piece + x, values)
