"""The unscheduled function of a problem. Those of the dense ops compute in float32."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import te, topi

from orchestrator.ops.base import Problem
from orchestrator.ops.expr import Expr
from orchestrator.ops.functions import renamed
from orchestrator.ops.gemm import Conv2d, Matmul
from orchestrator.ops.norm import Layernorm, Softmax

Inputs = dict[str, te.Tensor]
Element = Callable[..., Any]


def function_of(problem: Problem) -> tvm.tirx.PrimFunc:
    op = problem.op
    if isinstance(op, Expr):
        return tvm.ir.load_json(op.expression.function)
    shapes = op.input_shapes()
    if op.family == "rows":
        _, m, n = op.output_shape()
        shapes = {name: (m, n) if name == "X" else (n,) for name in shapes}
    inputs = {name: te.placeholder(shape, problem.dtype, name) for name, shape in shapes.items()}
    result = _BY_NAME[op.name](op, inputs)
    if problem.dtype != "float32":
        wide = result
        result = te.compute(wide.shape, lambda *at: wide[at].astype(problem.dtype), "rounded")
    return renamed(te.create_prim_func([*inputs.values(), result]))


def _wide(value: Any) -> Any:
    return value.astype("float32")


def _matmul(op: Matmul, inputs: Inputs) -> te.Tensor:
    k = te.reduce_axis((0, op.k))

    def factor(name: str, h: Any, row: Any, col: Any) -> Any:
        return _wide(inputs[name][(h, col, row) if op.is_transposed(name) else (h, row, col)])

    return te.compute(
        op.output_shape(), lambda h, i, j: te.sum(factor("A", h, i, k) * factor("B", h, k, j), k)
    )


def _conv2d(op: Conv2d, inputs: Inputs) -> te.Tensor:
    (sy, sx), (py, px), (dy, dx) = map(op.pair, ("stride", "padding", "dilation"))
    x, w = inputs["X"], inputs["W"]
    padded = topi.nn.pad(x, (0, 0, py, px)) if py or px else x
    c, ky, kx = (te.reduce_axis((0, side)) for side in w.shape[1:])

    def element(b: Any, o: Any, i: Any, j: Any) -> Any:
        group = o // (op.out_channels // op.groups) if op.groups > 1 else 0
        tap = padded[b, group * w.shape[1] + c, i * sy + ky * dy, j * sx + kx * dx]
        return te.sum(_wide(tap) * _wide(w[o, c, ky, kx]), (c, ky, kx))

    return te.compute((op.batch, op.out_channels, *op.image), element)


def _by_row(x: te.Tensor, reduce: Element, term: Element) -> te.Tensor:
    j = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda i: reduce(term(i, j), j))


def _layernorm(op: Layernorm, inputs: Inputs) -> te.Tensor:
    x = inputs["X"]
    share = 1 / int(x.shape[1])

    def shifted(i: Any, j: Any) -> Any:
        """A large mean costs a sum of these no digits."""
        return _wide(x[i, j]) - _wide(x[i, 0])

    total = _by_row(x, te.sum, shifted)

    def centred(i: Any, j: Any) -> Any:
        return shifted(i, j) - total[i] * share

    squares = _by_row(x, te.sum, lambda i, j: centred(i, j) * centred(i, j))

    def element(i: Any, j: Any) -> Any:
        value = centred(i, j) * te.rsqrt(squares[i] * share + op.eps)
        value = value * _wide(inputs["gamma"][j]) if op.gamma else value
        return value + _wide(inputs["beta"][j]) if op.beta else value

    return te.compute(x.shape, element)


def _softmax(op: Softmax, inputs: Inputs) -> te.Tensor:
    x = inputs["X"]
    top = _by_row(x, te.max, lambda i, j: _wide(x[i, j]))
    weights = te.compute(x.shape, lambda i, j: te.exp(_wide(x[i, j]) - top[i]))
    total = _by_row(x, te.sum, lambda i, j: weights[i, j])
    return te.compute(x.shape, lambda i, j: weights[i, j] / total[i])


_BY_NAME: dict[str, Callable[[Any, Inputs], te.Tensor]] = {
    "matmul": _matmul,
    "conv2d": _conv2d,
    "layernorm": _layernorm,
    "softmax": _softmax,
}
