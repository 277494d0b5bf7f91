"""Loads a template's library, and calls it through the two functions that every profiler has."""

import ctypes
import importlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from orchestrator.backends.base import Call
from orchestrator.errors import StageError, Status
from orchestrator.ops.base import Array

_UNSUPPORTED = 2  # The code of a REQUIRE that has failed.
_ALIGNMENT = 256
_GUARD = 0x5A


def bind(content: bytes, dimensions: Sequence[int], arrays: Sequence[Array], on_gpu: bool) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(content)
        library = ctypes.CDLL(str(path))
    message, needed = ctypes.create_string_buffer(1024), ctypes.c_size_t()
    sides = (ctypes.c_int64 * len(dimensions))(*dimensions)
    pointers = (ctypes.c_void_p * (len(arrays) + 1))(*map(_address, arrays))

    def checked(code: int) -> None:
        if code:
            status = Status.UNSUPPORTED if code == _UNSUPPORTED else Status.RUNTIME_ERROR
            raise StageError(status, message.value.decode(errors="replace"))

    checked(library.kernelsweep_workspace(sides, pointers, ctypes.byref(needed), message))
    # Only the kernel knows its size. All ones are NaN, so what isn't written first shows.
    size = needed.value + 2 * _ALIGNMENT
    torch = importlib.import_module("torch") if on_gpu else None
    memory = (
        torch.empty(size, dtype=torch.uint8, device="cuda") if torch else np.empty(size, "uint8")
    )
    start = -_address(memory) % _ALIGNMENT
    memory[...], guard = 0xFF, memory[start + needed.value :]
    guard[...] = _GUARD
    pointers[-1] = _address(memory) + start
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if torch else 0)
    unchecked = [guard]

    def call(alive: object = (memory, arrays)) -> None:  # The library has only their addresses.
        checked(library.kernelsweep_launch(sides, pointers, stream, message))
        # The first call is the harness's check, and is not timed.
        if unchecked and (unchecked.pop() != _GUARD).any():
            raise StageError(Status.WRONG_RESULT, "the kernel wrote outside its workspace")

    return call


def _address(array: Array) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())
