"""Launch a package on arrays that change from call to call. There is one for each runtime.

A call's `bases` are arrays as in `wiring`, and None where a launch can't need them.
"""

import ctypes
import functools
import importlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from orchestrator import devices
from orchestrator.backends.base import Launch
from orchestrator.errors import StageError
from orchestrator.export.hosts import Host
from orchestrator.export.package import Package
from orchestrator.export.wiring import OPERANDS, SCRATCH, TABLES, Place, Wiring
from orchestrator.imports import with_tvm
from orchestrator.ops.base import Array, Shape

Bases = Sequence[Array]
Stage = Callable[[Bases], None]


class Engine(ABC):
    """It is not for two threads at once."""

    def __init__(self, package: Package, wiring: Wiring, host: Host) -> None:
        self._package, self._wiring, self._host = package, wiring, host
        self.tables = host.upload(np.frombuffer(wiring.tables, np.uint8))
        self.scratch_bytes = wiring.scratch_bytes
        self._binary = functools.cache(self._load)
        manifest = package.build.manifest
        self.set_up = self._stage(manifest.setup) if manifest.setup else None
        self.run = self._stage(manifest.launches)

    @abstractmethod
    def _runtime(self) -> Any:
        """The module whose `Binary` the harness loads the build with."""

    @abstractmethod
    def _stage(self, launches: Sequence[Launch]) -> Stage: ...

    def _load(self, name: str) -> Any:
        name = name or self._package.build.manifest.binary
        return self._runtime().Binary(name, self._package.build.files[name])


class Cubin(Engine):
    def _runtime(self) -> Any:
        return importlib.import_module("orchestrator.backends.cuda.launch")

    def _stage(self, launches: Sequence[Launch]) -> Stage:
        runtime, stream_now = self._runtime(), self._host.stream
        launch_kernel, checked = runtime.driver.cuLaunchKernel, runtime.checked
        steps = [self._step(launch) for launch in launches]

        def stage(bases: Bases) -> None:
            stream = stream_now()
            for config, values, pointers, open_slots, _ in steps:
                for slot, base, offset in open_slots:
                    values[slot] = bases[base].data_ptr() + offset
                checked(launch_kernel(*config, stream, pointers, 0))

        return stage

    def _step(self, launch: Launch) -> tuple[Any, ...]:
        count, open_slots = len(launch.args), []
        values = (ctypes.c_uint64 * count)()
        for slot, name in enumerate(launch.args):
            if name in launch.scalars:
                values[slot] = launch.slot(name)
            elif (place := self._wiring.places[name]).base == TABLES:
                values[slot] = self.tables.data_ptr() + place.offset
            else:
                open_slots.append((slot, place.base, place.offset))
        start = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))
        config = self._binary(launch.binary).configured(launch)
        return config, values, ctypes.addressof(pointers), open_slots, pointers


class Tvm(Engine):
    def _runtime(self) -> Any:
        # TVM would take half of the CPUs, and pin them and the calling thread.
        if "OMP_NUM_THREADS" not in os.environ:
            threads = min(self._package.signature.device.units, devices.usable_cpus())
            os.environ.setdefault("TVM_NUM_THREADS", str(threads))
        os.environ.setdefault("TVM_BIND_THREADS", "0")
        return with_tvm("orchestrator.backends.tvm.cpu_launch")

    def _stage(self, launches: Sequence[Launch]) -> Stage:
        from_dlpack, ndarray = self._runtime().tvm_ffi.from_dlpack, np.ndarray
        scratch = self._host.scratch(self.scratch_bytes)  # A CPU's stays where it is.
        fixed = {TABLES: self.tables, SCRATCH: scratch}

        def tensor(base: Array, shape: Shape, place: Place) -> Any:
            # Older DLPack has no way to hand over a read-only array.
            view = ndarray(shape, place.dtype, base, place.offset)
            return from_dlpack(view.__dlpack__(max_version=(1, 0)))

        steps = []
        for launch in launches:
            places = map(self._wiring.places.__getitem__, launch.args)
            slots = list(enumerate(zip(launch.shapes, places, strict=True)))
            args = [tensor(fixed[p.base], s, p) if p.base in fixed else None for _, (s, p) in slots]
            open_slots = [(slot, s, p) for slot, (s, p) in slots if p.base not in fixed]
            steps.append((self._binary(launch.binary).function(launch), args, open_slots))

        def stage(bases: Bases) -> None:
            for function, known, open_slots in steps:
                args = known.copy()
                for slot, shape, place in open_slots:
                    args[slot] = tensor(bases[place.base], shape, place)
                function(*args)

        return stage


class Interpreter(Engine):
    def _runtime(self) -> Any:
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise RuntimeError(
                "this run used Triton's interpreter, so its kernel runs only in a process that "
                "starts with TRITON_INTERPRET=1"
            )
        return importlib.import_module("orchestrator.backends.triton.interpreter")

    def _stage(self, launches: Sequence[Launch]) -> Stage:
        binaries = [self._binary(launch.binary) for launch in launches]

        def stage(bases: Bases) -> None:
            buffers = {
                name: bases[base] if base >= OPERANDS else bases[base][offset:]
                for name, (base, offset, _) in self._wiring.places.items()
                if bases[base] is not None
            }
            for binary, launch in zip(binaries, launches, strict=True):
                binary.bind(launch, buffers)()

        return stage


class Template(Engine):
    def _runtime(self) -> Any:
        return importlib.import_module("orchestrator.backends.template.library")

    def _stage(self, launches: Sequence[Launch]) -> Stage:
        """It has no launches, but one function."""
        runtime, build, host = self._runtime(), self._package.build, self._host
        call = json.loads(build.files[runtime.CALL_FILE])
        places = [self._wiring.places[name] for name in call["buffers"]]
        dimensions = list(call["dimensions"].values())
        library = runtime.Library(build.files[build.manifest.binary], dimensions, len(places))
        pointers, address = library.pointers, host.address
        # The operands have no address yet, and that of the tables stands in.
        pointers[:-1] = [address(self.tables) + place.offset for place in places]
        self.scratch_bytes = library.workspace_bytes()
        open_slots = [(slot, p.base) for slot, p in enumerate(places) if p.base != TABLES]
        open_slots += [(len(places), SCRATCH)] if self.scratch_bytes else []

        def stage(bases: Bases) -> None:
            for slot, base in open_slots:
                pointers[slot] = address(bases[base])
            try:
                library.launch(host.stream())
            except StageError as error:
                raise RuntimeError(str(error)) from None

        return stage


ENGINES: dict[str, type[Engine]] = {
    "cubin": Cubin,
    "tvm": Tvm,
    "interpreter": Interpreter,
    "template": Template,
}
