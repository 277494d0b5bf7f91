"""Launches cubins through the CUDA driver, on torch's current stream.

cuda.core can't do this: it has no way to grant a kernel more than 48 KiB of shared memory.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from orchestrator.runtime.build import Launch
from orchestrator.runtime.cuda_host import checked
from orchestrator.runtime.launcher import Bases, Bind, Call, Launcher

_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class CubinLauncher(Launcher):
    """Each argument has 64 bits, of which the driver reads as many as the parameter has."""

    def _load(self, file: str) -> Any:
        module = checked(driver.cuModuleLoadData(self._build.files[file]))
        # At exit the profiler's hooks into the driver may be gone.
        weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
        return module

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        steps, open_slots = [], []
        for launch in launches:
            values = (ctypes.c_uint64 * len(launch.args))()
            for slot, name in enumerate(launch.args):
                if name in launch.scalars:
                    values[slot] = launch.slot(name)
                elif (place := self._places[name]).base in self._fixed:
                    values[slot] = self._fixed[place.base].data_ptr() + place.offset
                else:
                    open_slots.append((values, slot, place.base, place.offset))
            start = ctypes.addressof(values)
            pointers = (ctypes.c_void_p * len(values))(*range(start, start + 8 * len(values), 8))
            steps.append((self._config(launch), ctypes.addressof(pointers), (pointers, values)))

        def bind(bases: Bases) -> Call:
            for values, slot, base, offset in open_slots:
                values[slot] = bases[base].data_ptr() + offset

            def call(alive: object = bases) -> None:  # The launches have only their addresses.
                stream = self._host.stream()
                for config, arguments, _ in steps:
                    checked(driver.cuLaunchKernel(*config, stream, arguments, 0))

            return call

        return bind

    def _config(self, launch: Launch) -> tuple[Any, ...]:
        """The arguments of cuLaunchKernel that come before the stream."""
        module, shared = self._binary(launch.binary), launch.dynamic_shared_bytes
        function = checked(driver.cuModuleGetFunction(module, launch.kernel.encode()))
        if shared:
            checked(driver.cuFuncSetAttribute(function, _SHARED_LIMIT, shared))
        return function, *(launch.grid or ()), *(launch.block or ()), shared
