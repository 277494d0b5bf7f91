"""`tuned`: a callable that sizes an op from its arrays, and has a tuned kernel for each size."""

import dataclasses
import importlib
import math
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from orchestrator.api.call import SweepCall, overrides_of
from orchestrator.api.sweeping import command_line, one_kernel
from orchestrator.ops.base import DType, Shape
from orchestrator.planning.planners import Layout
from orchestrator.runtime.hosts import CpuHost, device_name, device_of
from orchestrator.runtime.kernel import Kernel
from orchestrator.runtime.package import SIGNATURE_FILE, Package, package_in
from orchestrator.util.arrays import dtype_name
from orchestrator.util.errors import as_value_error
from orchestrator.util.keys import digest

_DTYPES = get_args(DType)
_OFFSET = re.compile(r"\+*mask(\.args)?\.offset(=|$)")


def tuned(
    op: str = "sddmm",
    mask: Any = None,
    *,
    workdir: "str | os.PathLike[str]" = ".",
    sizes: Callable[..., Mapping[str, Any]] | None = None,
    overrides: Sequence[str] = (),
    **keys: Any,
) -> "Dispatcher":
    """A callable that tunes on its first call for each device, dtype and shape.

    `mask` is a pattern's name, a file's path, an array or a function. `keys` are config keys, such
    as `block`, and `overrides` are more of them as on the command line. `sizes` gets a call's
    arrays and gives config keys, for an op whose sizes don't follow from them.
    """
    if isinstance(overrides, str):
        raise TypeError("overrides should be a list of texts")
    folder = Path(workdir).expanduser().absolute()
    # With plan=auto, whether an output holds the dropped blocks would depend on the winner.
    chosen = {"plan": "tiles"} if op in ("sddmm", "masked_matmul") else {}
    chosen |= {"op": op, "tuning": "partial"} | ({} if mask is None else {"mask": mask}) | keys
    fixed = {key: tuple(v) if isinstance(v, list) else v for key, v in chosen.items()}
    with as_value_error():
        arguments, values = command_line(fixed, folder)
    call = SweepCall([*arguments, *overrides], folder, "tuned", values)
    return Dispatcher(op, call, sizes)


