"""Loads and calls a CPU kernel. It needs TVM's runtime only, which starts seconds sooner."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import tvm_ffi
from tvm_ffi.libinfo import load_lib_ctypes

from orchestrator.backends.base import Call, Launch
from orchestrator.ops.base import Array

_RUNTIME = load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")  # Has the thread pool.


class Binary:
    def __init__(self, name: str, content: bytes) -> None:
        if name.endswith(".ll"):
            importlib.import_module("tvm")  # For its JIT.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, Path(name).name)
            path.write_bytes(content)
            self._module = tvm_ffi.load_module(str(path))

    def function(self, launch: Launch) -> Callable[..., object]:
        function: Callable[..., object] = self._module[launch.kernel]
        return function

    def bind(self, launch: Launch, buffers: dict[str, Array]) -> Call:
        arrays = zip(launch.args, launch.shapes, strict=True)
        shaped = (buffers[name].reshape(shape) for name, shape in arrays)
        return functools.partial(self.function(launch), *map(tvm_ffi.from_dlpack, shaped))


def wait() -> None:
    """A call on a CPU has ended when it returns."""
