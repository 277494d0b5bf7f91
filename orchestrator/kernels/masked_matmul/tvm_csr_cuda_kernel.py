"""Compressed rows times a dense I on a GPU. planning/csr.py describes the tables.

I is read as k x n, so that an entry reads neighbouring tokens. A few lanes of a warp take a row.
Each has a *piece* of the tokens, and where those are few, several share out the row's entries.
"""

from dataclasses import dataclass

from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    Variable,
    allocate,
    divide,
    let,
    load_if,
    minimum,
    once,
    otherwise,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import THREADS, Output, wide
from orchestrator.ops.base import ITEM_BYTES

NEIGHBOURS = 4  # So many threads of the transposition read on along k.


@dataclass(frozen=True)
class Config:
    """The product's constants."""

    batch: int  # So many entries are loaded at once.
    piece: int
    is_strided: bool  # It reads I where it lies, as n x k.
    is_linear: bool


def piece_of(dtype: str) -> int:
    """The values in 16 bytes."""
    return 16 // ITEM_BYTES[dtype]


def transpose(
    I: Buffer,
    panels: Buffer,
    count: Value,
    n: Value,
    k: Value,
    blocks: Value,
    *,
    unit: int,
) -> None:
    """A thread turns over a piece of tokens by a `unit` of k. Lines are padded to whole pieces."""
    piece = piece_of(I.dtype)
    block, thread, _ = cuda.launch(blocks, THREADS)
    index = let(wide(block) * THREADS + wide(thread))
    across, units = let((n + piece - 1) // piece), let(k // unit)
    rest, x = divide((index // NEIGHBOURS).to("int32"), across)
    matrix, run = divide(rest, (units + NEIGHBOURS - 1) // NEIGHBOURS)
    y = let(run * NEIGHBOURS + thread % NEIGHBOURS)
    with when((index < count) & (y < units)):
        tokens = (minimum(x * piece + i, n - 1) for i in range(piece))
        starts = ((wide(matrix) * wide(n) + wide(token)) * wide(units) for token in tokens)
        lines = [I.load_piece(start + wide(y), unit) for start in starts]
        turned = allocate(I.dtype, piece)
        for j in unroll(unit):
            for i, line in enumerate(lines):
                turned[i] = line[j]
            line_number = wide(matrix) * wide(k) + wide(y * unit + j)
            panels.store_piece(line_number * wide(across) + wide(x), turned)


def csr_product(
    values: Buffer,
    panels: Buffer,
    O: Buffer,
    bias: Buffer,
    partials: Buffer,
    columns: Buffer,
    jobs: Buffer,
    rows: Value,
    n: Value,
    k: Value,
    row_stride: Value,
    token_stride: Value,
    pieces: Value,
    token_bits: Value,
    entry_bits: Value,
    job_blocks: Value,
    chunks: Value,
    values_stride: Value,
    panels_stride: Value,
    blocks: Value,
    *,
    c: Config,
) -> None:
    """A row has 2^`token_bits` x 2^`entry_bits` lanes."""
    batch, piece, is_linear = c.batch, c.piece, c.is_linear
    # Without a bound, ptxas saves registers by making each load wait for the last.
    block, thread, _ = cuda.launch(blocks, THREADS, min_blocks=min(6, 24 // (batch + 1)))
    rest, job_block = divide(block, job_blocks)
    repeat, chunk = divide(rest, chunks)
    lanes_bits = token_bits + entry_bits
    number = let(job_block * (THREADS >> lanes_bits) + (thread >> lanes_bits))
    x = let((chunk << token_bits) + (thread & ((1 << token_bits) - 1)))
    turn = let((thread >> token_bits) & ((1 << entry_bits) - 1))
    across = once((n + piece - 1) // piece)
    is_wanted = let((number < rows + pieces) & (x < across))
    job = allocate("int32", 4)
    job.view("int32x4", 1)[0] = jobs.view("int32x4", 2**31)[minimum(number, rows + pieces - 1)]
    end, row = let(select(is_wanted, job[1], 0)), let(job[2])

    lines = panels.in_pieces(piece)
    first_line = once(repeat * (panels_stride // piece).to("int32") + x)
    first_value = let(wide(repeat) * values_stride)
    acc, inputs = allocate("float32", piece), allocate(O.dtype, batch * piece)

    def add_batch(first: Value, count: Value | None) -> None:
        """Of so many entries, or of a whole batch, which then needs no test."""
        entry, value, weights = once(wide(first)), once(first_value + wide(first)), []
        for e in range(batch):
            exists = count is None or e == 0 or e < count
            column = let(load_if(exists, columns[entry + e]))
            weights.append(let(load_if(exists, values[value + e].to("float32"))))
            if not c.is_strided:
                line = lines[wide(column * across + first_line)]
                inputs.in_pieces(piece)[e] = load_if(exists, line)
            for i in range(piece * c.is_strided):
                token = wide(minimum(x * piece + i, n - 1))
                place = wide(repeat) * panels_stride + token * wide(k) + wide(column)
                inputs[e * piece + i] = load_if(exists, panels[place])
        for e, weight in enumerate(weights):
            for j in unroll(piece):
                acc[j] = acc[j] + weight * inputs[e * piece + j].to("float32")

    acc.fill(0)
    at = Variable("int32", job[0] + turn * batch)
    batches = let(((end - at) // batch + (1 << entry_bits) - 1) >> entry_bits)
    for _ in serial(batches, rolled=True):
        add_batch(let(at), None)
        at.set(at + (batch << entry_bits))
    with when(at < end):
        add_batch(let(at), let(end - at))
    for bit in serial(token_bits, lanes_bits, rolled=True):
        for j in unroll(piece):
            other = cuda.from_partner(acc[j], 1 << bit)
            acc[j] = acc[j] + other

    output = Output(O, bias if is_linear else None, rows, n, row_stride, token_stride)
    with when(is_wanted & (turn == 0)):
        with when(not is_linear and (row < rows) & (n % piece == 0)):
            rounded = allocate(O.dtype, piece)
            for j in unroll(piece):
                rounded[j] = acc[j].to(O.dtype)
            line_number = wide(repeat) * wide(rows) + wide(row)
            O.store_piece(line_number * wide(across) + wide(x), rounded)
        with otherwise():
            for j in unroll(piece):
                token = let(x * piece + j)
                with when((token < n) & (row < rows)):
                    output.store(repeat, row, token, acc[j])
                with when((token < n) & (row >= rows)):
                    line_number = wide(repeat) * wide(pieces) + wide(row - rows)
                    partials[line_number * wide(n) + wide(token)] = acc[j]
