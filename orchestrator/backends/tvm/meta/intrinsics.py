"""Registers the few tensor intrinsics that we use."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tvm
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

# A first TuneContext would import all of TVM's own, which takes 30 s and can't be turned off.
sys.modules.setdefault("tvm.s_tir.tensor_intrin", ModuleType("tvm.s_tir.tensor_intrin"))


def wmma_groups() -> list[dict[str, str]]:
    """For products of float16."""
    return [
        {"init": _registered("init", total), "store": _registered("store", total)}
        | {"load_a": _registered("load_a"), "load_b": _registered("load_b", transposed=transposed)}
        | {"compute": _registered("compute", total, transposed)}
        for total in ("float32", "float16")
        for transposed in (False, True)
    ]


@functools.cache
def _registered(step: str, total: str = "float16", transposed: bool = False) -> str:
    """Its name. TVM can't lower two types in one scope of shared memory, so sums get their own."""
    a, b = ("float16", "wmma.matrix_a"), ("float16", "wmma.matrix_b")
    sums = total, "wmma.accumulator"
    buffers = {
        "init": {"C": sums},
        "load_a": {"A": ("float16", "shared"), "C": a},
        "load_b": {"A": ("float16", "shared"), "C": b},
        "compute": {"A": a, "B": b, "C": sums},
        "store": {"A": sums, "C": (total, "shared.dyn")},
    }[step]
    # TVM's rule reads the layout from "trans" in the name.
    name = f"kernelsweep_wmma_{step}_{total}{'_trans' * transposed}"
    forms = (_function(form, step, buffers, transposed) for form in (_as_loops, _as_instruction))
    tvm.s_tir.TensorIntrin.register(name, *forms)
    return name


def _function(
    body: Callable[..., None], step: str, types: dict[str, tuple[str, str]], transposed: bool
) -> tvm.tirx.PrimFunc:
    """One of WMMA's steps on 16 x 16 fragments."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("wmma")
        buffers = {}
        for name, (dtype, scope) in types.items():
            handle = T.arg(f"{name}_handle", T.handle())
            strides = [f"{name}_pitch", f"{name}_step"] if body is _as_instruction else None
            buffers[name] = T.match_buffer(
                handle, (16, 16), dtype, strides=strides, scope=scope, align=64, offset_factor=16
            )
            IRBuilder.name(name, buffers[name])
        with T.sblock("root"):
            read = {"init": "", "compute": "CAB"}.get(step, "A")
            T.reads([buffers[name][0:16, 0:16] for name in read])
            T.writes(buffers["C"][0:16, 0:16])
            body(step, transposed, *map(buffers.get, "ABC"))
    return builder.get()


def _as_loops(step: str, transposed: bool, a: Any, b: Any, c: Any) -> None:
    """What TVM matches."""
    if step != "compute":
        with T.grid(16, 16) as indices, T.sblock(step):
            row, col = T.axis.remap("SS", indices)
            T.buffer_store(c, tvm.tirx.const(0, c.dtype) if a is None else a[row, col], [row, col])
        return
    with T.grid(16, 16, 16) as indices, T.sblock("product"):
        row, col, depth = T.axis.remap("SSR", indices)
        left, right = a[row, depth], b[col, depth] if transposed else b[depth, col]
        product = left.astype(c.dtype) * right.astype(c.dtype)
        T.buffer_store(c, c[row, col] + product, [row, col])


def _as_instruction(step: str, transposed: bool, a: Any, b: Any, c: Any) -> None:
    """What TVM puts in its place."""

    def fragment(of: Any, *shape: int) -> tuple[Any, ...]:
        offset, pitch = of.elem_offset, of.strides[0]
        return of.data, *shape, offset // pitch // 16 * (pitch // 16) + offset % pitch // 16

    def memory(of: Any, access: str) -> tuple[Any, ...]:
        pointer = of.access_ptr(access, ptr_type=str(c.dtype))
        return pointer, of.strides[0], "col_major" if transposed else "row_major"

    if step == "init":
        call = T.tvm_fill_fragment(*fragment(c, 16, 16, 16), T.float32(0), dtype="void")
    elif step == "compute":
        call = T.tvm_mma_sync(*fragment(c), *fragment(a), *fragment(b), *fragment(c), dtype="void")
    elif step == "store":
        call = T.tvm_store_matrix_sync(*fragment(a, 16, 16, 16), *memory(c, "w"), dtype="void")
    else:
        call = T.tvm_load_matrix_sync(*fragment(c, 16, 16, 16), *memory(a, "r"), dtype="void")
    T.evaluate(call)
