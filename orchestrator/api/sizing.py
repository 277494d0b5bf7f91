"""The config keys that make an op take arrays of given shapes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from orchestrator.ops.base import Shape


class Sizing(NamedTuple):
    keys: dict[str, object]
    stack: Shape | None = None  # The caller's leading axes, where the op has them as one.


def sizing(op: str, shapes: Sequence[Shape]) -> Sizing:
    if op not in _OPS:
        raise ValueError(f"the sizes of op={op} don't follow from its arrays: pass sizes=FUNCTION")
    names, least, rule = _OPS[op]
    if not least <= len(shapes) <= len(names):
        raise TypeError(f"{op} takes the arrays {', '.join(names)}, and got {len(shapes)}")
    for name, shape in zip(names, shapes, strict=False):
        if not shape or 0 in shape:
            raise ValueError(f"{name} has the shape {shape}, and needs positive sizes")
    try:
        return rule(*shapes)
    except _MisfitError as error:
        given = ", ".join(f"{name} {shape}" for name, shape in zip(names, shapes, strict=False))
        raise ValueError(f"{op} takes {error}, and got {given}") from None


class _MisfitError(Exception):
    pass


def _stacked(stack: Shape, **keys: object) -> Sizing:
    """Of several leading axes, the last has the heads."""
    own = {f"op.{key}": value for key, value in keys.items()}
    return Sizing({"batch": math.prod(stack[:-1]), "heads": math.prod(stack[-1:])} | own, stack)


def _product(w: Shape, i: Shape) -> Sizing:
    stacks = {w[:-2], i[:-2]} - {()}
    if min(len(w), len(i)) < 2 or w[-1] != i[-1] or len(stacks) > 1:
        raise _MisfitError("W as (..., m, k) and I as (..., n, k), or either as one matrix")
    stack = next(iter(stacks), ())
    shared = {"shared_w": w[:-2] != stack, "shared_i": i[:-2] != stack}
    return _stacked(stack, m=w[-2], n=i[-2], k=w[-1], **shared)


def _matmul(a: Shape, b: Shape) -> Sizing:
    if min(len(a), len(b)) < 2 or a[-1] != b[-2] or a[:-2] != b[:-2]:
        raise _MisfitError("A as (..., m, k) and B as (..., k, n)")
    return _stacked(a[:-2], m=a[-2], n=b[-1], k=a[-1], layout="NN")


def _attention(q: Shape, k: Shape, v: Shape) -> Sizing:
    if len(q) != 4 or len(k) != 4 or k != v or q[::3] != k[::3]:
        raise _MisfitError("(batch, heads, tokens, head_dim), with K and V alike")
    keys = {"batch": q[0], "heads": q[1], "head_dim": q[3], "seq_len": q[2], "op.kv_len": k[2]}
    return Sizing({**keys, "op.kv_heads": None if k[1] == q[1] else k[1]})


def _layernorm(x: Shape, *weights: Shape) -> Sizing:
    if any(weight != x[-len(weights[0]) :] for weight in weights):
        raise _MisfitError("gamma and beta in the shape of the last axes of X")
    keys = {"op.shape": list(x), "op.gamma": len(weights) > 0, "op.beta": len(weights) > 1}
    return Sizing(keys | ({"op.axes": len(weights[0])} if weights else {}))


def _conv2d(x: Shape, w: Shape) -> Sizing:
    if len(x) != 4 or len(w) != 4 or x[1] % w[1]:
        raise _MisfitError("X as NCHW and W as OIHW")
    sides = dict(zip(("batch", "in_channels", "height", "width"), x, strict=True))
    keys = {**sides, "out_channels": w[0], "kernel": list(w[2:]), "groups": x[1] // w[1]}
    return Sizing({f"op.{key}": value for key, value in keys.items()})


# The names of its arrays, how many it needs at least, and its rule.
_OPS: dict[str, tuple[Sequence[str], int, Callable[..., Sizing]]] = {
    **dict.fromkeys(("sddmm", "spmm", "masked_matmul"), ("WI", 2, _product)),
    "matmul": ("AB", 2, _matmul),
    "attention": ("QKV", 3, _attention),
    "layernorm": (("X", "gamma", "beta"), 1, _layernorm),
    "softmax": ("X", 1, lambda x: Sizing({"op.shape": list(x)})),
    "conv2d": ("XW", 2, _conv2d),
}
