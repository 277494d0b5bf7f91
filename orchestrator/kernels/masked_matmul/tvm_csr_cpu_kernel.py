"""Compressed rows times a dense I on a CPU. planning/csr.py describes the tables.

I is first copied into *panels* of a few vectors of tokens. An entry then takes one FMA for each
vector of its column's line in a panel. The last panel may be narrower.
"""

from orchestrator.kernels.common.ir import (
    Buffer,
    Value,
    allocate,
    divide,
    let,
    minimum,
    otherwise,
    parallel,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.vectors import (
    CACHE_LINE,
    RegisterTile,
    TileShape,
    prefetch,
    span,
    splat,
    store_lanes,
    transposed,
)
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import LOOK_AHEAD, wide
from orchestrator.planning.csr import JOB_ROWS

CHUNK = 64  # Values of k that are transposed at a time.


def to_panels(
    I: Buffer,
    panels: Buffer,
    n: Value,
    k: Value,
    stack: Value,
    blocks: Value,
    *,
    tile: TileShape,
    is_transposed: bool,
) -> None:
    """So many matrices of I share their panels, as a `stack` with one layout each."""
    lanes = tile.lanes
    for block in parallel(blocks):
        matrix, chunk = divide(block, (k + CHUNK - 1) // CHUNK)
        repeat, layout = divide(matrix, stack)
        depth, strips = let(wide(stack) * wide(k)), let((n + lanes - 1) // lanes)
        front, length = let(chunk * CHUNK), let(minimum(CHUNK, k - chunk * CHUNK))
        for strip in serial(strips):
            left = let(strip // tile.strips * tile.strips)
            pitch = let(wide(minimum(tile.strips, strips - left) * lanes))
            panel = (wide(repeat) * wide(strips) + wide(left)) * depth * lanes
            line = wide(layout) * wide(k) + wide(front)
            target = let(panel + line * pitch + wide((strip - left) * lanes))

            first = let(wide(matrix) * wide(n) * wide(k))
            if is_transposed:
                source = let(first + wide(front) * wide(n) + wide(strip * lanes))
                for y in serial(length):
                    start, goal = let(source + wide(y) * wide(n)), let(target + wide(y) * pitch)
                    with when(strip < n // lanes):
                        panels[span(goal, lanes)] = I[span(start, lanes)]
                    with otherwise():
                        for x in serial(lanes):
                            panels[goal + wide(x)] = I[start + wide(minimum(x, n % lanes - 1))]
                continue

            def line_of(lane: Value | int) -> Value:
                return first + wide(minimum(strip * lanes + lane, n - 1)) * wide(k) + wide(front)

            sources = [let(line_of(lane)) for lane in range(lanes)]
            for square in serial(length // lanes):
                at = let(wide(square * lanes))
                lines = transposed(I[span(source + at, lanes)] for source in sources)
                for i, vector in enumerate(lines):
                    panels[span(target + (at + i) * pitch, lanes)] = vector
            for rest in serial(length // lanes * lanes, length):
                for lane in serial(lanes):
                    panels[target + wide(rest) * pitch + wide(lane)] = I[line_of(lane) + wide(rest)]


def csr_product(
    values: Buffer,
    panels: Buffer,
    O: Buffer,
    bias: Buffer,
    partials: Buffer,
    columns: Buffer,
    segments: Buffer,
    jobs: Buffer,
    shares: Buffer,
    rows: Value,
    n: Value,
    k: Value,
    stack: Value,
    pieces: Value,
    repeats: Value,
    values_stride: Value,
    panels_stride: Value,
    blocks: Value,
    *,
    tile: TileShape,
    is_linear: bool,
    prefetches: int,
) -> None:
    """There is a block for each thread. It `prefetches` where a panel outgrows the caches."""
    lanes, width = tile.lanes, tile.width

    def multiply(own: TileShape, job: Value, weights: Value, panel: Value) -> None:
        for segment in serial(jobs[job * 4 + 2], jobs[job * 4 + 3], rolled=True):
            row, start, end = (let(wide(segments[wide(segment) * 3 + i])) for i in range(3))
            acc = RegisterTile(own)
            for entry in serial(start, end, rolled=True):
                if prefetches:
                    later = let(panel + wide(columns[entry + LOOK_AHEAD]) * own.width)
                    for offset in range(0, own.width, CACHE_LINE):
                        prefetch(panels.address(later + offset), cache=1)
                line = let(panel + wide(columns[entry]) * own.width)
                acc.add_product(
                    [values[weights + entry]], lambda v: panels[span(line + v * lanes, lanes)]
                )
            for v in range(own.strips):
                at = span(row * width + v * lanes, lanes)
                sums[at] = sums[at] + acc[0, v]

    def store_rows(target: Buffer, first: Value, count: Value, tokens: Value) -> None:
        for row in serial(count):
            line = let(first + wide(row) * wide(n))
            for v in serial(tokens // lanes):
                vector = sums[span(row * width + v * lanes, lanes)]
                target[span(line + wide(v * lanes), lanes)] = vector
            for token in serial(tokens // lanes * lanes, tokens):
                target[line + wide(token)] = sums[row * width + token]

    def store_by_token(top: Value, count: Value, left: Value, tokens: Value) -> None:
        for v in serial((tokens + lanes - 1) // lanes):
            for square in serial((count + lanes - 1) // lanes):
                y = let(square * lanes)
                lines = transposed(
                    sums[span((y + i) * width + v * lanes, lanes)]
                    + splat(bias[top + minimum(y + i, count - 1)], lanes)
                    for i in range(lanes)
                )
                for i, vector in enumerate(lines):
                    at = let(wide(left + v * lanes + i) * wide(rows) + wide(top + y))
                    with when(v * lanes + i < tokens):
                        with when(y + lanes <= count):
                            O[span(at, lanes)] = vector
                        with otherwise():
                            store_lanes(O, at, vector, span(y, lanes) < splat(count, lanes))

    for thread in parallel(blocks):
        sums = allocate("float32", JOB_ROWS * width)
        for repeat in serial(repeats):
            for number in serial((n + width - 1) // width):
                left = let(number * width)
                tokens = let(minimum(width, n - left))
                panel = let(wide(repeat) * panels_stride + wide(left) * wide(stack) * wide(k))
                for job in serial(shares[thread], shares[thread + 1]):
                    top, count = let(jobs[job * 4]), let(jobs[job * 4 + 1])
                    for row in serial((count + lanes - 1) // lanes * lanes):
                        for v in unroll(tile.strips):
                            sums[span(row * width + v * lanes, lanes)] = 0
                    for strips in range(1, tile.strips + 1):
                        with when((tokens + lanes - 1) // lanes == strips):
                            weights = let(wide(repeat) * values_stride)
                            multiply(tile.resized(strips=strips), job, weights, panel)
                    with when(top >= rows):
                        line = wide(repeat) * wide(pieces) + wide(top - rows)
                        store_rows(partials, let(line * wide(n) + wide(left)), count, tokens)
                    with otherwise():
                        if is_linear:
                            store_by_token(top, count, left, tokens)
                        else:
                            line = wide(repeat) * wide(rows) + wide(top)
                            store_rows(O, let(line * wide(n) + wide(left)), count, tokens)
