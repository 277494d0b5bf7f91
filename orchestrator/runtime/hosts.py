"""Where a loaded kernel runs. A host takes any DLPack array as its own kind, and gives it back."""

import contextlib
import ctypes
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from orchestrator.ops.base import Array, Shape
from orchestrator.util.arrays import as_numpy, as_torch, numpy_dtype
from orchestrator.util.devices import usable_cpus

_DLPACK_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "rocm", 13: "cuda"}
ALIGNMENT = 64  # TVM's kernels segfault on less, and NumPy promises only 16 bytes.
_FIRST_BYTE: Any = ctypes.c_char.from_buffer
NO_CONTEXT = contextlib.nullcontext()


def device_of(array: Any, name: str) -> tuple[str, int]:
    """Its kind and its index."""
    if not hasattr(array, "__dlpack_device__"):
        kind = type(array).__name__
        raise TypeError(f"{name} should be a NumPy, torch or other DLPack array, and is a {kind}")
    code, index = array.__dlpack_device__()
    kind = _DLPACK_DEVICES.get(code, f"DLPack's device type {int(code)}")
    return kind, 0 if kind == "cpu" else int(index)


def device_name(device: tuple[str, int]) -> str:
    return "the CPU" if device[0] == "cpu" else f"{device[0]}:{device[1]}"


def refuse_gradients(tensor: Any, name: str) -> None:
    if sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, and the kernel has no backward pass: "
            "detach it, or call under torch.no_grad()"
        )


def like(model: Any, result: Array) -> Array:
    """As an array of the caller's library, where that can import one."""
    library = sys.modules.get(type(model).__module__.partition(".")[0])
    if hasattr(model, "__array_namespace__"):
        library = model.__array_namespace__()
    return library.from_dlpack(result) if library and hasattr(library, "from_dlpack") else result


class Host(ABC):
    """A device's memory and streams, as a launcher needs them."""

    device: tuple[str, int]

    @abstractmethod
    def dtype(self, name: str) -> object: ...

    @abstractmethod
    def adopt(self, array: Any, name: str) -> Array:
        """A view of the same memory."""

    @abstractmethod
    def give_back(self, result: Array, model: Any) -> Array: ...

    @abstractmethod
    def empty(self, shape: Shape, dtype: Any) -> Array: ...

    @abstractmethod
    def strided(self, flat: Array, shape: Shape, strides: Shape) -> Array:
        """A view from its first element on. The strides count elements."""

    @abstractmethod
    def upload(self, array: Any) -> Array: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def is_ready(self, array: Array) -> bool:
        """Whether it is contiguous and aligned."""

    @abstractmethod
    def scratch(self, size: int) -> Array:
        """Bytes for one call, whose caller holds the launcher's lock."""

    def stream(self) -> int:
        return 0

    def stream_of(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """Inside it, `stream` is the one that this array's library works on."""
        return NO_CONTEXT

    def run(self, work: Callable[[], Any]) -> Any:
        """Call it with this as the thread's device."""
        return work()

    def copy(self, array: Array) -> Array:
        result = self.empty(array.shape, array.dtype)
        result[...] = array
        return result

    def _require_here(self, array: Any, name: str) -> None:
        if (device := device_of(array, name)) != self.device:
            places = map(device_name, (device, self.device))
            raise ValueError("{} is on {}, and the kernel runs on {}".format(name, *places))


class CpuHost(Host):
    """Its arrays are NumPy's."""

    device = "cpu", 0

    def __init__(self) -> None:
        self._scratch = self.empty((0,), np.uint8)

    def dtype(self, name: str) -> object:
        return numpy_dtype(name)

    def adopt(self, array: Any, name: str) -> Array:
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ndarray):
            return np.asarray(array)
        try:
            if getattr(array, "is_cpu", False):  # torch's own way is faster.
                if array.requires_grad:
                    refuse_gradients(array, name)
                return as_numpy(array)
            self._require_here(array, name)
            return np.from_dlpack(array)
        except (TypeError, BufferError, RuntimeError) as error:
            device_of(array, name)
            raise TypeError(f"{name} is no array that the kernel can read: {error}") from error

    def give_back(self, result: Array, model: Any) -> Array:
        if isinstance(model, np.ndarray):
            return result
        if hasattr(model, "is_cpu"):
            return as_torch(result)
        return like(model, result)

    def empty(self, shape: Shape, dtype: Any) -> Array:
        raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, raw, -self.address(raw) % ALIGNMENT)

    def strided(self, flat: Array, shape: Shape, strides: Shape) -> Array:
        steps = [step * flat.itemsize for step in strides]
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), 0, steps)

    def upload(self, array: Any) -> Array:
        return self.copy(array)

    def address(self, array: Array) -> int:
        try:
            return ctypes.addressof(_FIRST_BYTE(array))  # This takes a quarter of the time.
        except (TypeError, ValueError):  # It is read-only, strided or empty.
            return int(array.ctypes.data)

    def is_ready(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous) and not self.address(array) % ALIGNMENT

    def scratch(self, size: int) -> Array:
        if len(self._scratch) != size:  # New memory would cost each call its page faults.
            self._scratch = self.empty((size,), np.uint8)
        return self._scratch


def limit_tvm_threads(most: int) -> None:
    """Before its first kernel runs. It would take half of the CPUs, and pin the threads."""
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("TVM_NUM_THREADS", str(min(most, usable_cpus())))
    os.environ.setdefault("TVM_BIND_THREADS", "0")


def host_of(kind: str, index: int = 0) -> Host:
    if kind == "cpu":
        return CpuHost()
    try:
        from orchestrator.runtime.cuda_host import CudaHost
    except ImportError as error:
        raise ImportError(f"a GPU's kernel needs kernelsweep's gpu extra: {error}") from error
    return CudaHost(index)
