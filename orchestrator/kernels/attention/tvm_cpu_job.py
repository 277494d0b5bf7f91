"""A job of attention on a CPU, in either pass. Each of its rows has a lane of its own.

So what it visits is read where it lies, and no sum crosses the lanes. Its own operands, the scores
and its results lie transposed, with the rows side by side.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.kernels.attention.arguments import Arguments, Matrix, ScoreOptions, wide
from orchestrator.kernels.attention.tvm_scores import Row, Scores
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    let,
    maximum,
    minimum,
    otherwise,
    select,
    serial,
    when,
)
from orchestrator.kernels.common.vectors import RegisterTile, TileShape, span, splat, transposed
from orchestrator.planning.attention.tables import FIRST_BITS, START, WHOLE_STEPS, JobShape


@dataclass(frozen=True)
class Config:
    """The kernels' constants."""

    head_dim: int
    tile: TileShape
    shape: JobShape
    options: ScoreOptions


class Job:
    """The rows of one register tile's width, which visit `cols` columns a step.

    `job` is its row of the tables. A function `of_entry` gets an entry of `queries` that exists.
    """

    def __init__(self, c: Config, a: Arguments, job: Value) -> None:
        self.a, self.head_dim, self.tile, self.shape = a, c.head_dim, c.tile, c.shape
        self.job, self.cols = job, c.shape.step
        self.columns = allocate("int32", self.cols)  # The tokens of this step.
        self.starts = allocate("int64", self.cols)  # Of those, in one matrix.
        self.row_starts = allocate("int64", c.tile.width)
        self.strips = list(map(c.tile.strip, range(c.tile.strips)))
        self.squares = c.head_dim // c.tile.lanes  # So many of a strip transpose in registers.

    def entry(self, y: Int) -> Value:
        """-1 where the job has fewer rows."""
        return self.a.queries[wide(self.job) * self.tile.width + y]

    def each_row(self, dtype: str, of_entry: Callable[[Value], Value]) -> Buffer:
        values = allocate(dtype, self.tile.width)
        for y in serial(self.tile.width):
            values[y] = of_entry(let(maximum(self.entry(y), 0)))
        return values

    def zeros(self) -> Buffer:
        acc = allocate("float32", self.head_dim, self.tile.width)
        for d in serial(self.head_dim):
            for rows in self.strips:
                acc[d, rows] = 0
        return acc

    def load(self, source: Buffer, start_of_entry: Callable[[Value], Value]) -> Buffer:
        own, lanes = allocate("float32", self.head_dim, self.tile.width), self.tile.lanes
        for y in serial(self.tile.width):
            self.row_starts[y] = start_of_entry(let(maximum(self.entry(y), 0)))
        for strip in serial(self.tile.strips):
            for square in serial(self.squares):
                starts = (self.row_starts[strip * lanes + i] for i in range(lanes))
                rows = (source[span(start + square * lanes, lanes)] for start in starts)
                for i, column in enumerate(transposed(rows)):
                    own[square * lanes + i, span(strip * lanes, lanes)] = column
        for y in serial(self.tile.width):
            for d in serial(self.squares * lanes, self.head_dim):
                own[d, y] = source[self.row_starts[y] + d]
        return own

    def find_columns(self, job: Value, step: Value, length: Value) -> None:
        a, run = self.a, self.shape.run
        first = let(a.field(job, START) + step * (self.cols // run))
        for x in serial(self.cols):
            self.columns[x] = minimum(a.keys[first + x // run] + x % run, length - 1)

    def multiply(self, products: Buffer, visited: Matrix, own: Buffer) -> None:
        """Columns that lie one after the other take one address register between them."""
        rows, head_dim = self.tile.rows, self.head_dim

        def multiply(top: Value, start_of: Callable[[int], Value]) -> None:
            starts, acc = [let(start_of(r)) for r in range(rows)], RegisterTile(self.tile)
            for d in serial(head_dim):
                scalars = (visited.buffer[at + d] for at in starts)
                acc.add_product(scalars, lambda v: own[d, self.strips[v]])
            for r, v in acc:
                products[top + r, self.strips[v]] = acc[r, v]

        for band in serial(self.cols // rows):
            top = let(band * rows)
            first = let(visited.row(self.columns[top]))
            is_close = self.columns[top + rows - 1] == self.columns[top] + (rows - 1)
            with when(is_close & (visited.stride == head_dim) & (rows <= self.shape.run)):
                multiply(top, lambda r: first + r * head_dim)
            with otherwise():
                multiply(top, lambda r: visited.row(self.columns[top + r]))

    def apply_mask(self, products: Buffer, job: Value, step: Value) -> None:
        a, shape = self.a, self.shape
        with when(step >= a.field(job, WHOLE_STEPS)):
            entry = let(wide(a.field(job, FIRST_BITS) + step - a.field(job, WHOLE_STEPS)))
            for x in serial(self.cols):
                first = (entry * shape.words + x // 32) * shape.rows
                for strip, rows in enumerate(self.strips):
                    words = a.bits[span(first + strip * self.tile.lanes, self.tile.lanes)]
                    sign = let(words << splat(31 - x % 32, self.tile.lanes))
                    products[x, rows] = select(sign < 0, products[x, rows], -math.inf)

    def accumulate(
        self, sums: Buffer, visited: Matrix, weights: Buffer, row_scale: list[Value] | None = None
    ) -> None:
        """Rescale the sums and add the step's columns, a few of a head's dimensions at a time."""

        def add(first: Int, count: int) -> None:
            acc = RegisterTile(self.tile.resized(rows=count), cleared=False)
            for r, v in acc:
                known = sums[first + r, self.strips[v]]
                acc[r, v] = known * row_scale[v] if row_scale else known
            for x in serial(self.cols):
                start = let(self.starts[x] + first)
                values = (visited.buffer[start + r] for r in range(count))
                acc.add_product(values, lambda v: weights[x, self.strips[v]])
            for r, v in acc:
                sums[first + r, self.strips[v]] = acc[r, v]

        for x in serial(self.cols):
            self.starts[x] = visited.row(self.columns[x])
        bands, rest = divmod(self.head_dim, self.tile.rows)
        for band in serial(bands):
            add(band * self.tile.rows, self.tile.rows)
        if rest:
            add(bands * self.tile.rows, rest)

    def slots(self, repeat: Value) -> Buffer:
        found = allocate("int32", self.tile.width)
        for y in serial(self.tile.width):
            found[y] = self.a.slot(let(wide(self.job) * self.tile.width + wide(y)), repeat)
        return found

    def store(
        self,
        targets: tuple[Buffer, Buffer],
        rows: Buffer,
        slots: Buffer,
        sums: Buffer,
        scales: Buffer,
    ) -> None:
        """Each row with its scale, into its row of the first target, or its slot of the second."""
        lanes, head_dim = self.tile.lanes, self.head_dim

        def destinations(y: Value) -> Iterator[tuple[Buffer, Value]]:
            with when(slots[y] >= 0):
                yield targets[1], let(wide(slots[y]) * head_dim)
            with otherwise(), when(self.entry(y) >= 0):
                yield targets[0], let(wide(rows[y]) * head_dim)

        for strip in serial(self.tile.strips):
            own = span(strip * lanes, lanes)
            for square in serial(self.squares):
                lines = (sums[square * lanes + i, own] * scales[own] for i in range(lanes))
                for i, column in enumerate(transposed(lines)):
                    for target, start in destinations(strip * lanes + i):
                        target[span(start + square * lanes, lanes)] = column
        for y in serial(self.tile.width):
            for target, start in destinations(y):
                for d in serial(self.squares * lanes, head_dim):
                    target[start + d] = sums[d, y] * scales[y]


class VectorScores:
    """The score options for a job's rows."""

    def __init__(self, job: Job, scores: Scores, row_of_entry: Callable[[Value], Row]) -> None:
        self._job, self._scores = job, scores
        if scores.options.changes_scores:
            self._positions = job.each_row("int32", lambda entry: row_of_entry(entry).position)
            self._slopes = job.each_row("float32", lambda entry: row_of_entry(entry).slope)
            self._starts = job.each_row("int64", lambda entry: row_of_entry(entry).bias_start)

    def change(self, products: Buffer, derivatives: Buffer | None = None) -> None:
        job, scores = self._job, self._scores
        for x in serial(job.cols) if scores.options.changes_scores else ():
            column, biases = let(job.columns[x]), allocate("float32", job.tile.width)
            for y in serial(job.tile.width) if scores.options.bias else ():
                biases[y] = scores.bias(self._starts[y], column)
            for rows in job.strips:
                distance = let(self._positions[rows] - splat(column, job.tile.lanes))
                bias = let(biases[rows]) if scores.options.bias else None
                slope = let(self._slopes[rows])
                products[x, rows], derivative = scores.changed(
                    products[x, rows], slope, distance, bias
                )
                if derivatives and derivative is not None:
                    derivatives[x, rows] = derivative
