"""Softmax and layernorm on a CPU, in three passes over a row. The first one caches it."""

import math
import operator
from collections.abc import Callable, Iterator

from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    Variable,
    let,
    maximum,
    parallel,
    select,
    serial,
    sqrt,
    vector_of,
)
from orchestrator.kernels.common.vectors import Combine, across_lanes, exp2, shuffle, span, splat


def softmax(X: Buffer, O: Buffer, *, m: int, n: int, lanes: int, accumulators: int) -> None:
    for index in parallel(m):
        row, weights = _Row(index, n, lanes, accumulators), []

        def exponentiate(col: Int) -> Value:
            weights.append(exp2(X[row.at(col)] - row_max, math.log2(math.e)))
            O[row.at(col)] = weights[-1]
            return weights[-1]

        row_max = row.reduce(maximum, -math.inf, lambda col: X[row.at(col)])
        scale = let(1.0 / row.sum(exponentiate))
        for col, _, overlaps in row.vectors():  # Some lanes of an overlap are already scaled.
            O[row.at(col)] = (weights[-1] if overlaps else O[row.at(col)]) * scale


def layernorm(
    X: Buffer,
    O: Buffer,
    gamma: Buffer | None = None,
    beta: Buffer | None = None,
    mean: Buffer | None = None,
    rstd: Buffer | None = None,
    *,
    m: int,
    n: int,
    eps: float,
    lanes: int,
    accumulators: int,
) -> None:
    for index in parallel(m):
        row = _Row(index, n, lanes, accumulators)
        # The sum is of differences from the first value, so a large mean costs it no digits.
        shift = let(splat(X[row.start], lanes))
        shifted_mean = let(row.sum(lambda col: X[row.at(col)] - shift) * (1 / n))
        row_mean = let(shift + shifted_mean)
        mean_error = let((row_mean - shift) - shifted_mean)  # What rounding has added to it.
        squares = row.sum(lambda col: (X[row.at(col)] - row_mean) * (X[row.at(col)] - row_mean))
        scale = let(1.0 / sqrt(squares * (1 / n) - mean_error * mean_error + eps))
        correction = let(mean_error * scale)
        if mean and rstd:
            mean[index] = shuffle([row_mean], [0])
            rstd[index] = shuffle([scale], [0])
        for col, _, _ in row.vectors():
            value = (X[row.at(col)] - row_mean) * scale + correction
            value = value * gamma[span(col, lanes)] if gamma else value
            O[row.at(col)] = value + beta[span(col, lanes)] if beta else value


class _Row:
    """A row in vectors. Where they don't divide it, the last one overlaps the one before."""

    def __init__(self, index: Value, n: int, lanes: int, accumulators: int) -> None:
        self.n, self.lanes, self.sums = n, lanes, min(accumulators, n // lanes)
        self.start = let(index.to("int64") * n)

    def at(self, col: Int) -> Value:
        return span(self.start + col, self.lanes)

    def vectors(self) -> Iterator[tuple[Int, int, bool]]:
        """Each one's first column, its accumulator, and whether it overlaps."""
        steps, rest = divmod(self.n // self.lanes, self.sums)
        for step in serial(steps):
            for u in range(self.sums):
                yield step * (self.sums * self.lanes) + u * self.lanes, u, False
        for u in range(rest):
            yield (steps * self.sums + u) * self.lanes, u, False
        if self.n % self.lanes:
            yield self.n - self.lanes, 0, True

    def sum(self, term: Callable[[Int], Value]) -> Value:
        return self.reduce(operator.add, 0, term)

    def reduce(self, combine: Combine, initial: float, term: Callable[[Int], Value]) -> Value:
        """Combine the terms of all columns, into every lane."""
        acc = [Variable(vector_of("float32", self.lanes), initial) for _ in range(self.sums)]
        for col, u, overlaps in self.vectors():
            value = term(col)
            if overlaps and combine is operator.add:  # No lane may count twice.
                value = select(span(0, self.lanes) >= -self.n % self.lanes, value, 0)
            acc[u].set(combine(acc[u], value))
        for other in acc[1:]:
            acc[0].set(combine(acc[0], other))
        across_lanes(acc[0], combine)
        return let(acc[0])
