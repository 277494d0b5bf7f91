"""`backend=mkl`: SpMM of MKL's sparse BLAS, whose wheel has no binding for Python."""

import ctypes
import functools
import weakref
from ctypes import byref, c_char, c_float, c_size_t, c_void_p
from importlib import metadata
from typing import Any

import numpy as np

from orchestrator.backends.library import csr
from orchestrator.kernels.common.dtypes import not_on_a_cpu
from orchestrator.kernels.common.space import Space
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Planner
from orchestrator.runtime.build import Build
from orchestrator.runtime.hosts import CpuHost
from orchestrator.runtime.launcher import Call, Returning, in_order
from orchestrator.util.devices import Device

# The values of mkl_spblas.h.
_AS_IT_IS, _GENERAL, _BY_ROWS, _BY_COLUMNS = 10, 20, 101, 102
_MANY_CALLS = 10**6


class _Description(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diag", ctypes.c_int))


class Mkl(csr.CsrLibrary):
    """A static weight goes through its inspector once. It has no SDDMM."""

    library_name = "mkl"

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if device.kind != "cpu" or "weight" not in problem.masks:
            return "backend mkl runs SpMM on a CPU only"
        if not device.has("mkl"):
            return "backend mkl needs kernelsweep's mkl extra, which is for x86-64"
        return not_on_a_cpu(problem, device)

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        return csr.space(problem)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        host, is_static = CpuHost(), "W" in problem.op.static_operands
        if self.settings(build).get("transpose", 1):
            bind = functools.partial(_bound, _BY_ROWS, is_static)
            return csr.by_rows(problem, buffers, host, _transposer, bind)
        # By columns it reads I as it lies. Its output is then transposed, and may stay so.
        call = in_order(
            [_bound(_BY_COLUMNS, is_static, p) for p in csr.products(problem, buffers, host)]
        )
        matrices, m, n = problem.op.output_shape()
        return Returning(call, lambda _: buffers["O"].reshape(matrices, n, m).mT.copy())


def _bound(layout: int, is_static: bool, product: csr.Product) -> Call:
    mask, w, i, out = product
    if not len(mask.columns):
        return functools.partial(out.fill, 0)
    (m, k), n, matrix, description = mask.shape, out.shape[1], c_void_p(), _Description(_GENERAL)
    arrays = map(_address, (mask.offsets, mask.offsets[1:], mask.columns, w))
    _call("s_create_csr", byref(matrix), 0, m, k, *arrays)
    if is_static:  # The inspector may copy the values.
        _call("set_mm_hint", matrix, _AS_IT_IS, description, layout, n, _MANY_CALLS)
        _call("optimize", matrix)
    i_pitch, out_pitch = (n, n) if layout == _BY_ROWS else (k, m)
    arguments = _AS_IT_IS, c_float(1), matrix, description, layout, _address(i), n, i_pitch
    run = functools.partial(_call, "s_mm", *arguments, c_float(0), _address(out), out_pitch)
    weakref.finalize(run, _call, "destroy", c_void_p(matrix.value)).atexit = False
    return in_order([run], alive=product)


def _transposer(source: np.ndarray, target: np.ndarray) -> Call:
    n, k = map(c_size_t, source.shape[-2:])
    copy = functools.partial(_library().MKL_Somatcopy, c_char(b"R"), c_char(b"T"), n, k, c_float(1))
    pairs = zip(*(x.reshape(-1, *x.shape[-2:]) for x in (source, target)), strict=True)
    calls = [functools.partial(copy, _address(a), k, _address(b), n) for a, b in pairs]
    return in_order(calls, alive=target)


def _address(array: np.ndarray) -> c_void_p:
    return c_void_p(array.ctypes.data)


@functools.cache
def _library() -> ctypes.CDLL:
    file = next(f for f in metadata.files("mkl") or () if f.name.startswith("libmkl_rt.so"))
    return ctypes.CDLL(str(file.locate()))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"mkl_sparse_{name}")(*arguments):
        raise RuntimeError(f"mkl_sparse_{name} failed with status {status}")
