"""Runs a Triton kernel on a CPU, in Triton's interpreter. It shows values, and not speed."""

import functools
import inspect
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from triton import language
from triton.runtime import interpreter

from orchestrator.runtime import scalars
from orchestrator.runtime.build import Launch
from orchestrator.runtime.launcher import Bases, Bind, Call, Launcher, in_order
from orchestrator.util.arrays import as_torch
from orchestrator.util.sources import module_of
from orchestrator.util.sources.triton_kernels import layers


class InterpreterLauncher(Launcher):
    """Its binary is the kernel's source with its recipe, as JSON."""

    def _load(self, file: str) -> Any:
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise RuntimeError(
                "this run used Triton's interpreter, so its kernel runs only in a process that "
                "starts with TRITON_INTERPRET=1"
            )
        whole = json.loads(self._build.files[file])
        kernel = getattr(module_of(whole["source"]), whole["recipe"]["kernel"])
        return layers(kernel)[-1], whole["recipe"]

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        steps = [(launch, self._binary(launch.binary)) for launch in launches]
        return lambda bases: in_order([self._call({**self._fixed, **bases}, *s) for s in steps])

    def _call(self, bases: Bases, launch: Launch, binary: Any) -> Call:
        kernel, recipe = binary
        parameters = inspect.signature(kernel.fn).parameters.values()
        arguments: dict[str, object] = {p.name: None for p in parameters if p.default is p.empty}
        for (name, dtype), buffer in zip(recipe["tensors"].items(), launch.buffers, strict=True):
            base, offset, _ = self._places[buffer]
            array = bases[base][offset:] if offset else bases[base]
            arguments[name] = as_torch(array).view(getattr(torch, dtype))
        arguments |= recipe["scalars"] | {
            k: scalars.decoded(v) for k, v in recipe["constants"].items()
        }
        arguments |= {name: value for name, (_, value) in launch.numbers.items()}
        arguments |= {n: _typed(kind, arguments[n]) for n, kind in recipe.get("types", {}).items()}
        return functools.partial(kernel[launch.grid], **arguments)


def _typed(kind: str, value: object) -> object:
    """The interpreter ignores annotations, and takes a tensor of its own as it is."""
    dtype = language.str_to_ty(kind, None)
    word = np.array([scalars.bits(kind, scalars.converted(kind, value))], "<u8")
    data = word.view(interpreter._get_np_dtype(dtype))[:1]
    return language.tensor(interpreter.TensorHandle(data, dtype), dtype)
