"""A winner as a Python callable, which checks a call's arrays and passes them to the launcher."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.ops.base import ITEM_BYTES, Array, span_of
from orchestrator.runtime.buffers import OPERANDS, PREPARED, SCRATCH, TABLES, buffer_layout
from orchestrator.runtime.hosts import (
    ALIGNMENT,
    CpuHost,
    Host,
    device_name,
    device_of,
    host_of,
    limit_tvm_threads,
)
from orchestrator.runtime.launcher import Bind, Storing, launcher_class
from orchestrator.runtime.own_arguments import operands_among
from orchestrator.runtime.package import Package, Parameter, Signature
from orchestrator.util import devices
from orchestrator.util.arrays import assign, dtype_name, element_strides


class Kernel:
    """`out = kernel(w, i)` on NumPy, torch or other DLPack arrays. `load` makes one."""

    def __init__(self, package: Package) -> None:
        self._package, self._signature = package, package.signature
        self._fresh = [o for o in self._signature.outputs if o not in self._signature.inputs]
        self._callers: dict[int, _OnDevice] = {}
        self._only: _OnDevice | None = None  # A CPU's, which needs no look at the arrays.

    @property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each, in the order of a call."""
        return {operand.name: (operand.shape, operand.dtype) for operand in self._signature.inputs}

    @property
    def outputs(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The same for what a call returns."""
        return {operand.name: (operand.shape, operand.dtype) for operand in self._signature.outputs}

    @property
    def output(self) -> tuple[tuple[int, ...], str]:
        """The first."""
        return self._signature.output.shape, self._signature.output.dtype

    @property
    def device(self) -> str:
        return self._signature.device.kind

    @functools.cached_property
    def masks(self) -> dict[str, NDArray[np.bool_]]:
        """By config group. Each is (batch, heads, rows, columns), without leading axes of 1."""
        return {group: mask.by_layout(mask.dense()) for group, mask in self._package.masks.items()}

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        return self.masks.get("mask")

    @property
    def blocks(self) -> NDArray[np.intp] | None:
        """The head, block row and block column of each block of a packed output."""
        return self._package.blocks

    def __call__(self, *arrays: Any, out: Any = None, **named: Any) -> Any:
        operands = self._signature.inputs
        if (named or len(arrays) != len(operands)) and self._signature.arguments:
            arrays, out = operands_among(self._signature, arrays, named, out)
        elif named:
            raise TypeError(f"it takes its arrays by place, and got {', '.join(named)} by name")
        caller = self._caller(operands, arrays)
        outs = self._outs(operands, arrays, out)
        with caller.host.stream_of(model := arrays[0] if arrays else outs[0]):
            inputs = list(map(caller.ready, operands, arrays))
            return caller.call(inputs, caller.prepared(inputs), model, outs)

    def prepare(self, *static: Any) -> Callable[..., Any]:
        """A callable of the other inputs. It has copies of these, masked and packed once."""
        operands = self._signature.inputs
        fixed, rest = ([o for o in operands if o.static == wanted] for wanted in (True, False))
        if not fixed:
            raise TypeError(f"this {self._signature.op} has no static input to prepare")
        caller = self._caller(fixed, static)
        with caller.host.stream_of(static[0]):
            copies = iter(map(caller.host.copy, map(caller.checked, fixed, static)))
            kept = [next(copies) if operand.static else None for operand in operands]
            prepared = caller.prepared(kept)

        def call(*arrays: Any, out: Any = None) -> Any:
            _require_count(rest, arrays)
            with caller.host.stream_of(arrays[0]):
                given = map(caller.ready, rest, arrays)
                inputs = [next(given) if array is None else array for array in kept]
                return caller.call(inputs, prepared, arrays[0], self._outs(rest, arrays, out))

        return call

    def to_dense(self, out: Any) -> Any:
        """The output as whole matrices, with zeros where the mask drops an element."""
        kind, index = device_of(out, "out")
        host = CpuHost() if kind == "cpu" else self._on(index).host  # It may have been moved.
        with host.stream_of(out):
            is_torch = hasattr(out, "new_zeros")
            packed = out if is_torch else host.adopt(out, "out")
            if packed.shape != (shape := self._signature.output.shape):
                raise ValueError(f"out should have the shape {shape}, not {(*packed.shape,)}")
            if self.blocks is None:
                return out
            dense = _unpacked(packed, self.blocks, self._signature.dense_shape)
            return dense if is_torch else host.give_back(dense, out)

    def __repr__(self) -> str:
        signature = self._signature
        inputs, outputs = (
            ", ".join(f"{o.name}: {o.dtype}{list(o.shape)}" for o in some)
            for some in (signature.inputs, signature.outputs)
        )
        return f"<{signature.op}({inputs}) -> {outputs} on {signature.device.model}>"

    def _outs(self, operands: Sequence[Parameter], arrays: Sequence[Any], out: Any) -> list[Any]:
        """The caller's array for each output: the input that it updates, one of `out`, or None."""
        outputs, fresh = self._signature.outputs, self._fresh
        outs = [None] * len(fresh) if out is None else [*out] if type(out) is tuple else [out]
        if len(outs) != len(fresh):
            names = ", ".join(output.name for output in fresh)
            raise TypeError(f"out should have {len(fresh)} arrays ({names}), and has {len(outs)}")
        if len(fresh) == len(outputs):
            return outs
        return [outs.pop(0) if o in fresh else arrays[operands.index(o)] for o in outputs]

    def _caller(self, operands: Sequence[Parameter], arrays: Sequence[Any]) -> "_OnDevice":
        if len(arrays) != len(operands):
            _require_count(operands, arrays)
        if self._only:
            return self._only
        if self.device == "cpu":
            self._only = self._on(0)
            return self._only
        if not arrays or getattr(arrays[0], "is_cuda", False):
            return self._on(arrays[0].get_device() if arrays else 0)
        device = device_of(arrays[0], operands[0].name)
        if device[0] != "cuda":
            where = device_name(device)
            raise ValueError(f"{operands[0].name} is on {where}, and the kernel runs on a CUDA GPU")
        return self._on(device[1])

    def _on(self, index: int) -> "_OnDevice":
        if index not in self._callers:
            self._callers[index] = _OnDevice(self._package, index)
        return self._callers[index]


def _require_count(operands: Sequence[Parameter], arrays: Sequence[Any]) -> None:
    if len(arrays) != len(operands):
        names = ", ".join(operand.name for operand in operands)
        raise TypeError(f"it takes {len(operands)} arrays ({names}), and got {len(arrays)}")


def _unpacked(packed: Any, blocks: NDArray[np.intp], shape: tuple[int, ...]) -> Any:
    (repeats, _, height, width), (*stack, m, n) = packed.shape, shape
    rows, columns = -(-m // height), -(-n // width)
    grid = repeats, math.prod(stack) // repeats, rows, height, columns, width
    dense = packed.new_zeros(grid) if hasattr(packed, "new_zeros") else np.zeros(grid, packed.dtype)
    dense.swapaxes(3, 4)[:, blocks[:, 0], blocks[:, 1], blocks[:, 2]] = packed
    return dense.reshape(*stack, rows * height, columns * width)[..., :m, :n]


class _OnDevice:
    """Any thread may use it. Its calls take turns."""

    def __init__(self, package: Package, index: int) -> None:
        self._signature = signature = package.signature
        self.host = host = _host(signature, index)
        self._buffers = buffers = buffer_layout(package)
        self._dtypes = {o.dtype: host.dtype(o.dtype) for o in signature.operands}
        self._bytes, self._lock = host.dtype("uint8"), threading.Lock()
        self._outputs = [(o, buffers.places[o.buffer].base) for o in signature.outputs]
        spans = (span_of(o.shape, o.strides) * ITEM_BYTES[o.dtype] for o in signature.operands)
        self._sizes = dict(enumerate(spans, OPERANDS))
        fixed = {TABLES: host.upload(np.frombuffer(buffers.tables, np.uint8))}
        if signature.runtime.kind == "tvm":  # A CPU's scratch stays where it is.
            fixed[SCRATCH] = host.scratch(buffers.scratch_bytes)
        kind = launcher_class(signature.runtime.kind)
        self._launcher = host.run(lambda: kind(package.build, buffers.places, fixed, host))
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
        if operand.strides is None:
            return array if self.host.is_ready(array) else self.host.copy(array)
        if self._is_ready(operand, array):
            return array
        steps = zip(element_strides(array), operand.strides, strict=True)
        if any(step and not wanted for step, wanted in steps):
            raise ValueError(f"{operand.name} should be a broadcast view, as when it was tuned")
        assign(copy := self._empty(operand), array)
        return copy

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
            if target is None or not (
                self._is_ready(output, target) and self._apart(base, target, bases)
            ):
                array = self._empty(output)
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

    def _is_ready(self, operand: Parameter, array: Array) -> bool:
        if operand.strides is None:
            return self.host.is_ready(array)
        return (
            element_strides(array) == operand.strides and not self.host.address(array) % ALIGNMENT
        )

    def _empty(self, operand: Parameter) -> Array:
        shape, strides, dtype = operand.shape, operand.strides, self._dtypes[operand.dtype]
        if strides is None:
            return self.host.empty(shape, dtype)
        return self.host.strided(self.host.empty((span_of(shape, strides),), dtype), shape, strides)

    def _apart(self, base: int, target: Array, others: dict[int, Array]) -> bool:
        address, sizes = self.host.address, self._sizes
        start = address(target)
        return all(not -sizes[base] < start - address(x) < sizes[b] for b, x in others.items())

    def _launch(self, bind: Bind, prepared: Array, bases: dict[int, Array]) -> None:
        host, bases[PREPARED] = self.host, prepared
        with self._lock:
            if self._takes_scratch:
                bases[SCRATCH] = host.scratch(self._scratch_bytes)
            call = bind(bases)
            host.run(call.whole if type(call) is Storing else call)


def _host(signature: Signature, index: int) -> Host:
    built = signature.device
    if built.kind == "cpu" and not devices.runs_code_for(built.arch):
        raise RuntimeError(f"the kernel is built for {built.arch}, which this CPU can't run")
    if signature.runtime.kind == "tvm":
        limit_tvm_threads(built.units)
    host = host_of(built.kind, index)
    if (arch := getattr(host, "arch", built.arch)) != built.arch:
        raise RuntimeError(f"the kernel is built for {built.arch}, and this GPU is {arch}")
    return host
