"""A winner as a Python callable."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.runtime.caller import Caller
from orchestrator.runtime.hosts import CpuHost, device_name, device_of
from orchestrator.runtime.package import Package, Parameter


class Kernel:
    """`out = kernel(w, i)` on NumPy, torch or other DLPack arrays. `load` makes one."""

    def __init__(self, package: Package) -> None:
        self._package, self._signature = package, package.signature
        self._fresh = [o for o in self._signature.outputs if o not in self._signature.inputs]
        self._callers: dict[int, Caller] = {}
        self._only: Caller | None = None  # A CPU's, which needs no look at the arrays.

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
        """By config group. Each is rows x columns, with the heads in front where they differ."""
        dense = {group: mask.dense() for group, mask in self._package.masks.items()}
        return {group: array[0] if len(array) == 1 else array for group, array in dense.items()}

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        return self.masks.get("mask")

    @property
    def blocks(self) -> NDArray[np.intp] | None:
        """The head, block row and block column of each block of a packed output."""
        return self._package.blocks

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        operands = self._signature.inputs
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

    def _caller(self, operands: Sequence[Parameter], arrays: Sequence[Any]) -> Caller:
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

    def _on(self, index: int) -> Caller:
        if index not in self._callers:
            self._callers[index] = Caller(self._package, index)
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
