"""Launches cubins through the CUDA driver, on torch's current stream.

cuda.core can't do this: it has no way to grant a kernel more than 48 KiB of shared memory.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from orchestrator.runtime import scalars
from orchestrator.runtime.build import Launch, TensorMap
from orchestrator.runtime.cuda_host import checked
from orchestrator.runtime.launcher import AnySize, Bases, Bind, Call, Launcher

_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_MAPS = 256  # Kept for each argument, so that the layers of a model can share a kernel.
_NO_SIZES: Mapping[str, int] = {}
_UNUSED: list[Any] = []  # The modules of launchers that are gone.
_float_bits = functools.lru_cache(functools.partial(scalars.bits, "fp32"))


class CubinLauncher(Launcher):
    """Each argument has 64 bits, of which the driver reads as many as the parameter has."""

    def _load(self, file: str) -> Any:
        _unload_unused(self._host.stream())
        module = checked(driver.cuModuleLoadData(self._build.files[file]))
        weakref.finalize(self, _UNUSED.append, module)
        return module

    def _any_size(self, launch: Launch) -> AnySize:
        function, lock = self._function(launch), threading.Lock()
        floats = [name for name, (kind, _) in launch.scalars.items() if kind == "fp32"]
        start, own = _Start(function, launch), {name: launch.slot(name) for name in launch.scalars}
        sources = list(map(launch.buffer_of, launch.args))

        def call(blocks: int, values: Mapping[str, Any]) -> None:
            words = {**own, **values, **{name: _float_bits(values[name]) for name in floats}}
            with lock:
                start.values[:] = [words[name] for name in sources]
                start.config.gridDimX = blocks
                start.on(self._host.stream(), values)

        return call

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        starts, open_slots = [_Start(self._function(one), one) for one in launches], []
        for launch, start in zip(launches, starts, strict=True):
            for slot, name in enumerate(launch.args):
                if name in launch.scalars:
                    start.values[slot] = launch.slot(name)
                elif (place := self._places[launch.buffer_of(name)]).base in self._fixed:
                    start.values[slot] = self._fixed[place.base].data_ptr() + place.offset
                else:
                    open_slots.append((start.values, slot, place.base, place.offset))

        def bind(bases: Bases) -> Call:
            for values, slot, base, offset in open_slots:
                values[slot] = bases[base].data_ptr() + offset

            def call(alive: object = bases) -> None:  # The launches have only their addresses.
                stream = self._host.stream()
                for start in starts:
                    start.on(stream)

            return call

        return bind

    def _function(self, launch: Launch) -> Any:
        module = self._binary(launch.binary)
        function = checked(driver.cuModuleGetFunction(module, launch.kernel.encode()))
        if shared := launch.dynamic_shared_bytes:
            checked(driver.cuFuncSetAttribute(function, _SHARED_LIMIT, shared))
        return function


def _unload_unused(stream: int) -> None:
    """Unloading breaks a CUDA graph's capture, in which the garbage collector may run as well."""
    if not any(driver.cuStreamIsCapturing(stream)):  # Neither an error nor a capture.
        with contextlib.suppress(IndexError):
            while True:
                driver.cuModuleUnload(_UNUSED.pop())


class _Start:
    """One launch, with `values` for its arguments. That of a tensor map is its buffer's address."""

    def __init__(self, function: Any, launch: Launch) -> None:
        self._function, self.config, count = function, _config(launch), len(launch.args)
        self.values = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self.values)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self._maps = [
            (launch.args.index(name), one.scalars, _encoder(one))
            for name, one in launch.tensor_maps.items()
        ]

    def on(self, stream: int, sizes: Mapping[str, int] = _NO_SIZES) -> None:
        """The driver copies the arguments. Encoding a map needs the context, as launching does."""
        for slot, names, encoded in self._maps:
            self._pointers[slot] = encoded(self.values[slot], *[sizes[n] for n in names]).getPtr()
        config, arguments = self.config, ctypes.addressof(self._pointers)
        config.hStream = stream
        checked(driver.cuLaunchKernelEx(config, self._function, arguments, 0))


def _config(launch: Launch) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid or (1, 1, 1)
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block or (1, 1, 1)
    config.sharedMemBytes = launch.dynamic_shared_bytes
    if launch.cluster:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = cluster.value.clusterDim
        sides.x, sides.y, sides.z = launch.cluster
        config.attrs, config.numAttrs = [cluster], 1
    return config


def _encoder(described: TensorMap) -> Callable[..., Any]:
    """From an address and its `scalars` to the map, which the cache keeps alive for the launch."""
    dtype = getattr(
        driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{described.dtype.upper()}"
    )

    @functools.lru_cache(_MAPS)
    def layout(*values: int) -> tuple[Any, ...]:
        sized = described.sized(dict(zip(described.scalars, values, strict=True)))
        return (
            list(map(driver.cuuint64_t, sized.sizes)),
            list(map(driver.cuuint64_t, sized.strides)),
            list(map(driver.cuuint32_t, sized.box)),
            list(map(driver.cuuint32_t, sized.element_strides)),
            driver.CUtensorMapInterleave(sized.interleave),
            driver.CUtensorMapSwizzle(sized.swizzle),
            driver.CUtensorMapL2promotion(sized.l2_promotion),
            driver.CUtensorMapFloatOOBfill(sized.oob_fill),
        )

    @functools.lru_cache(_MAPS)
    def encoded(address: int, *values: int) -> Any:
        rank = len(described.sizes)
        return checked(driver.cuTensorMapEncodeTiled(dtype, rank, address, *layout(*values)))

    return encoded
