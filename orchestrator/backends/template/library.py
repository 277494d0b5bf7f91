"""Loads a template's library, and calls it through the two functions that every profiler has."""

import ctypes
import importlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from orchestrator.backends.base import Call, OwnWorkspace
from orchestrator.errors import StageError, Status
from orchestrator.ops.base import Array

CALL_FILE = "call.json"  # Its dimensions, and its buffers in order.
_UNSUPPORTED = 2  # The code of a REQUIRE that has failed.
_ALIGNMENT = 256
_GUARD, _GUARD_BYTES = 0x5A, 4096


class Library:
    """`pointers` are those of the next call: its buffers, and then its workspace."""

    def __init__(self, content: bytes, dimensions: Sequence[int], buffers: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.so")
            path.write_bytes(content)
            self._library = ctypes.CDLL(str(path))
        self._message = ctypes.create_string_buffer(1024)
        self._sides = (ctypes.c_int64 * len(dimensions))(*dimensions)
        self.pointers = (ctypes.c_void_p * (buffers + 1))()

    def workspace_bytes(self) -> int:
        needed = ctypes.c_size_t()
        self._call(self._library.kernelsweep_workspace, ctypes.byref(needed))
        return needed.value

    def launch(self, stream: int) -> None:
        self._call(self._library.kernelsweep_launch, ctypes.c_void_p(stream))

    def _call(self, function: Callable[..., int], argument: object) -> None:
        if code := function(self._sides, self.pointers, argument, self._message):
            status = Status.UNSUPPORTED if code == _UNSUPPORTED else Status.RUNTIME_ERROR
            raise StageError(status, self._message.value.decode(errors="replace"))


def bind(content: bytes, dimensions: Sequence[int], arrays: Sequence[Array], on_gpu: bool) -> Call:
    library = Library(content, dimensions, len(arrays))
    library.pointers[:-1] = list(map(_address, arrays))
    needed = library.workspace_bytes()
    # Only the kernel knows its size. All ones are NaN, so what isn't written first shows.
    size = needed + 2 * _GUARD_BYTES + _ALIGNMENT
    torch = importlib.import_module("torch") if on_gpu else None
    memory = (
        torch.empty(size, dtype=torch.uint8, device="cuda") if torch else np.empty(size, "uint8")
    )
    start = _GUARD_BYTES + -_address(memory) % _ALIGNMENT
    memory[...] = _GUARD
    memory[start : start + needed] = 0xFF
    library.pointers[-1] = _address(memory) + start
    stream = torch.cuda.current_stream().cuda_stream if torch else 0

    def call(alive: object = (memory, arrays)) -> None:  # The library has only their addresses.
        library.launch(stream)

    def verify_guards() -> None:
        if any((zone != _GUARD).any() for zone in (memory[:start], memory[start + needed :])):
            raise StageError(Status.WRONG_RESULT, "the kernel wrote outside its workspace")

    return OwnWorkspace(call, verify_guards)


def _address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())
