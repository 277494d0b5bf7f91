"""Copies the pieces of W that a product in bands multiplies, in the order in which it reads them.

planning/bands.py describes the tables.
"""

from dataclasses import dataclass

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import Buffer, Value, let, load_if, parallel, serial
from orchestrator.kernels.masked_matmul.tvm_product import Sizes, Strided


@dataclass(frozen=True)
class Packing:
    """The packed W is `copies` times `count` pieces of `band` x `grain`."""

    band: int
    grain: int
    count: int
    copies: int  # One for each repeat, or one that all share.

    def first_piece(self, matrix: Value, sizes: Sizes) -> Value:
        """Of the copy that goes with this matrix of O."""
        return matrix // sizes.layouts % self.copies * self.count


def pack(
    source: Buffer,
    target: Buffer,
    pieces: Buffer,
    lines: Buffer,
    layouts: Buffer,
    *,
    sizes: Sizes,
    w: Strided,
    packing: Packing,
    on_gpu: bool,
) -> None:
    """A piece has all its rows for its first values of k, and then for the next.

    A CPU takes one value at a time, and the tensor cores take eight.
    """
    band, unit = packing.band, 8 if on_gpu else 1
    size = band * packing.grain // unit

    def copy(index: Value, y: Value, x: Value) -> None:
        piece = let((index % packing.count).to("int32"))
        group = let(pieces[piece, 0])
        row = let(lines[group, pieces[piece, 1] * band + y])
        depth = let(pieces[piece, 2] + x * unit)
        matrix = let((index // packing.count * sizes.layouts + layouts[group]) % w.matrices)
        at = (matrix * sizes.m + row) * (w.pitch // unit) + depth // unit
        given, packed = source.in_pieces(unit), target.in_pieces(unit)
        packed[index * size + x * band + y] = load_if((row >= 0) & (depth < sizes.k), given[at])

    if on_gpu:
        for thread in cuda.each_thread(packing.copies * packing.count * size):
            within = let((thread % size).to("int32"))
            y = within // packing.grain * 8 + within % 8
            copy(thread // size, y, within // 8 % (packing.grain // 8))
        return
    for index in parallel(packing.copies * packing.count):
        for y in serial(band):
            for x in serial(packing.grain):
                copy(index.to("int64"), y, x)
