"""Attention's online softmax, on a CPU's vectors and on the fragments of tensor cores.

Both keep `row_max` and `row_sum` over the steps so far, as FlashAttention does. `row_max` starts at
the lowest finite value, which keeps NaN from a row whose first steps are all masked.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from orchestrator.kernels.common import cuda, vectors
from orchestrator.kernels.common.cuda import ptx
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    T,
    Value,
    Variable,
    allocate,
    apply,
    let,
    maximum,
    otherwise,
    select,
    serial,
    unroll,
    vector_of,
    when,
)

_LOWEST = float(np.finfo(np.float32).min)
_LARGEST_SUM = 2.0**12  # Of a thread's probabilities in one step, under an earlier `row_max`.
_HUGE = 2.0**24


class VectorSoftmax:
    """Each query has a lane of its own, so nothing crosses the lanes.

    Scores are scaled only once their maximum is subtracted, so that no finite score overflows.
    """

    def __init__(self, tile: vectors.TileShape, scale_log2: Value) -> None:
        self._scale_log2 = scale_log2
        self._strips = list(map(tile.strip, range(tile.strips)))
        self.row_max = allocate(vector_of("float32", tile.lanes), tile.strips)
        self.row_sum = allocate(vector_of("float32", tile.lanes), tile.strips)
        self.row_max.fill(_LOWEST)
        self.row_sum.fill(0)

    def online_softmax(self, scores: Buffer) -> list[Value]:
        """Turn scores, a row for each key, into probabilities. Returns each strip's scale for O."""
        row_max, row_sum, strips = self.row_max, self.row_sum, list(enumerate(self._strips))
        previous_max = [let(row_max[v]) for v, _ in strips]
        for key in serial(len(scores)):
            for v, strip in strips:
                row_max[v] = maximum(row_max[v], scores[key, strip])
        row_scale = []
        for v, _ in strips:
            row_scale.append(vectors.exp2(previous_max[v] - row_max[v], self._scale_log2))
            row_sum[v] *= row_scale[v]
        for key in serial(len(scores)):
            for v, strip in strips:
                probability = vectors.exp2(scores[key, strip] - row_max[v], self._scale_log2)
                scores[key, strip] = probability
                row_sum[v] += probability
        return row_scale

    def final_scale(self, strip: int) -> Value:
        """A query without keys has outputs of zero, which this leaves so."""
        return 1.0 / maximum(self.row_sum[strip], 1e-30)


class FragmentSoftmax:
    """A thread has a quarter of two rows. Its register i belongs to row i // 2 % 2.

    The softmax needs no exact maximum, only a `row_max` that keeps the probabilities in range. So a
    step first tries the last one, and looks for a new one only if their sum comes out too large.

    `row_max` is a rounded product, and a fused multiply-add subtracts it from an exact one. Past
    2^24 the difference could take the probabilities out of range. A warp that meets such a maximum
    rounds its products too, and looks for a new one in each step from then on.
    """

    def __init__(self, acc_s: Buffer, acc_o: Buffer, dtype: str, scale_log2: Value) -> None:
        self._acc_s, self._acc_o, self._dtype = acc_s, acc_o, dtype
        self._scale_log2 = scale_log2
        self.probabilities = allocate("uint32", len(acc_s) // 2)  # In pairs, as wgmma takes them.
        self.row_max = allocate("float32", 2)
        self.row_sum = allocate("float32", 2)
        self.step_sum = allocate("float32", 2)
        self.row_max.fill(_LOWEST)
        self.row_sum.fill(0)
        self.largest_sum = Variable("float32", _LARGEST_SUM)

    def online_softmax(self, step: Value) -> None:
        """From `acc_s` to `probabilities`. It rescales `acc_o` if the maximum changes."""
        step_sum = self.step_sum
        step_sum[0], step_sum[1] = math.inf, 0
        with when(step > 0):
            self._exponentiate()
        # NaN in one of a thread's rows must not hide an overflow in the other.
        with when(cuda.fails_in_any_lane(step_sum[0] + step_sum[1] <= self.largest_sum)):
            self._raise_max()
            with when(cuda.in_any_lane(_is_huge(self.row_max[0]) | _is_huge(self.row_max[1]))):
                self.largest_sum.set(-1)
                self._exponentiate(rounded=True)
            with otherwise():
                self._exponentiate()
        for row in unroll(2):
            self.row_sum[row] += step_sum[row]
        cuda.pin(self._acc_o, self.probabilities)

    def finalize(self) -> Callable[[Value], Value]:
        """The normalised output in each register of `acc_o`. A query without keys gets zeros."""
        row_scale = allocate("float32", 2)
        for row in unroll(2):
            row_sum = self.whole_sum(row)
            row_scale[row] = apply(T.cuda.fdividef, 1.0, select(row_sum > 0, row_sum, 1))
        return lambda register: self._acc_o[register] * row_scale[register // 2 % 2]

    def whole_sum(self, row: Int) -> Value:
        """Over the four threads that share the row."""
        row_sum = Variable("float32", self.row_sum[row])
        cuda.across_lanes(row_sum, operator.add, 4)
        return row_sum

    def _exponentiate(self, rounded: bool = False) -> None:
        pair, scale = allocate("float32", 2), self._scale_log2
        for word in unroll(len(self.probabilities)):
            for i in unroll(2):
                if rounded:
                    ptx("mul.rn.f32", pair[i], self._acc_s[word * 2 + i], scale)
                scaled = pair[i] if rounded else self._acc_s[word * 2 + i] * scale
                ptx("ex2.approx.ftz.f32", pair[i], scaled - self.row_max[word % 2])
            with when(word < 2):
                self.step_sum[word] = pair[0] + pair[1]
            with otherwise():
                self.step_sum[word % 2] += pair[0] + pair[1]
            cuda.round_pair(self._dtype, self.probabilities[word], pair[0], pair[1])

    def _raise_max(self) -> None:
        scores = self._acc_s
        for row in unroll(2):
            new_max = Variable("float32", maximum(*scores.slice(row * 2, 2)))
            for octet in unroll(1, len(scores) // 4):
                new_max.set(maximum(new_max, maximum(*scores.slice(octet * 4 + row * 2, 2))))
            cuda.across_lanes(new_max, maximum, 4)
            new_max.set(maximum(self.row_max[row], new_max * self._scale_log2))
            row_scale = Variable("float32")
            ptx("ex2.approx.ftz.f32", row_scale, self.row_max[row] - new_max)
            self.row_max[row] = new_max
            self.row_sum[row] *= row_scale
            for i in unroll(len(self._acc_o) // 2):
                self._acc_o[i // 2 * 4 + row * 2 + i % 2] *= row_scale


def _is_huge(row_max: Value) -> Value:
    return (apply(T.fabs, row_max) > _HUGE) & (row_max > _LOWEST)
