"""The softcap, ALiBi and the bias, for TVM's kernels of both passes and on both devices."""

import math
from typing import NamedTuple

from orchestrator.kernels.attention.arguments import Arguments, ScoreOptions, wide
from orchestrator.kernels.common.ir import Value, constant, let, maximum, select
from orchestrator.kernels.common.softmax import LOG2_E, Functions
from orchestrator.kernels.common.vectors import splat


class Row(NamedTuple):
    """What the options need to know of one of a job's rows. Each is 0 if its option is off."""

    position: Value  # As the visited tokens count theirs.
    slope: Value
    bias_start: Value


class Scores:
    """Where an option changes the scores, they come out scaled and to base 2."""

    def __init__(self, a: Arguments, options: ScoreOptions, f: Functions, by_key: bool) -> None:
        self._a, self.options, self._tanh, self._by_key = a, options, f.tanh, by_key
        # What the softmax must still multiply them by.
        self.scale_log2 = constant(1.0, "float32") if options.changes_scores else a.scale_log2

    def row(self, sequence: Value, head: Value, token: Value) -> Row:
        a, row = self._a, Row(*(constant(0, dtype) for dtype in ("int32", "float32", "int64")))
        if self.options.alibi:
            slope = a.slopes[wide(sequence) * a.slopes_batch_stride + wide(head)] * LOG2_E
            position = token - a.first_query if self._by_key else token + a.first_query
            row = row._replace(position=let(position), slope=let(slope))
        if self.options.bias:
            start = wide(sequence) * a.bias_batch_stride + wide(head) * a.bias_head_stride
            stride = a.bias_key_stride if self._by_key else a.bias_query_stride
            row = row._replace(bias_start=let(start + wide(token) * stride))
        return row

    def bias(self, start: Value, column: Value) -> Value:
        a = self._a
        stride = a.bias_query_stride if self._by_key else a.bias_key_stride
        return a.bias[start + wide(column) * stride].to("float32")

    def changed(
        self, product: Value, slope: Value, distance: Value, bias: Value | None
    ) -> tuple[Value, Value | None]:
        """The score, and the softcap's derivative. What the mask has set to -inf stays so."""
        a, product, derivative = self._a, let(product), None
        score = product * splat(a.scale_log2, product.lanes)
        if self.options.softcap:
            capped = self._tanh(product * splat(a.softcap_scale, product.lanes))
            score, derivative = capped * splat(a.softcap_log2, product.lanes), 1.0 - capped * capped
        if self.options.alibi:
            score -= slope * maximum(distance, 0 - distance).to("float32")
        if bias is not None:
            score += bias * LOG2_E
        return let(select(product == -math.inf, product, score)), derivative