class Dispatcher:
    """Calls the kernel that suits its arrays, and tunes one if there is none. `tuned` makes it."""

    def __init__(
        self, op: str, call: SweepCall, sizes: Callable[..., Mapping[str, Any]] | None
    ) -> None:
        self._op, self._call, self._sizes = op, call, sizes
        self._kernels: dict[object, Kernel] = {}  # By devices, dtypes and shapes.
        self._shortcuts: dict[object, Kernel] = {}  # The same, in the words of the arrays.
        self._lock, self._start = threading.Lock(), os.getcwd()

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        return self.kernel(*arrays)(*arrays, out=out)

    def kernel(self, *arrays: Any) -> Kernel:
        """The one for such arrays."""
        try:
            mark = tuple([(array.shape, array.dtype, array.device) for array in arrays])
            kernel = self._shortcuts.get(mark)
        except (AttributeError, TypeError):  # DLPack promises none of these, nor a hash.
            return self._look_up(arrays)
        return kernel or self._shortcuts.setdefault(mark, self._look_up(arrays))

    def to_dense(self, out: Any) -> Any:
        shape = tuple(out.shape)
        fitting = {
            (kernel._signature.dense_shape, digest(kernel.blocks)): kernel
            for kernel in list(self._kernels.values())
            if kernel.output[0] == shape
        }
        if len(fitting) != 1:
            raise ValueError(
                f"{len(fitting) or 'none'} of the shapes so far give an output of {shape}: "
                "use kernel(*inputs).to_dense(out)"
            )
        return fitting.popitem()[1].to_dense(out)

    def _look_up(self, arrays: Sequence[Any]) -> Kernel:
        devices = {device_of(array, f"array {at + 1}") for at, array in enumerate(arrays)}
        if len(devices) > 1 or any(kind not in ("cpu", "cuda") for kind, _ in devices):
            places = " and ".join(map(device_name, sorted(devices)))
            raise ValueError(f"the arrays should be on one CPU or CUDA GPU, and are on {places}")
        device = next(iter(devices), ("cpu", 0))
        known = [a if hasattr(a, "shape") else _viewed(a, device[0]) for a in arrays]
        shapes, dtypes = [tuple(map(int, a.shape)) for a in known], list(map(dtype_name, known))
        mark = device, *shapes, *dtypes
        if mark not in self._kernels:
            with self._lock:
                if mark not in self._kernels:
                    self._kernels[mark] = self._tune(arrays, device, shapes, dtypes)
        return self._kernels[mark]

    def _tune(
        self, arrays: Sequence[Any], device: tuple[str, int], shapes: list[Shape], dtypes: list[str]
    ) -> Kernel:
        op, (kind, index) = self._op, device
        sized = _Sizing(dict(self._sizes(*arrays))) if self._sizes else sizing(op, shapes)
        if op == "attention":  # The log-sum-exp, the slopes and the sinks are always float32.
            dtypes = dtypes[:3]
        floats = {dtype for dtype in dtypes if dtype in _DTYPES}
        if not self._sizes and (len(set(dtypes)) > 1 or not floats):
            expected = f"should all be one of {', '.join(_DTYPES)}"
            raise TypeError(f"the arrays {expected}, and are {', '.join(dtypes)}")
        given = {text.partition("=")[0]: text for text in self._call.arguments}
        keys: dict[str, Any] = {"device": kind, "sweep.kernels": True, "++strict_masks": True}
        if (
            op == "spmm"
            and not self._sizes
            and not any("op.by_entry" in k for k in (*given, *sized.keys))
        ):
            keys["op.by_entry"] = False  # The caller's W is dense.
        keys |= {"dtype": floats.pop()} if len(floats) == 1 else {}
        if op == "attention" and kind == "cuda" and "backend" not in given:
            keys["backend"] = "triton"
        if op == "attention" and any(map(_OFFSET.match, given)) and "op.q_offset" not in given:
            keys["op.q_offset"] = 0  # The mask has an offset of its own, perhaps of 0.
        if kind == "cuda":
            gpu = importlib.import_module("torch").cuda.get_device_properties(index)
            uuid = f"{'MIG' if ' MIG ' in gpu.name else 'GPU'}-{gpu.uuid}"
            keys["++hydra.job.env_set.CUDA_VISIBLE_DEVICES"] = uuid
        arguments = [*self._call.arguments, *overrides_of(sized.keys | keys)]
        call = dataclasses.replace(self._call, arguments=arguments, directory=self._start)
        with one_kernel(call) as (row, folder), as_value_error():
            if not (folder / SIGNATURE_FILE).exists():
                raise ValueError(f"backend={row['backend']} gives no kernel to take")
            package = package_in(folder)
        return Kernel(package if sized.stack is None else _restacked(package, sized.stack))


def _viewed(array: Any, kind: str) -> Any:
    if kind == "cpu":
        return CpuHost().adopt(array, "an array")
    return importlib.import_module("torch").from_dlpack(array)


def _restacked(package: Package, stack: Shape) -> Package:
    """With the caller's leading axes. A size that a mask's file has set stays, and so misfits."""

    def spread(shape: Shape) -> Shape:
        fits = len(shape) == 3 and shape[0] == np.prod(stack)
        return (*stack, *shape[1:]) if fits else shape

    signature = package.signature
    inputs = tuple(dataclasses.replace(o, shape=spread(o.shape)) for o in signature.inputs)
    output, dense = signature.output, spread(signature.dense_shape)
    if signature.layout is Layout.MATRIX:
        output = dataclasses.replace(output, shape=dense)
    signature = dataclasses.replace(signature, inputs=inputs, output=output, dense_shape=dense)
    return dataclasses.replace(package, signature=signature)


class _Sizing(NamedTuple):
    keys: dict[str, object]
    stack: Shape | None = None  # The caller's leading axes, where the op has them as one.


