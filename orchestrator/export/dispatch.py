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
from numpy.typing import NDArray

from orchestrator import archive, child
from orchestrator.errors import as_value_error
from orchestrator.export.hosts import CpuHost, device_name, device_of, dtype_name
from orchestrator.export.kernel import Kernel
from orchestrator.export.package import SIGNATURE_FILE, Package, package_in
from orchestrator.export.sizing import Sizing, sizing
from orchestrator.files import write_atomically
from orchestrator.keys import digest
from orchestrator.ops.base import DType, Shape
from orchestrator.planning.base import Layout

_DTYPES = get_args(DType)
_MASKS_FOLDER = "kernelsweep-cache/masks"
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

    `mask` is a pattern's name, a file's path or an array. `keys` are config keys, such as `block`,
    and `overrides` are more of them as on the command line. `sizes` gets a call's arrays and gives
    config keys, for an op whose sizes don't follow from them.
    """
    if isinstance(overrides, str):
        raise TypeError("overrides should be a list of texts")
    folder = Path(workdir).expanduser().absolute()
    # With plan=auto, whether an output holds the dropped blocks would depend on the winner.
    chosen = {"plan": "tiles"} if op in ("sddmm", "masked_matmul") else {}
    chosen |= {"op": op, "tuning": "partial", "workdir": os.fspath(folder)}
    return Dispatcher(chosen | _mask_keys(mask, folder) | keys, list(overrides), sizes)


def _mask_keys(mask: Any, workdir: Path) -> dict[str, Any]:
    if mask is None or isinstance(mask, str):
        return {"mask": mask} if mask else {}
    if not isinstance(mask, os.PathLike):
        array = _as_numpy(mask)
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise TypeError("mask should be a pattern's name, a path, or an array with two axes")
        mask = workdir / _MASKS_FOLDER / f"{digest(array)[:32]}.npz"
        write_atomically(mask, archive.npz({"mask": array}), durably=False)
    return {"mask": "file", "mask.path": os.path.abspath(mask)}


def _as_numpy(mask: Any) -> NDArray[Any]:
    """Floats that NumPy cannot save, such as bfloat16, become float32, which holds them exactly."""
    if hasattr(mask, "detach"):
        mask = mask.detach().cpu().to_dense()
        mask = mask.float() if mask.is_floating_point() and mask.element_size() < 4 else mask
    array = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
    is_foreign = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_foreign else array


class Dispatcher:
    """`tuned` makes one."""

    def __init__(
        self,
        keys: dict[str, Any],
        overrides: list[str],
        sizes: Callable[..., Mapping[str, Any]] | None,
    ) -> None:
        self._keys, self._overrides, self._sizes = keys, overrides, sizes
        self._kernels: dict[object, Kernel] = {}  # By devices, dtypes and shapes.
        self._shortcuts: dict[object, Kernel] = {}  # The same, in the words of the arrays.
        self._lock, self._start = threading.Lock(), os.getcwd()

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        return self.kernel(*arrays)(*arrays, out=out)

    def kernel(self, *arrays: Any) -> Kernel:
        """The one for such arrays."""
        try:
            mark = tuple([(array.shape, array.dtype, array.device) for array in arrays])
            return self._shortcuts[mark]
        except KeyError:
            kernel = self._shortcuts[mark] = self._look_up(arrays)
            return kernel
        except (AttributeError, TypeError):  # DLPack promises none of these, nor a hash.
            return self._look_up(arrays)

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
        op, (kind, index) = self._keys["op"], device
        sized = Sizing(dict(self._sizes(*arrays))) if self._sizes else sizing(op, shapes)
        floats = {dtype for dtype in dtypes if dtype in _DTYPES}
        if not self._sizes and (len(set(dtypes)) > 1 or not floats):
            wish = f"should all be one of {', '.join(_DTYPES)}"
            raise TypeError(f"the arrays {wish}, and are {', '.join(dtypes)}")
        keys: dict[str, Any] = {"backend": "triton"} if (op, kind) == ("attention", "cuda") else {}
        keys |= self._keys | sized.keys | {"device": kind, "sweep.kernels": True}
        keys |= {"++strict_masks": True}
        if op == "attention" and any(map(_OFFSET.match, [*keys, *self._overrides])):
            keys.setdefault("op.q_offset", 0)  # The mask has an offset of its own, perhaps of 0.
        keys |= {"dtype": floats.pop()} if len(floats) == 1 else {}
        arguments = [*map(child.override, keys, keys.values()), *self._overrides]
        environment = {}
        if kind == "cuda":
            gpu = importlib.import_module("torch").cuda.get_device_properties(index)
            environment["CUDA_VISIBLE_DEVICES"] = (
                f"{'MIG' if ' MIG ' in gpu.name else 'GPU'}-{gpu.uuid}"
            )
        with child.run(arguments, environment, self._start) as (row, folder), as_value_error():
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
