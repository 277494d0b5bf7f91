"""A callable that has a tuned kernel for each device and shape that it meets."""

import dataclasses
import importlib
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from orchestrator.api.call import SweepCall, overrides_of
from orchestrator.api.sizing import Sizing, sizing
from orchestrator.api.sweeping import one_kernel
from orchestrator.api.values import command_line
from orchestrator.ops.base import DType, Shape
from orchestrator.planning.planners import Layout
from orchestrator.runtime.hosts import CpuHost, device_name, device_of, dtype_name
from orchestrator.runtime.kernel import Kernel
from orchestrator.runtime.package import SIGNATURE_FILE, Package, package_in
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
        self,
        op: str,
        call: SweepCall,
        sizes: Callable[..., Mapping[str, Any]] | None,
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
        sized = Sizing(dict(self._sizes(*arrays))) if self._sizes else sizing(op, shapes)
        floats = {dtype for dtype in dtypes if dtype in _DTYPES}
        if not self._sizes and (len(set(dtypes)) > 1 or not floats):
            expected = f"should all be one of {', '.join(_DTYPES)}"
            raise TypeError(f"the arrays {expected}, and are {', '.join(dtypes)}")
        given = {text.partition("=")[0]: text for text in self._call.arguments}
        keys: dict[str, Any] = {"device": kind, "sweep.kernels": True, "++strict_masks": True}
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
