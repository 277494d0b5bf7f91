"""A package on one device: checks a call's arrays, and gets them ready for the launcher."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.ops.base import Array
from orchestrator.runtime.buffers import OPERANDS, PREPARED, SCRATCH, TABLES, buffer_layout
from orchestrator.runtime.hosts import Host, dtype_name, host_of
from orchestrator.runtime.launcher import Bind, launcher_class
from orchestrator.runtime.package import Package, Parameter, Signature
from orchestrator.util import devices


class Caller:
    """Any thread may use it. Its calls take turns."""

    def __init__(self, package: Package, index: int) -> None:
        self._signature = signature = package.signature
        self.host = host = _host(signature, index)
        self._buffers = buffers = buffer_layout(package)
        self._dtypes = {o.dtype: host.dtype(o.dtype) for o in signature.operands}
        self._bytes, self._lock = host.dtype("uint8"), threading.Lock()
        self._outputs = [(o, buffers.places[o.buffer].base) for o in signature.outputs]
        entered = host.enter()
        try:
            fixed = {TABLES: host.upload(np.frombuffer(buffers.tables, np.uint8))}
            if signature.runtime.kind == "tvm":  # A CPU's scratch stays where it is.
                fixed[SCRATCH] = host.scratch(buffers.scratch_bytes)
            kind = launcher_class(signature.runtime.kind)
            self._launcher = kind(package.build, buffers.places, fixed, host)
        finally:
            if entered:
                host.leave()
        self._scratch_bytes = self._launcher.own_scratch_bytes or buffers.scratch_bytes
        has_spans = any(place.base == SCRATCH for place in buffers.places.values())
        self._takes_scratch = SCRATCH not in fixed and (has_spans or self._scratch_bytes > 0)

    def checked(self, operand: Parameter, given: Any, name: str = "") -> Array:
        name = name or operand.name
        array = self.host.adopt(given, name)
        if array.dtype != self._dtypes[operand.dtype]:
            raise TypeError(f"{name} should be {operand.dtype}, and is {dtype_name(array)}")
        if array.shape != operand.shape:
            raise ValueError(f"{name} should have the shape {operand.shape}, not {(*array.shape,)}")
        return array

    def ready(self, operand: Parameter, given: Any) -> Array:
        array = self.checked(operand, given)
        return array if self.host.is_ready(array) else self.host.copy(array)

    def prepared(self, inputs: Sequence[Array]) -> Array:
        """What the set-up makes of the static inputs. The others may be None."""
        if not self._launcher.set_up:
            return None
        prepared = self.host.empty((self._buffers.prepared_bytes,), self._bytes)
        self._launch(self._launcher.set_up, prepared, dict(enumerate(inputs, OPERANDS)))
        return prepared

    def call(self, inputs: list[Array], prepared: Array, model: Any, outs: Sequence[Any]) -> Any:
        """`outs` has the caller's array for each output, or None where it wants a new one."""
        host, bases, copies, results = self.host, dict(enumerate(inputs, OPERANDS)), [], []
        for (output, base), out in zip(self._outputs, outs, strict=True):
            current = bases.pop(base, None)  # An output that is an input too has values.
            target = array = None if out is None else self._target(output, out, current is None)
            if target is None or not (host.is_ready(target) and self._apart(target, bases)):
                array = host.empty(output.shape, self._dtypes[output.dtype])
                if current is not None:
                    array[...] = current
                copies += [] if target is None else [(target, array)]
            bases[base] = array
            results.append(host.give_back(array, model) if out is None else out)
        self._launch(self._launcher.run, prepared, bases)
        for target, array in copies:
            target[...] = array
        return results[0] if len(results) == 1 else tuple(results)

    def _target(self, output: Parameter, out: Any, is_out: bool) -> Array:
        name = "out" if is_out and len(self._outputs) == 1 else output.name
        target = self.checked(output, out, name)
        if self.host.device[0] == "cpu" and not target.flags.writeable:
            raise ValueError(f"{name} is read-only")
        return target

    def _apart(self, target: Array, others: dict[int, Array]) -> bool:
        address = self.host.address
        start = address(target)
        return all(not -target.nbytes < start - address(x) < x.nbytes for x in others.values())

    def _launch(self, bind: Bind, prepared: Array, bases: dict[int, Array]) -> None:
        host, bases[PREPARED] = self.host, prepared
        with self._lock:
            if self._takes_scratch:
                bases[SCRATCH] = host.scratch(self._scratch_bytes)
            entered = host.enter()
            try:
                bind(bases)()
            finally:
                if entered:
                    host.leave()


def _host(signature: Signature, index: int) -> Host:
    built = signature.device
    if built.kind == "cpu" and not devices.runs_code_for(built.arch):
        raise RuntimeError(f"the kernel is built for {built.arch}, which this CPU can't run")
    if signature.runtime.kind == "tvm":  # It would take half of the CPUs, and pin the threads.
        if "OMP_NUM_THREADS" not in os.environ:
            os.environ.setdefault("TVM_NUM_THREADS", str(min(built.units, devices.usable_cpus())))
        os.environ.setdefault("TVM_BIND_THREADS", "0")
    host = host_of(built.kind, index)
    if (arch := getattr(host, "arch", built.arch)) != built.arch:
        raise RuntimeError(f"the kernel is built for {built.arch}, and this GPU is {arch}")
    return host
