"""Attention's online softmax, on a CPU's vectors and on the fragments of tensor cores.

Both keep `row_max` and `row_sum` over the steps so far, as FlashAttention does. `row_max` starts at
the lowest finite value, which keeps NaN from a row whose first steps are all masked.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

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
    once,
    otherwise,
    select,
    serial,
    unroll,
    vector_of,
    when,
)

LOG2_E = math.log2(math.e)
LOWEST = float(np.finfo(np.float32).min)
_LARGEST_SUM = 2.0**12  # Of a thread's probabilities in one step, under an earlier `row_max`.
_HUGE = 2.0**24


class Functions(NamedTuple):
    """Those of one kind of device. `exp2` is for numbers up to 0."""

    exp2: Callable[[Value], Value]
    log2: Callable[[Value], Value]
    tanh: Callable[[Value], Value]
    reciprocal: Callable[[Value], Value]


CPU = Functions(lambda x: vectors.exp2(x, 1.0), vectors.log2, vectors.tanh, lambda x: 1.0 / x)
GPU = Functions(cuda.exp2, cuda.log2, cuda.tanh, lambda x: apply(T.cuda.fdividef, 1.0, x))


class Ending(NamedTuple):
    """What is left to do for a row after its last step."""

    scale: Value  # For its outputs. Those of a row without keys are zeros, and stay so.
    lse: Callable[[], Value]
    row_sum: Value


def finish(row_max: Value, row_sum: Value, sink: Value | None, f: Functions) -> Ending:
    """`row_max` is scaled and to base 2. A sink is one more logit, which has no value."""
    row_max, row_sum, row_scale = let(row_max), let(row_sum), None
    if sink is not None:
        sink = let(sink * LOG2_E)
        new_max = let(maximum(row_max, sink))
        row_scale = let(f.exp2(row_max - new_max))
        row_max, row_sum = new_max, let(row_sum * row_scale + f.exp2(sink - new_max))
    scale = f.reciprocal(select(row_sum > 0.0, row_sum, 1.0))
    scale = once(scale if row_scale is None else scale * row_scale)
    return Ending(scale, lambda: (row_max + f.log2(row_sum)) * math.log(2), row_sum)


class VectorSoftmax:
    """Each query has a lane of its own, so nothing crosses the lanes.

    Scores are scaled only once their maximum is subtracted, so that no finite score overflows.
    """

    def __init__(self, tile: vectors.TileShape, scale_log2: Value) -> None:
        self._scale_log2 = scale_log2
        self._strips = list(map(tile.strip, range(tile.strips)))
        self.row_max = allocate(vector_of("float32", tile.lanes), tile.strips)
        self.row_sum = allocate(vector_of("float32", tile.lanes), tile.strips)
        self.row_max.fill(LOWEST)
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

    def finish(self, strip: int, sink: Value | None) -> Ending:
        row_max = self.row_max[strip]
        scaled = row_max * vectors.splat(self._scale_log2, row_max.lanes)
        return finish(let(select(scaled < LOWEST, LOWEST, scaled)), self.row_sum[strip], sink, CPU)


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
        self.row_max.fill(LOWEST)
        self.row_sum.fill(0)
        self.largest_sum = Variable("float32", _LARGEST_SUM)

    def start(self) -> None:
        """The first step, from `acc_s` to `probabilities`."""
        self._with_new_max(self.probabilities, rescales=False)
        self._add_sums()

    def online_softmax(self, await_product: Callable[[], None], zero: Value) -> None:
        """A later step, while the tensor cores add the last one's product to `acc_o`.

        ptxas mustn't know that `zero` is 0. It would keep the new probabilities in the registers of
        the last, and then wait for each wgmma.
        """
        own = allocate("uint32", len(self.probabilities))
        self._exponentiate(own)
        # NaN in one of a thread's rows must not hide an overflow in the other.
        with when(cuda.fails_in_any_lane(self.step_sum[0] + self.step_sum[1] <= self.largest_sum)):
            await_product()
            self._with_new_max(own, rescales=True)
        await_product()
        for word in unroll(len(own)):
            self.probabilities[word] = own[word] ^ zero.to("uint32")
        self._add_sums()

    def _with_new_max(self, probabilities: Buffer, rescales: bool) -> None:
        self._raise_max(rescales)
        with when(cuda.in_any_lane(_is_huge(self.row_max[0]) | _is_huge(self.row_max[1]))):
            self.largest_sum.set(-1)
            self._exponentiate(probabilities, rounded=True)
        with otherwise():
            self._exponentiate(probabilities)

    def _add_sums(self) -> None:
        for row in unroll(2):
            self.row_sum[row] += self.step_sum[row]
        cuda.pin(self._acc_o, self.probabilities)

    def finish(self, row: int, sink: Value | None) -> Ending:
        row_sum = self.whole_sum(row)
        return finish(self.row_max[row], row_sum, sink, GPU)

    def whole_sum(self, row: Int) -> Value:
        """Over the four threads that share the row."""
        row_sum = Variable("float32", self.row_sum[row])
        cuda.across_lanes(row_sum, operator.add, 4)
        return row_sum

    def _exponentiate(self, probabilities: Buffer, rounded: bool = False) -> None:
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
            cuda.round_pair(self._dtype, probabilities[word], pair[0], pair[1])

    def _raise_max(self, rescales: bool) -> None:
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
            for i in unroll(len(self._acc_o) // 2) if rescales else ():
                self._acc_o[i // 2 * 4 + row * 2 + i % 2] *= row_scale


def _is_huge(row_max: Value) -> Value:
    return (apply(T.fabs, row_max) > _HUGE) & (row_max > LOWEST)
