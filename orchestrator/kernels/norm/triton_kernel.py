"""Layernorm and softmax. A program takes ROWS rows, COLS values of each at a time."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)  # Of float32.


@triton.jit
def _place(
    first: tl.tensor, M: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = first + tl.arange(0, COLS)[None, :]
    inside = tl.full((ROWS, COLS), True, tl.int1)
    if M % ROWS != 0:
        inside &= rows < M
    if N % COLS != 0:
        inside &= cols < N
    return rows * N + cols, cols, inside


@triton.jit
def _shifted(pointers: tl.tensor, inside: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return tl.where(inside, tl.load(pointers, inside).to(tl.float32) - shift, 0.0)


@triton.jit
def _weighted(
    y: tl.tensor, gamma: tl.tensor, beta: tl.tensor, cols: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    if gamma is not None:
        y *= tl.load(gamma + cols, cols < N).to(tl.float32)
    if beta is not None:
        y += tl.load(beta + cols, cols < N).to(tl.float32)
    return y


@triton.jit
def layernorm(
    X: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    O: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    EPS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    # Values count from their row's first, so a large mean costs the sums no digits.
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if M % ROWS != 0:
        rows = tl.minimum(rows, M - 1)
    shift = tl.load(X + rows * N).to(tl.float32)
    if N <= COLS:
        at, cols, inside = _place(0, M, N, ROWS, COLS)
        x = _shifted(X + at, inside, shift)
        shifted_mean = tl.sum(x, 1, keep_dims=True) / N
        x = tl.where(inside, x - shifted_mean, 0.0)
        scale = 1 / tl.sqrt(tl.sum(x * x, 1, keep_dims=True) / N + EPS)
        tl.store(O + at, _weighted(x * scale, gamma, beta, cols, N), inside)
    else:
        # Each step's mean and squares are merged into those so far, which cancels nothing.
        shifted_mean = tl.zeros((ROWS, 1), tl.float32)
        squares = tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, N, COLS):
            at, cols, inside = _place(first, M, N, ROWS, COLS)
            x = _shifted(X + at, inside, shift)
            count = tl.minimum(COLS, N - first)
            own = tl.sum(x, 1, keep_dims=True) / count
            x = tl.where(inside, x - own, 0.0)
            step = (own - shifted_mean) * (count / (first + count))
            squares += tl.sum(x * x, 1, keep_dims=True) + (own - shifted_mean) * step * first
            shifted_mean += step
        scale = 1 / tl.sqrt(squares / N + EPS)
        for first in range(0, N, COLS):
            at, cols, inside = _place(first, M, N, ROWS, COLS)
            x = _shifted(X + at, inside, shift)
            tl.store(O + at, _weighted((x - shifted_mean) * scale, gamma, beta, cols, N), inside)
    if mean is not None:
        is_row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None] < M
        tl.store(mean + rows, shift + shifted_mean, is_row)
        tl.store(rstd + rows, scale, is_row)


@triton.jit
def softmax(
    X: tl.tensor,
    O: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    if N <= COLS:
        at, _, inside = _place(0, M, N, ROWS, COLS)
        x = tl.where(inside, tl.load(X + at, inside).to(tl.float32), -float("inf"))
        weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
        tl.store(O + at, weights * (1 / tl.sum(weights, 1, keep_dims=True)), inside)
    else:
        # A finite start keeps NaN away from a row whose first steps are all -inf.
        top = tl.full((ROWS, 1), LOWEST, tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, N, COLS):
            at, _, inside = _place(first, M, N, ROWS, COLS)
            x = tl.where(inside, tl.load(X + at, inside).to(tl.float32), -float("inf"))
            higher = tl.maximum(top, tl.max(x, 1, keep_dims=True))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher), 1, keep_dims=True)
            top = higher
        for first in range(0, N, COLS):
            at, _, inside = _place(first, M, N, ROWS, COLS)
            x = tl.load(X + at, inside, 0.0).to(tl.float32)
            tl.store(O + at, tl.exp(x - top) * (1 / total), inside)
