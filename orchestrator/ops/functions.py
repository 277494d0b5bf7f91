"""Reads, renames and evaluates the unscheduled PrimFunc of an expression."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm import s_tir, tirx

from orchestrator.ops.expr import input_name
from orchestrator.util.devices import usable_cpus
from orchestrator.util.errors import UsageError

_NARROW = "float16", "bfloat16", "float32"
_MOST_VARIABLES = 8  # Of an index whose corners are tried.


def found(root: Any, kind: Any) -> list[Any]:
    """The nodes of a kind, each once and inner ones first."""
    nodes: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, nodes.append), order="post")
    return list(dict.fromkeys(nodes))


def flops(function: tirx.PrimFunc) -> float | None:
    with contextlib.suppress(Exception):  # It can't count every kind of loop.
        return float(s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": function}))) or None
    return None


def faults(function: tirx.PrimFunc) -> Iterator[tuple[str, int, str]]:
    """What is certainly wrong with a tensor, after its name and how many before it had that."""
    earlier: list[str] = []
    for block in found(function.body, s_tir.SBlock):
        if not isinstance(store := block.body, tirx.BufferStore):
            continue
        domains = {axis.var: axis.dom for axis in block.iter_vars}
        name, value = store.buffer.name, store.value
        nth = earlier.count(name)
        earlier.append(name)
        for variable in () if found(value, tirx.Let) else found(value, tvm.ir.Var):
            if isinstance(variable.ty, tvm.ir.PrimType) and variable not in domains:
                yield name, nth, f"uses {variable.name} outside of a reduction over it"
        calls = (getattr(call.op, "name", "") for call in found(value, tvm.ir.Call))
        guarded = found(value, tirx.Select) or any("if_then_else" in call for call in calls)
        for load in () if guarded else found(value, tvm.ir.TensorLoad):
            yield from ((name, nth, text) for text in _outside(load, domains))


def _outside(load: Any, domains: dict[Any, Any]) -> Iterator[str]:
    """TVM's own check goes by intervals, and would refuse A[i - i % 4]."""
    for axis, (index, side) in enumerate(zip(load.indices, load.source.shape, strict=True)):
        used = [variable for variable in found(index, tvm.ir.Var) if variable in domains]
        ends = ((domains[v].min, domains[v].min + domains[v].extent - 1) for v in used)
        for corner in itertools.product(*ends) if len(used) <= _MOST_VARIABLES else ():
            analyzer = tvm.sym.Analyzer()
            for variable, end in zip(used, corner, strict=True):
                analyzer.bind(variable, end)
            value = analyzer.simplify(index)
            if isinstance(value, tirx.IntImm) and not 0 <= value.value < side.value:
                place = f"index {value.value} of axis {axis}, which has {side.value}"
                yield f"reads {load.source.name} at {place}"


def renamed(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """With names that follow from its structure, because a schedule finds its blocks by name."""
    graph = json.loads(tvm.ir.save_json(function))
    nodes = graph["nodes"]
    whole = nodes[graph["root_index"]]["data"]
    *inputs, output = nodes[whole["params"]]["data"]
    # Schedules look for the block named root. A user's tensor may have that name too.
    has_root = (
        isinstance(function.body, s_tir.SBlockRealize) and function.body.block.name_hint == "root"
    )
    root = nodes[whole["body"]]["data"]["block"] if has_root else None
    operands = {place: input_name(index) for index, place in enumerate(inputs)} | {output: "O"}
    counts = {kind: itertools.count() for kind in ("temporary", "i", "block")}
    for place, node in enumerate(list(nodes)):
        if node["type"] == "ir.Var":
            is_buffer = nodes[node["data"]["ty"]]["type"] == "tirx.BufferType"
            field, kind = "name", "temporary" if is_buffer else "i"
        elif node["type"] == "s_tir.SBlock" and place != root:
            field, kind = "name_hint", "block"
        else:
            continue
        node["data"][field] = len(nodes)
        name = operands.get(place) or f"{kind}{next(counts[kind])}"
        nodes.append({"type": "ffi.String", "data": name})
    return tvm.ir.load_json(json.dumps(graph))


def free_loops(schedule: s_tir.Schedule) -> Iterator[tuple[Any, list[Any]]]:
    """Each tensor's block, with the loops over its independent elements."""
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        axes = zip(schedule.get_loops(block), schedule.get(block).iter_vars, strict=False)
        yield block, [loop for loop, axis in axes if axis.iter_type == tirx.IterVar.DataPar]


def spread_over_threads(schedule: s_tir.Schedule) -> None:
    """Those of a CPU."""
    for _, free in free_loops(schedule):
        if free:
            schedule.parallel(schedule.fuse(*free))


def evaluate(saved: str, inputs: list[np.ndarray], widened: bool) -> NDArray[np.float64]:
    """In the order in which it is written, and if `widened` with float64 for every narrower float.

    Only each tensor's independent elements are spread over the threads.
    """
    graph = json.loads(saved)
    for node in graph["nodes"]:
        if widened and node["type"] == "ir.PrimType" and node["data"]["dtype"] in _NARROW:
            node["data"]["dtype"] = "float64"
        elif node["type"] == "ir.Op" and node["data"].endswith("reinterpret"):
            raise UsageError("an expression that reinterprets bits needs a function reference")
    function = tvm.ir.load_json(json.dumps(graph))
    schedule = s_tir.Schedule(function)
    spread_over_threads(schedule)
    # Beside a GPU, Ray has left this process one thread.
    os.environ.setdefault("TVM_NUM_THREADS", str(usable_cpus()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    last = function.params[-1]
    output = tvm.runtime.empty(tuple(map(int, last.shape)), str(last.dtype))
    tvm.tirx.build(schedule.mod, target="llvm")["main"](*map(tvm.runtime.tensor, inputs), output)
    return np.asarray(output.numpy(), dtype=np.float64)
