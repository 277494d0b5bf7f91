"""Vectors, and a CPU's register tiles, for TVM's kernels. A vector of one lane is a scalar."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    T,
    Value,
    Variable,
    allocate,
    apply,
    constant,
    emit,
    let,
    minimum,
    select,
    vector_of,
)

Combine = Callable[[Value, Value], Value]
CACHE_LINE = 16  # Values of float32.
# Taylor's series of 2^x, from its sixth power down.
_SERIES = 1.5403530393381609e-4, 1.3333558146428443e-3, 9.618129107628477e-3, 5.550410866482158e-2
_TERMS = *_SERIES, 0.2402265069591007, 0.6931471805599453, 1.0
_ROOT_OF_HALF = 0x3F3504F3  # Its bits.


def span(start: Int, lanes: int) -> Value:
    """So many indices in a row. As a buffer's index, it loads or stores a vector."""
    start = constant(start, "int32") if isinstance(start, int) else start
    return apply(T.Ramp, start, 1, lanes) if lanes > 1 else start


def splat(value: Value, lanes: int) -> Value:
    return apply(T.Broadcast, value, lanes) if lanes > 1 else value


def shuffle(vectors: list[Value], lanes: list[int]) -> Value:
    """These lanes of the vectors, which count as one long vector."""
    return apply(lambda *parts: T.Shuffle(list(parts), lanes), *vectors)


def across_lanes(vector: Variable, combine: Combine) -> None:
    """Combine all its lanes, into each of them."""
    for bit in range(vector.lanes.bit_length() - 1):
        partners = [lane ^ 2**bit for lane in range(vector.lanes)]
        vector.set(combine(vector, shuffle([vector], partners)))


def transposed(rows: Iterable[Value]) -> list[Value]:
    """The columns of a square of vectors. Each round interleaves its two halves."""
    square = [let(row) for row in rows]
    lanes, half = len(square), len(square) // 2
    for _ in range(lanes.bit_length() - 1):
        pairs = [[square[i // 2], square[i // 2 + half]] for i in range(lanes)]
        picks = [[i * half + j // 2 + j % 2 * lanes for j in range(lanes)] for i in range(2)]
        square = [let(shuffle(pair, picks[i % 2])) for i, pair in enumerate(pairs)]
    return square


def exp2(x: Value, factor: float | Value) -> Value:
    """2^(x · factor) for x <= 0, to 2e-7, and exactly 0 from 2^-127 down.

    LLVM would call libm for each lane.
    """
    if isinstance(factor, Value):
        factor = splat(factor, x.lanes)
    given, least = let(x), -127.0 / factor
    clamped = let(select(given < least, least, given))  # NaN stays NaN. `maximum` would drop it.
    halvings = let((clamped * (factor * -1.0) + 0.5).to("int32"))
    rest = let(clamped * factor + halvings.to("float32"))
    series = constant(_TERMS[0], x.dtype)
    for term in _TERMS[1:]:
        series = series * rest + term
    return let(series * ((127 - halvings) << 23).bits_as("float32"))


def log2(x: Value) -> Value:
    """Of a normal float32 or 0, to 2e-7."""
    given = let(x)
    bits = let(given.bits_as("int32"))
    exponent = let((bits - _ROOT_OF_HALF) >> 23)
    rest = let((bits - (exponent << 23)).bits_as("float32"))  # From √½ to √2.
    z = let((rest - 1.0) / (rest + 1.0))
    square = let(z * z)
    atanh = z * (((square * (1 / 7) + 1 / 5) * square + 1 / 3) * square + 1.0)
    found = exponent.to("float32") + atanh * (2 / math.log(2))
    return let(select(given > 0.0, found, select(given == 0.0, -math.inf, given)))


def tanh(x: Value) -> Value:
    """To 1e-6 of its value. Near 0 that takes Taylor's series."""
    given = let(x)
    small, square = exp2(minimum(given, given * -1.0), 2 / math.log(2)), let(given * given)
    size = let((1.0 - small) / (1.0 + small))
    series = given * (((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square + 1.0)
    return let(select(square < 0.04, series, select(given < 0.0, size * -1.0, size)))


def store_lanes(target: Buffer, start: Value, vector: Value, wanted: Value) -> None:
    """The lanes that aren't wanted touch no memory."""
    emit(T.masked_store, target.tvm, vector, span(start, vector.lanes), wanted)


def prefetch(address: Value, cache: int) -> None:
    """Into L1 or L2. It never faults, so the address may lie past a buffer's end."""
    emit(T.call_intrin, "void", "tirx.prefetch", address, 0, 4 - cache, 1)


@dataclass(frozen=True)
class TileShape:
    """So many rows, each of so many strips of one vector."""

    rows: int
    strips: int
    lanes: int

    @property
    def width(self) -> int:
        return self.strips * self.lanes

    def strip(self, number: int) -> Value:
        """The columns of a strip, as an index."""
        return span(number * self.lanes, self.lanes)

    def resized(self, **sides: int) -> "TileShape":
        return dataclasses.replace(self, **sides)


class RegisterTile:
    """Sums that stay in registers, by row and strip."""

    def __init__(self, shape: TileShape, cleared: bool = True) -> None:
        self.shape, vector = shape, vector_of("float32", shape.lanes)
        # TVM puts a buffer of 1 KiB on the heap, and LLVM would then store it at each prefetch.
        self.acc = [allocate(vector, shape.strips) for _ in range(shape.rows)]
        for row in self.acc if cleared else ():
            row.fill(0)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return itertools.product(range(self.shape.rows), range(self.shape.strips))

    def __getitem__(self, place: tuple[int, Int]) -> Value:
        return self.acc[place[0]][place[1]]

    def __setitem__(self, place: tuple[int, Int], vector: Value) -> None:
        self.acc[place[0]][place[1]] = vector

    def add_product(self, scalars: Iterable[Value], vector: Callable[[int], Value]) -> None:
        """One step along k: each row's scalar times each strip's vector.

        Give the scalars as a generator, so that each is loaded only when its row's turn comes.
        """
        for row, scalar in zip(self.acc, scalars, strict=True):
            factor = let(splat(scalar, self.shape.lanes))
            for strip in range(self.shape.strips):
                row[strip] = factor * vector(strip) + row[strip]
