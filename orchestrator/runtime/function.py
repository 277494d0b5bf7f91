"""Calls a user's callable with its arguments and one configuration."""

import copy
import functools
import json
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from orchestrator.ops.base import Array
from orchestrator.ops.custom.functions import by_output
from orchestrator.runtime.build import Launch
from orchestrator.runtime.launcher import Bases, Bind, Call, Launcher, Storing
from orchestrator.util.arrays import as_numpy, as_torch, is_tensor
from orchestrator.util.errors import StageError, Status
from orchestrator.util.sources import module_of
from orchestrator.util.sources.triton_kernels import is_tuner

CALL_FILE = "function.json"  # How its arguments are passed.
VALUES_FILE = "values.pkl"  # Those that are no arrays, by name.
# A file's callable is the `kernel` in its text, and one from `tune` is pickled.
SOURCE_FILE, PICKLE_FILE = "call.py", "call.pkl"


class FunctionLauncher(Launcher):
    """Its call is a `Storing`, since the callable may return its outputs."""

    def _load(self, file: str) -> Any:
        files = self._build.files
        described = json.loads(files[file])
        if PICKLE_FILE in files:
            function = pickle.loads(files[PICKLE_FILE])
        else:
            function = getattr(
                module_of(files[SOURCE_FILE].decode()), described.get("name", "kernel")
            )
        if "grid" in described:
            function = _with_one(function, described["config"])[tuple(described["grid"])]
        return function, described, pickle.loads(files[VALUES_FILE])

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        function, described, constants = self._binary("")

        def bind(bases: Bases) -> Call:
            bases, values = {**self._fixed, **bases}, dict(constants)
            for name, buffer in described["buffers"].items():
                array = bases[self._places[buffer].base]
                converts = buffer in described["tensors"] and not is_tensor(array)
                values[name] = as_torch(array) if converts else array
            by_place = [values[name] for name in described["by_place"]]
            by_name = {own: values[name] for own, name in described["by_name"].items()}
            outputs = {name: values[name] for name in described["outputs"]}
            return Storing(functools.partial(function, *by_place, **by_name), storing(outputs))

        return bind


def _with_one(kernel: Any, config: int) -> Any:
    """A Triton kernel, whose `@triton.autotune` has only that configuration left."""
    kernel = copy.copy(kernel)
    if is_tuner(kernel):
        kernel.configs = [kernel.configs[config]]
    else:
        kernel.fn = _with_one(kernel.fn, config)
    return kernel


def storing(outputs: Mapping[str, Array]) -> Callable[[Any], None]:
    """Copies what a function returns to the outputs. Anything but arrays is passed over."""

    def store(value: Any) -> None:
        for name, given in by_output(value, tuple(outputs)).items():
            if (target := outputs.get(name)) is None or given is target:
                continue
            if is_tensor(target):
                given = given.detach() if is_tensor(given) else as_torch(np.array(given))
            else:
                given = as_numpy(given)
            if math.prod(given.shape) != math.prod(target.shape):
                shapes = f"{list(given.shape)} for {name}, which is {list(target.shape)}"
                raise StageError(Status.WRONG_RESULT, f"it returned {shapes}")
            target[...] = given.reshape(target.shape)

    return store
