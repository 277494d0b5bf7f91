"""Launches a build's cubin through the CUDA driver, on torch's current stream."""

import ctypes
import weakref
from typing import Any

import torch
from cuda.bindings import driver

from orchestrator.backends.base import Call, Launch
from orchestrator.ops.base import Array


def checked(reply: tuple[Any, ...]) -> Any:
    result, *values = reply
    if result != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{result.name}: {driver.cuGetErrorString(result)[1].decode()}")
    return values[0] if values else None


class Binary:
    def __init__(self, name: str, content: bytes) -> None:
        self._module = checked(driver.cuModuleLoadData(content))
        # At exit the profiler's hooks into the driver may be gone.
        weakref.finalize(self, driver.cuModuleUnload, self._module).atexit = False

    def configured(self, launch: Launch) -> tuple[Any, ...]:
        """The arguments of cuLaunchKernel that come before the stream."""
        assert launch.grid
        assert launch.block
        function = checked(driver.cuModuleGetFunction(self._module, launch.kernel.encode()))
        shared = launch.dynamic_shared_bytes
        if shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared))
        return function, *launch.grid, *launch.block, shared

    def bind(self, launch: Launch, buffers: dict[str, Array]) -> Call:
        arrays = {name: buffers[name] for name in launch.args if name not in launch.scalars}
        typed: dict[str, tuple[int, type]] = {
            name: (array.data_ptr(), ctypes.c_void_p) for name, array in arrays.items()
        }
        # The driver reads as many bytes of each as the kernel's parameter has.
        typed |= {name: (launch.slot(name), ctypes.c_uint64) for name in launch.scalars}
        args = tuple(zip(*(typed[name] for name in launch.args), strict=True)) or 0
        config = self.configured(launch)

        def call(alive: object = (self, arrays)) -> None:  # The launch has only their addresses.
            stream = torch.cuda.current_stream().cuda_stream
            checked(driver.cuLaunchKernel(*config, stream, args, 0))

        return call


def wait() -> None:
    torch.cuda.synchronize()
