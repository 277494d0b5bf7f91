"""Loads and calls a CPU kernel. It needs TVM's runtime only, which starts seconds sooner."""

import functools
import importlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi.libinfo import load_lib_ctypes

from orchestrator.ops.base import Shape
from orchestrator.runtime.buffers import Place
from orchestrator.runtime.build import Launch
from orchestrator.runtime.launcher import Bases, Bind, Call, Launcher, in_order

_RUNTIME = load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")  # Has the thread pool.


class TvmLauncher(Launcher):
    """Its kernels take DLPack tensors, whose shapes and dtypes they check."""

    def _load(self, file: str) -> Any:
        if file.endswith(".ll"):
            importlib.import_module("tvm")  # For its JIT.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, Path(file).name)
            path.write_bytes(self._build.files[file])
            return tvm_ffi.load_module(str(path))

    def _binder(self, launches: Sequence[Launch]) -> Bind:
        steps, fixed = [], self._fixed
        for launch in launches:
            places = map(self._places.__getitem__, launch.args)
            slots = list(enumerate(zip(launch.shapes, places, strict=True)))
            args = [_tensor(fixed, s, p) if p.base in fixed else None for _, (s, p) in slots]
            open_slots = [(slot, s, p) for slot, (s, p) in slots if p.base not in fixed]
            steps.append((self._binary(launch.binary)[launch.kernel], args, open_slots))

        def bind(bases: Bases) -> Call:
            calls = []
            for function, known, open_slots in steps:
                args = known.copy()
                for slot, shape, place in open_slots:
                    args[slot] = _tensor(bases, shape, place)
                calls.append(functools.partial(function, *args))
            return in_order(calls)

        return bind


def _tensor(bases: Bases, shape: Shape, place: Place) -> Any:
    view = np.ndarray(shape, place.dtype, bases[place.base], place.offset)
    # Older DLPack has no way to pass a read-only array.
    return tvm_ffi.from_dlpack(view.__dlpack__(max_version=(1, 0)))
