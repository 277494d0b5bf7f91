"""Registers the few tensor intrinsics that we use."""

import functools
import sys
from types import ModuleType

import tvm
from tvm.script import tirx

from orchestrator.kernels.common.tvm_templates import render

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
    values = {"step": step, "buffers": buffers, "transposed": transposed}
    texts = (render("wmma", **values, as_instruction=is_one) for is_one in (False, True))
    # TVM's rule reads the layout from "trans" in the name.
    name = f"kernelsweep_wmma_{step}_{total}{'_trans' * transposed}"
    tvm.s_tir.TensorIntrin.register(name, *(tvm.script.from_source(t, {"T": tirx}) for t in texts))
    return name
