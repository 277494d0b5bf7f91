"""Attention and its gradients by their definitions, on NumPy or torch, in strips of rows."""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from orchestrator.masks.mask import WHOLE, Mask, as_matrix
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.reference import Upload

_SCORES_AT_ONCE, _ROWS_AT_ONCE = 2**23, 256


class _Strip(NamedTuple):
    """The keys of the blocks that some rows keep."""

    rows: slice
    width: int
    keys: Array | slice
    entries: Array | None  # Of the mask's palette, unless all of the blocks are whole.


class _Softmax(NamedTuple):
    """Of one strip, for some heads. The probabilities are `weights` / `total`."""

    queries: tuple[slice, slice]  # Its place in Q.
    keys: tuple[Any, Any]  # Its place in K.
    weights: Array
    total: Array  # A column, as `shift` is.
    shift: Array | float
    derivative: Array | None  # Of the softcap.


class PlainAttention:
    """It computes in the inputs' own type. Its arrays have sequences and heads as one axis."""

    def __init__(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> None:
        self._problem, self._mask = problem, problem.masks["output"]
        self._op: Any = problem.op
        self._inputs, self._upload = inputs, upload
        self.q, self.k, self.v = (_stacked(inputs[name]) for name in "QKV")
        self._library: Any = np if isinstance(self.q, np.ndarray) else sys.modules["torch"]
        self._palette = functools.cache(lambda: upload(self._mask.palette))

    def output(self, matrices: range, top: int, bottom: int) -> tuple[Array, Array]:
        """O and the log-sum-exp of these rows, for matrices of one layout."""
        out = self._library.zeros_like(self.q[_sliced(matrices), top:bottom])
        lse = self._library.zeros_like(out[..., :1])
        for part in self._softmaxes(matrices, top, bottom):
            (heads, rows), divisor = part.queries, part.total + (part.total == 0)
            first = matrices.index(heads.start)
            at = slice(first, first + len(part.total)), slice(rows.start - top, rows.stop - top)
            out[at] = part.weights @ self.v[part.keys] / divisor
            with np.errstate(divide="ignore"):
                lse[at] = self._library.log(part.total) + part.shift
        return out, lse[..., 0]

    def outputs(self) -> dict[str, Array]:
        out, lse = (self._library.zeros_like(x) for x in (self.q, self.q[..., 0]))
        for matrices in map(self._problem.matrices_of, range(self._problem.layouts)):
            at = _sliced(matrices)
            out[at], lse[at] = self.output(matrices, 0, self._op.q_len)
        return {"O": out, "LSE": lse}

    def gradients(self, terms: "Terms | None" = None) -> dict[str, Array]:
        """It also adds up the `terms`."""
        op, do = self._op, _stacked(self._inputs["dO"])
        dq, dk, dv, dsinks = map(self._library.zeros_like, (self.q, self.k, self.v, self.q[..., 0]))
        members = op.group if self._mask.heads == 1 else 1
        for layout, member in np.ndindex(self._problem.layouts, members):
            # No two of these share a key head, so no place of dK is added to twice at once.
            matrices = self._problem.matrices_of(layout)[member::members]
            for part in self._softmaxes(matrices, 0, op.q_len):
                queries, keys, p = part.queries, part.keys, part.weights
                p /= (divisor := part.total + (part.total == 0))
                dv[keys] += p.swapaxes(1, 2) @ do[queries]
                if terms:
                    terms.add(p, queries, keys)
                ds = do[queries] @ self.v[keys].swapaxes(1, 2)
                ds *= p
                p *= (delta := ds.sum(2)[..., None])
                ds -= p
                if part.derivative is not None:
                    ds *= part.derivative
                dq[queries] = ds @ self.k[keys] * op.score_scale
                dk[keys] += ds.swapaxes(1, 2) @ self.q[queries] * op.score_scale
                if op.sinks:
                    sink = self._library.exp(self._of_heads("sinks", queries[0]) - part.shift)
                    dsinks[queries] = (-sink / divisor * delta)[..., 0]
        if not op.sinks:
            return {"dQ": dq, "dK": dk, "dV": dv}
        dsinks = dsinks.reshape(op.batch, op.heads, -1)
        if terms:
            terms.squares["dsinks"] = (dsinks**2).sum((0, 2))
        return {"dQ": dq, "dK": dk, "dV": dv, "dsinks": dsinks.sum((0, 2))}

    def _softmaxes(self, matrices: range, top: int, bottom: int) -> Iterator[_Softmax]:
        op, mask = self._op, self._mask
        layout = mask.layout(*divmod(matrices[0], op.heads))
        for strip in _strips(mask, layout, top, bottom, self._upload):
            kept, rows = None, strip.rows.stop - strip.rows.start
            if strip.entries is not None:
                lines = as_matrix(self._palette()[strip.entries])
                kept = lines[strip.rows.start % mask.block[0] :][:rows, : strip.width]
            step = max(1, _SCORES_AT_ONCE // ((rows + op.head_dim) * max(1, strip.width)))
            for first in range(0, len(matrices), step):
                yield self._softmax(matrices[first : first + step], strip, kept)

    def _softmax(self, matrices: range, strip: _Strip, kept: Array | None) -> _Softmax:
        op, library, queries = self._op, self._library, (_sliced(matrices), strip.rows)
        heads: Array = slice(matrices[0] // op.group, matrices[0] // op.group + 1)
        if len(matrices) > 1:
            heads = self._upload(np.array(matrices) // op.group)
            heads = heads if isinstance(strip.keys, slice) else heads[:, None]
        keys, derivative = (heads, strip.keys), None
        scores = self.q[queries] * op.score_scale @ self.k[keys].swapaxes(1, 2)
        if self._needs_no_shift():
            weights = library.exp(scores, out=scores)
            if kept is not None:
                weights *= kept
            return _Softmax(queries, keys, weights, weights.sum(2)[..., None], 0.0, None)
        if op.softcap:
            capped = library.tanh(scores / op.softcap)
            scores, derivative = capped * op.softcap, 1 - capped**2
        if op.alibi:
            positions = self._upload(np.arange(max(op.q_len, op.kv_len)))
            distances = positions[strip.rows, None] + op.first_query - positions[strip.keys]
            scores -= self._of_heads("slopes", queries[0]) * abs(distances)
        if op.bias:
            own = self._upload(np.array(matrices) % op.heads)
            scores += self._inputs["bias"][:, strip.rows][:, :, strip.keys][own]
        if kept is not None:
            scores = library.where(kept, scores, -math.inf)
        shift = library.amax(scores, 2)[..., None] if strip.width else scores.sum(2)[..., None]
        shift = library.where(shift > -math.inf, shift, 0)
        if op.sinks:
            shift = library.maximum(shift, sinks := self._of_heads("sinks", queries[0]))
        scores -= shift
        total = library.exp(scores, out=scores).sum(2)[..., None]
        total = total + library.exp(sinks - shift) if op.sinks else total
        return _Softmax(queries, keys, scores, total, shift, derivative)

    def _needs_no_shift(self) -> bool:
        """Plain scores of the check's inputs are far from what would overflow a float64."""
        return self.q.itemsize == 8 and not (self._op.scale or self._op.score_options)

    def _of_heads(self, name: str, matrices: slice) -> Array:
        heads = np.arange(matrices.start, matrices.stop, matrices.step) % self._op.heads
        return self._inputs[name][self._upload(heads)][:, None, None]


class Terms:
    """How large the terms are that cancel in a gradient. Its error goes by those, not by itself.

    dS = P (dP - delta) is near 0 where a query has one large weight, and a kernel has delta only
    from the rounded O. `squares` has the mean square that P delta alone gives a row of dQ or dK.
    """

    def __init__(self, inputs: dict[str, Array], scale: float) -> None:
        self._q, self._k, do = (
            (_stacked(inputs[n]) ** 2).mean(2)[..., None] for n in ("Q", "K", "dO")
        )
        self._do = do * inputs["Q"].shape[-1] * scale**2
        self.squares = {"dQ": self._q * 0, "dK": self._k * 0}

    def add(self, p: Array, queries: Any, keys: Any) -> None:
        square = p**2
        deltas = square.sum(2)[..., None] * self._do[queries]
        self.squares["dQ"][queries] = deltas * (square @ self._k[keys])
        self.squares["dK"][keys] += square.swapaxes(1, 2) @ (deltas * self._q[queries])


def _stacked(array: Array) -> Array:
    return array.reshape(-1, *array.shape[-2:])


def _sliced(matrices: range) -> slice:
    return slice(matrices.start, matrices[-1] + 1, matrices.step)


def _strips(mask: Mask, layout: int, top: int, bottom: int, upload: Upload) -> Iterator[_Strip]:
    """All are uploaded at once, because each upload waits for a GPU."""
    runs = [slice(at, min(bottom, at + _ROWS_AT_ONCE)) for at in range(top, bottom, _ROWS_AT_ONCE)]
    found = [mask.reach(layout, rows) for rows in runs]
    whole, start = upload(np.concatenate([part.ravel() for parts in found for part in parts])), 0
    for rows, (used, entries) in zip(runs, found, strict=True):
        middle, end = start + len(used), start + len(used) + entries.size
        is_one_range = len(used) > 0 and used[-1] - used[0] < len(used)
        keys = slice(int(used[0]), int(used[-1]) + 1) if is_one_range else whole[start:middle]
        own = None if (entries == WHOLE).all() else whole[middle:end].reshape(entries.shape)
        yield _Strip(rows, len(used), keys, own)
        start = end
