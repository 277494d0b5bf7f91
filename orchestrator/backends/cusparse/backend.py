"""`backend=cusparse`. It is called directly, because torch lets no one choose the algorithm."""

import ctypes
import functools
from ctypes import byref, c_int64, c_void_p
from typing import Any

from orchestrator.backends.library import csr
from orchestrator.backends.torch.csr import transposer
from orchestrator.kernels.common.space import Space
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Planner
from orchestrator.runtime.build import Build
from orchestrator.runtime.hosts import Host, host_of
from orchestrator.runtime.launcher import Call, in_order
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status

# The values of cusparse.h and library_types.h.
_ALGORITHMS = {"default": 0, "csr1": 4, "csr2": 6, "csr3": 12}
_DTYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_INDEX_32, _BY_ROWS, _NOT_SUPPORTED = 2, 2, 10
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)


class Cusparse(csr.CsrLibrary):
    """SpMM and SDDMM of its generic API, with their preprocessing done once."""

    imports, library_name = ("torch",), "cusparse"

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        return None if device.kind == "cuda" else "backend cusparse needs an NVIDIA GPU"

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        return csr.space(problem, algorithm=tuple(_ALGORITHMS))

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        host, settings = host_of("cuda"), self.settings(build)
        algorithm = _ALGORITHMS[str(settings.get("algorithm", "default"))]
        is_sampled = "output" in problem.masks
        bind = functools.partial(_bound, host, _DTYPES[problem.dtype], algorithm, is_sampled)
        if settings.get("transpose", not is_sampled):
            return csr.by_rows(problem, buffers, host, transposer, bind)
        parts = (csr.joined if is_sampled else csr.products)(problem, buffers, host)
        return in_order([bind(product, transposes=True) for product in parts])


def _bound(
    host: Host,
    dtype: int,
    algorithm: int,
    is_sampled: bool,
    product: csr.Product,
    transposes: bool = False,
) -> Call:
    mask, w, i, out = product
    if not len(mask.columns):  # A timer needs some work.
        nothing: Call = (w.new_empty(1) if is_sampled else out).zero_
        return nothing
    indices = [host.upload(own) for own in (mask.offsets, mask.columns)]

    def dense(x: Array) -> c_void_p:
        sides = map(c_int64, (*x.shape, x.shape[1]))
        return _created("CreateDnMat", *sides, c_void_p(x.data_ptr()), dtype, _BY_ROWS)

    def sparse(values: Array) -> c_void_p:
        sides = map(c_int64, (*mask.shape, len(mask.columns)))
        arrays = (c_void_p(x.data_ptr()) for x in (*indices, values))
        return _created("CreateCsr", *sides, *arrays, _INDEX_32, _INDEX_32, 0, dtype)

    left, result = (dense(w), sparse(out)) if is_sampled else (sparse(w), dense(out))
    routine, handle = "SDDMM" if is_sampled else "SpMM", _handle()
    _call("SetStream", handle, c_void_p(host.stream()))
    factors = 0, int(transposes), byref(_ONE), left, dense(i), byref(_ZERO), result
    arguments, size = (handle, *factors, _DTYPES["float32"], algorithm), ctypes.c_size_t()
    _call(f"{routine}_bufferSize", *arguments, byref(size))
    workspace = host.scratch(size.value)
    _call(f"{routine}_preprocess", *arguments, address := c_void_p(workspace.data_ptr()))
    run = functools.partial(_call, routine, *arguments, address)
    return in_order([run], alive=(product, indices, workspace))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cusparse").abs_path)
    library.cusparseGetErrorString.restype = ctypes.c_char_p
    return library


@functools.cache
def _handle() -> c_void_p:
    return _created("Create")


def _created(name: str, *arguments: Any) -> c_void_p:
    _call(name, byref(made := c_void_p()), *arguments)
    return made


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cusparse{name}")(*arguments):
        message = f"cusparse{name}: {_library().cusparseGetErrorString(status).decode()}"
        kind = Status.UNSUPPORTED if status == _NOT_SUPPORTED else Status.RUNTIME_ERROR
        raise StageError(kind, message)
