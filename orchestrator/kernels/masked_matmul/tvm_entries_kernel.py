"""The small kernels around a product with a compressed matrix, for CPUs and GPUs alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    divide,
    let,
    load_if,
    parallel,
    serial,
    when,
)

THREADS = 256
LOOK_AHEAD = 16  # A CPU prefetches for so many entries later.
CACHED_BYTES = 2**21  # It does that where it reads more of I than this.
_BATCH = 32  # So many pieces are loaded before the first is added.


def wide(value: Value) -> Value:
    return value.to("int64")


@dataclass(frozen=True, eq=False)
class Output:
    """O as `rows` x n for each repeat, with a linear layer's bias."""

    O: Buffer
    bias: Buffer | None
    rows: Value
    n: Value
    row_stride: Value
    token_stride: Value

    def place(self, repeat: Value, row: Value, token: Value) -> Value:
        matrix = wide(repeat) * wide(self.rows) * wide(self.n)
        return matrix + wide(row) * self.row_stride + wide(token) * self.token_stride

    def store(self, repeat: Value, row: Value, token: Value, value: Value) -> None:
        value = value + self.bias[row].to("float32") if self.bias else value
        self.O[self.place(repeat, row, token)] = value.to(self.O.dtype)


def gather_values(
    W: Buffer,
    values: Buffer,
    sources: Buffer,
    count: Value,
    entries: Value,
    w_stride: Value,
    blocks: Value,
    *,
    on_gpu: bool,
) -> None:
    """Copies W's kept elements, in the order in which the product reads them."""
    for index in _each(count, blocks, on_gpu):
        copy, entry = divide(index, wide(entries))
        values[index] = W[copy * w_stride + sources[entry]]


def add_pieces(
    partials: Buffer,
    O: Buffer,
    bias: Buffer,
    sums: Buffer,
    count: Value,
    cut_rows: Value,
    pieces: Value,
    rows: Value,
    n: Value,
    row_stride: Value,
    token_stride: Value,
    blocks: Value,
    *,
    on_gpu: bool,
    is_linear: bool,
) -> None:
    """Writes the rows that were cut. Their pieces are added in order, so results never vary."""
    output = Output(O, bias if is_linear else None, rows, n, row_stride, token_stride)
    for index in _each(count, blocks, on_gpu):
        line, token = divide(index, wide(n))
        repeat, cut = divide(line, wide(cut_rows))
        first = let((repeat * wide(pieces) + wide(sums[cut * 3 + 1])) * wide(n) + token)
        total, own = Variable("float32", 0), let(sums[cut * 3 + 2])
        for batch in serial((own + _BATCH - 1) // _BATCH, rolled=True):
            numbers = (batch * _BATCH + i for i in range(_BATCH))
            loaded = [let(load_if(i < own, partials[first + wide(i) * wide(n)])) for i in numbers]
            total.set(sum(loaded, total))
        output.store(repeat, let(sums[cut * 3]), token, total)


def _each(count: Value, blocks: Value, on_gpu: bool) -> Iterator[Value]:
    """Each index below `count`. A CPU goes through a block's threads in a loop."""

    def within(block: Value, thread: Value) -> Iterator[Value]:
        index = let(wide(block) * THREADS + wide(thread))
        with when(index < count):
            yield index

    if on_gpu:
        yield from within(*cuda.launch(blocks, THREADS)[:2])
        return
    for block in parallel(blocks):
        for thread in serial(THREADS):
            yield from within(block, thread)
