"""A package on one device: checks a call's arrays, and gets them ready for the engine."""

import threading
from collections.abc import Sequence
from typing import Any

from orchestrator import devices
from orchestrator.export.engines import ENGINES, Stage
from orchestrator.export.hosts import CpuHost, Host, dtype_name
from orchestrator.export.package import Operand, Package
from orchestrator.export.wiring import SCRATCH, wiring_of
from orchestrator.ops.base import Array


class Caller:
    def __init__(self, package: Package, index: int) -> None:
        self.host = host = _host(package, index)
        self._signature, self._wiring = package.signature, wiring_of(package)
        self._dtypes = {o.dtype: host.dtype(o.dtype) for o in self._signature.operands}
        self._bytes, self._lock = host.dtype("uint8"), threading.Lock()
        self._has_spans = any(place.base == SCRATCH for place in self._wiring.places.values())
        entered = host.enter()
        try:
            self._engine = ENGINES[package.signature.runtime.kind](package, self._wiring, host)
        finally:
            if entered:
                host.leave()

    def checked(self, operand: Operand, given: Any, name: str = "") -> Array:
        name = name or operand.name
        array = self.host.adopt(given, name)
        if array.dtype != self._dtypes[operand.dtype]:
            raise TypeError(f"{name} should be {operand.dtype}, and is {dtype_name(array)}")
        if array.shape != operand.shape:
            raise ValueError(f"{name} should have the shape {operand.shape}, not {(*array.shape,)}")
        return array

    def ready(self, operand: Operand, given: Any) -> Array:
        array = self.checked(operand, given)
        return array if self.host.is_ready(array) else self.host.copy(array)

    def prepared(self, inputs: Sequence[Array]) -> Array:
        """What the set-up makes of the static inputs. The others may be None."""
        if not self._engine.set_up:
            return None
        prepared = self.host.empty((self._wiring.prepared_bytes,), self._bytes)
        self._launch(self._engine.set_up, [self._engine.tables, prepared, None, *inputs, None])
        return prepared

    def call(self, inputs: list[Array], prepared: Array, model: Any, out: Any) -> Array:
        host, output = self.host, self._signature.output
        target = None if out is None else self._target(out)
        direct = target is not None and host.is_ready(target) and self._apart(target, inputs)
        result = target if direct else host.empty(output.shape, self._dtypes[output.dtype])
        self._launch(self._engine.run, [self._engine.tables, prepared, None, *inputs, result])
        if target is None:
            return host.give_back(result, model)
        if not direct:
            target[...] = result
        return out

    def _target(self, out: Any) -> Array:
        target = self.checked(self._signature.output, out, "out")
        if self.host.device[0] == "cpu" and not target.flags.writeable:
            raise ValueError("out is read-only")
        return target

    def _apart(self, target: Array, inputs: list[Array]) -> bool:
        address = self.host.address
        start = address(target)
        return all(not -target.nbytes < start - address(x) < x.nbytes for x in inputs)

    def _launch(self, stage: Stage, bases: list[Array]) -> None:
        host, size = self.host, self._engine.scratch_bytes
        with self._lock:
            if size or self._has_spans:
                bases[SCRATCH] = host.scratch(size)
            entered = host.enter()
            try:
                stage(bases)
            finally:
                if entered:
                    host.leave()


def _host(package: Package, index: int) -> Host:
    built = package.signature.device
    if built.kind == "cpu":
        if not devices.runs_code_for(built.arch):
            raise RuntimeError(f"the kernel is built for {built.arch}, which this CPU can't run")
        return CpuHost()
    try:
        from orchestrator.export.cuda_host import CudaHost
    except ImportError as error:
        raise ImportError(f"a GPU's kernel needs kernelsweep's gpu extra: {error}") from error
    host = CudaHost(index)
    if host.arch != built.arch:
        raise RuntimeError(f"the kernel is built for {built.arch}, and this GPU is {host.arch}")
    return host
