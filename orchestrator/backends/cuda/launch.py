"""Launches a build's cubin through the CUDA driver, on torch's current stream."""

import ctypes
import weakref
from typing import Any

import torch
from cuda.bindings import driver

from orchestrator.backends.base import Build
from orchestrator.ops.base import Array


def _checked(reply: tuple[Any, ...]) -> Any:
    result, *values = reply
    if result != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{result.name}: {driver.cuGetErrorString(result)[1].decode()}")
    return values[0] if values else None


class CubinCall:
    def __init__(self, build: Build, buffers: dict[str, Array]) -> None:
        self._buffers = buffers  # The launches hold only their addresses.
        module = _checked(driver.cuModuleLoadData(build.files[build.manifest.binary]))
        weakref.finalize(self, driver.cuModuleUnload, module)
        self._launches = []
        for launch in build.manifest.launches:
            assert launch.grid
            assert launch.block
            function = _checked(driver.cuModuleGetFunction(module, launch.kernel.encode()))
            shared = launch.dynamic_shared_bytes
            if shared:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(driver.cuFuncSetAttribute(function, limit, shared))
            pointers = tuple(buffers[name].data_ptr() for name in launch.args)
            args = (pointers, (ctypes.c_void_p,) * len(pointers)) if pointers else 0
            self._launches.append(((function, *launch.grid, *launch.block, shared), args))

    def __call__(self) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        for config, args in self._launches:
            _checked(driver.cuLaunchKernel(*config, stream, args, 0))
