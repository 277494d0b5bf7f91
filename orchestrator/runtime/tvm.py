"""Loads and calls a CPU kernel. It needs TVM's runtime only, which starts seconds sooner."""

import ctypes
import functools
import importlib
import tempfile
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi.libinfo import load_lib_ctypes

from orchestrator.ops.base import Shape
from orchestrator.runtime.buffers import Place
from orchestrator.runtime.build import Launch
from orchestrator.runtime.launcher import AnySize, Bases, Bind, Call, Launcher, in_order

_RUNTIME = load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")  # Has the thread pool.


class TvmLauncher(Launcher):
    """A kernel takes DLPack tensors, whose shapes and dtypes it checks, or else addresses."""

    def _load(self, file: str) -> Any:
        if file.endswith(".ll"):
            importlib.import_module("tvm")  # For its JIT.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, Path(file).name)
            path.write_bytes(self._build.files[file])
            return tvm_ffi.load_module(str(path))

    def _any_size(self, launch: Launch) -> AnySize:
        function = self._binary(launch.binary)[launch.kernel]
        kinds = [(name, name in launch.scalars) for name in launch.args]

        def start(blocks: int, values: Mapping[str, Any]) -> None:
            function(
                *[values[n] if is_scalar else ctypes.c_void_p(values[n]) for n, is_scalar in kinds]
            )

        return start

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        steps, fixed = [], self._fixed
        for launch in launches:
            args: list[Any] = [None] * len(launch.args)
            open_slots, numbers = [], launch.numbers
            for slot, (name, shape) in enumerate(zip_longest(launch.args, launch.shapes)):
                if name in numbers:
                    args[slot] = numbers[name][1]
                elif (place := self._places[name]).base in fixed:
                    args[slot] = self._argument(fixed, shape, place)
                else:
                    open_slots.append((slot, shape, place))
            steps.append((self._binary(launch.binary)[launch.kernel], args, open_slots))

        def bind(bases: Bases) -> Call:
            calls = []
            for function, known, open_slots in steps:
                args = known.copy()
                for slot, shape, place in open_slots:
                    args[slot] = self._argument(bases, shape, place)
                calls.append(functools.partial(function, *args))
            return in_order(calls, alive=(self, bases))

        return bind

    def _argument(self, bases: Bases, shape: Shape | None, place: Place) -> Any:
        if shape is None:
            return ctypes.c_void_p(self._host.address(bases[place.base]) + place.offset)
        view = np.ndarray(shape, place.dtype, bases[place.base], place.offset)
        # Older DLPack has no way to pass a read-only array.
        return tvm_ffi.from_dlpack(view.__dlpack__(max_version=(1, 0)))
