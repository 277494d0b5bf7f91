"""A weight as bitmaps and values, times a few tokens. planning/bitmaps.py describes the tables.

A thread block has one group of rows, and its warps take that group's steps in turn. A warp copies
its next step's values to shared memory while it expands this step's into fragments for `mma.sync`.
At the end the block adds up its warps' sums.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.kernels.common import cuda, mma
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
    serial,
    unroll,
    vector_of,
    when,
)
from orchestrator.kernels.common.pipeline import commit_copies, copy_async
from orchestrator.kernels.common.shared_memory import Region, shared_memory
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import THREADS, Output, wide
from orchestrator.planning.bitmaps import PIECE, STEP, element_of

# By a pair's two bits, the lower and the upper byte of the selector that expands it.
_SELECTORS = 0x10321032, 0x54103232


@dataclass(frozen=True)
class Config:
    """The kernel's constants."""

    words: int  # A group has 16 rows for each.
    tokens: int  # Of one thread block.
    warps: int
    stage: int  # The most pieces that a step has.
    span: int  # A lane's values of so many bits lie together.
    unit: int  # The values of an aligned load of I.
    is_linear: bool

    @property
    def fragments(self) -> int:
        """Of a warp's sums."""
        return self.words * self.tokens // 8

    @property
    def stage_size(self) -> int:
        """A stage has a step's values, and then its bitmaps."""
        return self.stage + 8 * self.words

    @property
    def room(self) -> int:
        """The pieces of shared memory that a warp has, for two stages and then for its sums."""
        return max(2 * self.stage_size, 32 * self.fragments)