def sizing(op: str, shapes: Sequence[Shape]) -> _Sizing:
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
    except ValueError as error:
        given = ", ".join(f"{name} {shape}" for name, shape in zip(names, shapes, strict=False))
        raise ValueError(f"{op} takes {error}, and got {given}") from None


def _stacked(stack: Shape, **keys: object) -> _Sizing:
    """Of several leading axes, the last has the heads."""
    own = {f"op.{key}": value for key, value in keys.items()}
    return _Sizing({"batch": math.prod(stack[:-1]), "heads": math.prod(stack[-1:])} | own, stack)


def _product(w: Shape, i: Shape) -> _Sizing:
    if len(w) == 1 and len(i) > 1:  # The values of the mask's entries. The mask sets m and k.
        return _stacked(i[:-2], n=i[-2], shared_w=True, by_entry=True)
    stacks = {w[:-2], i[:-2]} - {()}
    if min(len(w), len(i)) < 2 or w[-1] != i[-1] or len(stacks) > 1:
        raise ValueError("W as (..., m, k) and I as (..., n, k), or either as one matrix")
    stack = next(iter(stacks), ())
    shared = {"shared_w": w[:-2] != stack, "shared_i": i[:-2] != stack}
    return _stacked(stack, m=w[-2], n=i[-2], k=w[-1], **shared)


def _linear(w: Shape, i: Shape, bias: Shape) -> _Sizing:
    if len(w) != 2 or i[1:] != w[1:] or bias != w[:1]:
        raise ValueError("W as (m, k), I as (n, k) and bias as (m,)")
    return _Sizing({"op.m": w[0], "op.n": i[0], "op.k": w[1]})


def _matmul(a: Shape, b: Shape) -> _Sizing:
    if min(len(a), len(b)) < 2 or a[-1] != b[-2] or a[:-2] != b[:-2]:
        raise ValueError("A as (..., m, k) and B as (..., k, n)")
    return _stacked(a[:-2], m=a[-2], n=b[-1], k=a[-1], layout="NN")


def _attention(q: Shape, k: Shape, v: Shape, *others: Shape) -> _Sizing:
    if len(q) != 4 or len(k) != 4 or k != v or q[::3] != k[::3]:
        raise ValueError("(batch, heads, tokens, head_dim), with K and V alike")
    keys = {"batch": q[0], "heads": q[1], "head_dim": q[3], "seq_len": q[2], "op.kv_len": k[2]}
    return _Sizing({**keys, "op.kv_heads": None if k[1] == q[1] else k[1]})


def _layernorm(x: Shape, *weights: Shape) -> _Sizing:
    if any(weight != x[-len(weights[0]) :] for weight in weights):
        raise ValueError("gamma and beta in the shape of the last axes of X")
    keys = {"op.shape": list(x), "op.gamma": len(weights) > 0, "op.beta": len(weights) > 1}
    return _Sizing(keys | ({"op.axes": len(weights[0])} if weights else {}))


def _conv2d(x: Shape, w: Shape) -> _Sizing:
    if len(x) != 4 or len(w) != 4 or x[1] % w[1]:
        raise ValueError("X as NCHW and W as OIHW")
    sides = dict(zip(("batch", "in_channels", "height", "width"), x, strict=True))
    keys = {**sides, "out_channels": w[0], "kernel": list(w[2:]), "groups": x[1] // w[1]}
    return _Sizing({f"op.{key}": value for key, value in keys.items()})


# The names of its arrays, how many it needs at least, and its rule.
_OPS: dict[str, tuple[Sequence[str], int, Callable[..., _Sizing]]] = {
    **dict.fromkeys(("sddmm", "spmm", "masked_matmul"), ("WI", 2, _product)),
    "linear": (("W", "I", "bias"), 3, _linear),
    "matmul": ("AB", 2, _matmul),
    "attention": (("Q", "K", "V", "slopes", "bias", "sinks", "O", "LSE", "dO"), 3, _attention),
    "layernorm": (("X", "gamma", "beta"), 1, _layernorm),
    "softmax": ("X", 1, lambda x: _Sizing({"op.shape": list(x)})),
    "conv2d": ("XW", 2, _conv2d),
}
