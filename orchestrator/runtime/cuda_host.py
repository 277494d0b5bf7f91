"""An NVIDIA GPU as a host. Its arrays are torch's."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from orchestrator.ops.base import Array, Shape
from orchestrator.runtime.hosts import ALIGNMENT, NO_CONTEXT, Host, like, refuse_gradients
from orchestrator.util.arrays import as_torch


def checked(reply: tuple[Any, ...]) -> Any:
    """The value in a reply of the driver."""
    result, *values = reply
    if result != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{result.name}: {driver.cuGetErrorString(result)[1].decode()}")
    return values[0] if values else None


class CudaHost(Host):
    """One GPU, in the context that torch has on it."""

    def __init__(self, index: int) -> None:
        self.device, self._index, self._place = ("cuda", index), index, torch.device("cuda", index)
        torch.cuda.init()
        handle = checked(driver.cuDeviceGet(index))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(handle))  # The one that torch has.
        self._number = int(self._context)

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(self._index))

    def dtype(self, name: str) -> object:
        return getattr(torch, name)

    def adopt(self, array: Any, name: str) -> Array:
        if not isinstance(array, torch.Tensor):
            self._require_here(array, name)
            return torch.from_dlpack(array)  # Our stream then waits for the array's.
        if array.device != self._place:
            self._require_here(array, name)
        if array.requires_grad:
            refuse_gradients(array, name)
        return array

    def give_back(self, result: Array, model: Any) -> Array:
        return result if isinstance(model, torch.Tensor) else like(model, result)

    def empty(self, shape: Shape, dtype: Any) -> Array:
        return torch.empty(shape, dtype=dtype, device=self._place)

    def strided(self, flat: Array, shape: Shape, strides: Shape) -> Array:
        return flat.as_strided(shape, strides)

    def upload(self, array: Any) -> Array:
        if isinstance(array, np.ndarray) and array.dtype.isbuiltin == 2:  # Such as bfloat16.
            return as_torch(array.copy()).to(self._place)
        return torch.tensor(array, device=self._place)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def is_ready(self, array: Array) -> bool:
        return array.is_contiguous() and not array.data_ptr() % ALIGNMENT

    def scratch(self, size: int) -> Array:
        """torch's allocator keeps streams and captured graphs apart."""
        return torch.empty(size, dtype=torch.uint8, device=self._place)

    def stream(self) -> int:
        # Triton's launcher calls this too. The public way takes ten times as long.
        return int(torch._C._cuda_getCurrentRawStream(self._index))

    def stream_of(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        if isinstance(model, torch.Tensor) or not type(model).__module__.startswith("cupy"):
            return NO_CONTEXT
        handle = sys.modules["cupy"].cuda.get_current_stream(self._index).ptr
        stream = torch.cuda.default_stream(self._place)
        if handle:
            stream = torch.cuda.ExternalStream(handle, self._place)
        return torch.cuda.stream(stream)  # type: ignore[no-any-return]

    def run(self, work: Callable[[], Any]) -> Any:
        """A new thread has no context, and the caller's may be another GPU's."""
        if int(driver.cuCtxGetCurrent()[1]) == self._number:
            return work()
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            return work()
        finally:
            checked(driver.cuCtxPopCurrent())