def bitmap_product(
    values: Buffer,
    I: Buffer,
    O: Buffer,
    bias: Buffer,
    partials: Buffer,
    bitmaps: Buffer,
    offsets: Buffer,
    m: Value,
    k: Value,
    rows: Value,
    n: Value,
    row_stride: Value,
    token_stride: Value,
    layouts: Value,
    splits: Value,
    values_stride: Value,
    i_stride: Value,
    blocks: Value,
    *,
    c: Config,
) -> None:
    """With several `splits`, each has some of a group's steps, and its sums go to `partials`."""
    threads = cuda.launch(blocks, 32 * c.warps, min_blocks=1)
    (memory,) = shared_memory(threads, c.warps * c.room)
    warp, lane = cuda.from_lane(threads.thread // 32, 0), let(threads.thread % 32)
    groups, steps = let((m + 16 * c.words - 1) // (16 * c.words)), let((k + STEP - 1) // STEP)
    rest, panel = divide(threads.block, (n + c.tokens - 1) // c.tokens)
    rest, split = divide(rest, splits)
    matrix, group = divide(rest, groups)
    repeat, layout = divide(matrix, layouts)
    share, _ = divide(steps + splits - 1, splits)
    first, end = let(split * share + warp), let(minimum(steps, (split + 1) * share))
    own = (memory + warp * c.room).computed()

    tables, turns = (
        let((layout * groups + group) * steps + first),
        let((end - first + c.warps - 1) // c.warps),
    )
    loader = _Loader(c, lane, values, bitmaps, offsets, wide(repeat) * values_stride, tables, turns)
    tokens = (minimum(panel * c.tokens + j * 8 + lane // 4, n - 1) for j in range(c.tokens // 8))
    lines = [let((wide(matrix) * i_stride + wide(t) * wide(k)) // c.unit) for t in tokens]
    loader.start(let(0), own)
    acc = allocate("float32", 4 * c.fragments)
    acc.fill(0)
    # This adds 0. If ptxas knew that, it would move the constant into a register for each use.
    selectors = once(((lane & m >> 31) + _SELECTORS[0]).to("uint32"))
    for turn in serial(turns, rolled=True):
        inputs = _load_inputs(c, I, lines, (first + turn * c.warps) * STEP + lane % 4 * 8, k)
        loader.start(let(turn + 1), own + (turn + 1) % 2 * c.stage_size)
        cuda.ptx("cp.async.wait_group", 1)
        cuda.sync_warp()
        stage = (own + turn % 2 * c.stage_size).computed()
        at = Variable("int32", (stage.origin + stage.start) * 16)
        for w, word in enumerate(loader.words(stage)):
            for f, fragment in enumerate(_expanded(c, word, at, selectors)):
                for j in range(c.tokens // 8):
                    sums = acc, (w * c.tokens // 8 + j) * 4
                    mma.multiply(O.dtype, 16, sums, (fragment, 0), (inputs, j * 8 + f * 2))
        cuda.sync_warp()

    output = Output(O, bias if c.is_linear else None, rows, n, row_stride, token_stride)
    for total, y, x in _block_sums(c, threads.thread, memory, own, acc):
        row, token = let(group * 16 * c.words + y), let(panel * c.tokens + x)
        with when((row < m) & (token < n) & (splits == 1)):
            output.store(repeat, layout * m + row, token, total)
        with when((row < m) & (token < n) & (splits > 1)):
            piece = (wide(matrix) * wide(m) + wide(row)) * wide(splits) + wide(split)
            partials[piece * wide(n) + wide(token)] = total


class _Loader:
    """Copies a warp's steps to shared memory. Each lane holds the offsets of one of 32 turns."""

    def __init__(
        self,
        c: Config,
        lane: Value,
        values: Buffer,
        bitmaps: Buffer,
        offsets: Buffer,
        first_value: Value,
        first_step: Value,
        turns: Value,
    ) -> None:
        self.c, self.lane, self.offsets, self.turns = c, lane, offsets, turns
        self.first_piece, self.first_step = let(first_value // PIECE), first_step
        self.pieces, self.bitmaps = values.in_pieces(PIECE), bitmaps
        self.bounds = allocate("int32", 2)

    def start(self, turn: Value, stage: Region) -> None:
        c, lane, target = self.c, self.lane, (stage + self.lane).computed()
        with when(turn < self.turns):
            step = let(self.first_step + turn * c.warps)
            with when(lane < 8 * c.words):
                words = self.bitmaps.address(wide(step) * (32 * c.words) + wide(lane * 4))
                copy_async(target.address(c.stage), words)
            with when(turn % 32 == 0):
                for i in unroll(2):
                    offset = self.offsets[step + lane * c.warps + i]
                    self.bounds[i] = load_if(turn + lane < self.turns, offset)
            begin, end = (cuda.from_lane(self.bounds[i], turn % 32) for i in range(2))
            source = once(self.first_piece + wide(begin + lane))
            left = once(end - begin - lane)
            for piece in range(0, c.stage, 32):
                with when(piece < left):
                    copy_async(target.address(piece), self.pieces.address(source + piece))
        commit_copies()

    def words(self, stage: Region) -> list[Value]:
        count, own = self.c.words, allocate("uint32", self.c.words)
        kind = vector_of("uint32", count)
        shared = stage.memory.view(kind, len(stage.memory) * 4 // count)
        own.view(kind, 1)[0] = shared[(stage.start + self.c.stage) * (4 // count) + self.lane]
        return [let(own[w]) for w in range(count)]


def _load_inputs(c: Config, I: Buffer, lines: list[Value], front: Value, k: Value) -> Buffer:
    """A lane's two words of each of a step's four fragments, for each eight tokens."""
    inputs, count = allocate("uint32", c.tokens), 8 // c.unit
    source = I.in_pieces(c.unit)
    target, front = inputs.view(source.dtype, 2 * c.tokens // c.unit), let(front)
    for j, line in enumerate(lines):
        for i in unroll(2 * count):
            depth = front + i // count * 32 + i % count * c.unit
            target[j * 2 * count + i] = load_if(depth < k, source[line + wide(depth // c.unit)])
    return inputs


def _pair_counts(word: Value) -> Value:
    return once(word - ((word >> 1) & 0x55555555))


def _starts(pairs: Value, at: Variable, size: int, span: int) -> list[Value]:
    """Where a lane's values start for each span of bits, if a value has this size. `at` moves on.

    Four counts lie in the bytes of one word, so that one scan over the lanes serves them all.
    """
    fours = once((pairs & 0x33333333) + ((pairs >> 2) & 0x33333333))
    scans = []
    for own in (fours, fours >> 4) if span == 4 else (fours + (fours >> 4),):
        running = cuda.running_sum(counts := once(own & 0x0F0F0F0F))
        scans.append((once(running - counts), cuda.from_lane(running, 31)))
    starts = []
    for byte, (before, totals) in itertools.product(range(4), scans):
        starts.append(cuda.dot_of_bytes(before, size << 8 * byte, at))
        at.set(cuda.dot_of_bytes(totals, size << 8 * byte, at))
    return starts


def _expanded(c: Config, word: Value, at: Variable, lower_bytes: Value) -> Iterator[Buffer]:
    """A word's four fragments, from the values at this byte of shared memory.

    For each two elements it loads the next two values, and their bits select from those and zero.
    So it needs no branch and no predicate.
    """
    pairs = _pair_counts(word)
    starts = iter(_starts(pairs, at, 2, c.span))
    counts = [once((pairs >> 2 * pair) & 0x03030303) for pair in range(3)]
    codes = [once(((word >> 2 * pair) & 0x03030303) * 0x11 + 0x40404040) for pair in range(4)]
    for f in range(4):
        if f % 2 == 0:
            selectors = [cuda.permute(lower_bytes, _SELECTORS[1], code >> 8 * f) for code in codes]
        fragment = allocate("uint32", 4)
        for pair, selector in enumerate(selectors):
            if 2 * pair % c.span == 0:
                start = next(starts)
            else:
                start = cuda.dot_of_bytes(counts[pair - 1], 2 << 8 * f, start)
            low, high = (cuda.load_shared_half(start + 2 * i) for i in range(2))
            fragment[pair] = cuda.permute(low, high, selector >> 16 * (f % 2))
        yield fragment


def _block_sums(
    c: Config, thread: Value, memory: Region, own: Region, acc: Buffer
) -> Iterator[tuple[Value, Value, Value]]:
    """This thread's share of the block's sums, each with its row and its token."""
    for fragment in unroll(c.fragments):
        own[fragment * 32 + thread % 32] = acc.view("uint32x4", c.fragments)[fragment]
    cuda.sync_block()
    pairs = memory.memory.view("float32x2", 2 * len(memory.memory))
    for turn in serial(-(-2 * c.fragments // c.warps), rolled=True):
        index = let(turn * 32 * c.warps + thread)
        with when(index < 64 * c.fragments):
            total = allocate("float32", 2)
            both = total.view("float32x2", 1)
            both[0] = pairs[index]
            for warp in unroll(1, c.warps) if c.warps > 1 else ():
                both[0] = both[0] + pairs[warp * 2 * c.room + index]
            fragment, lane = index // 64, index // 2 % 32
            row = fragment // (c.tokens // 8) * 16 + index % 2 * 8 + lane // 4
            for i in unroll(2):
                yield let(total[i]), row, fragment % (c.tokens // 8) * 8 + lane % 4 * 2 + i


def pack_bitmap_values(
    W: Buffer,
    values: Buffer,
    bitmaps: Buffer,
    offsets: Buffer,
    m: Value,
    k: Value,
    layouts: Value,
    copies: Value,
    values_stride: Value,
    w_stride: Value,
    blocks: Value,
    *,
    words: int,
    span: int,
) -> None:
    """A warp copies the kept elements of one step."""
    block, thread, _ = cuda.launch(blocks, THREADS)
    lane = let(thread % 32)
    groups, steps = let((m + 16 * words - 1) // (16 * words)), let((k + STEP - 1) // STEP)
    copy, number = divide(block * (THREADS // 32) + thread // 32, layouts * groups * steps)
    rest, step = divide(number, steps)
    layout, group = divide(rest, groups)
    with when(copy < copies):
        first = let(wide(copy) * values_stride + wide(offsets[number]) * PIECE)
        at = Variable("int32", 0)
        for w in serial(words, rolled=True):
            word = let(
                bitmaps[(wide(number) * 32 + wide(lane)) * words + wide(w)].bits_as("uint32")
            )
            for i, start in enumerate(_starts(_pair_counts(word), at, 1, span)):
                place = Variable("int32", start)
                for bit in serial(span * i, span * (i + 1)):
                    y, x = element_of(lane, bit)
                    row = wide((group * words + w) * 16 + y)
                    source = wide(copy * layouts + layout) * w_stride + row * wide(k)
                    with when((word >> bit.to("uint32")) & 1 != 0):
                        values[first + wide(place)] = W[source + wide(step * STEP + x)]
                        place.set(place + 1)
