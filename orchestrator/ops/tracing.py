"""Turns a user's code into a PrimFunc, or says what is wrong with it."""

import json
import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import te, topi

from orchestrator.ops import functions
from orchestrator.ops.base import COMPUTED_DTYPES, Operand
from orchestrator.ops.expr import Expression, Input, Script, input_name, run
from orchestrator.ops.reference import FLOAT64_TOLERANCE, TOLERANCE
from orchestrator.util.caches import per_sweep
from orchestrator.util.sources import last_line

_LOOSEST = 0.1
_SMALL_INTEGERS = 8  # Without a range, integers are under this, and from its negative if signed.

Lines = dict[Any, int | None]  # Where each of the user's operations was made.


def predefined_names(script: Script) -> dict[str, Any]:
    names = {"__name__": "expression", "tvm": tvm, "te": te, "topi": topi, "np": np}
    inputs = {
        name: te.placeholder(shape, dtype, name=name)
        for name, shape, dtype, _ in script.declared
        if shape is not None
    }
    return {**names, **json.loads(script.values), **inputs}


@per_sweep  # A point asks for its problem again and again.
def trace(script: Script) -> Expression:
    with _noting_lines(script) as lines:
        *listed, output = _result(script)
    tensors = _graph(output)
    for tensor in tensors:
        is_operand = tensor.same_as(output) or isinstance(tensor.op, te.PlaceholderOp)
        _require_plain(script, tensor, is_operand, lines.get(tensor.op))
    placeholders = [t for t in tensors if isinstance(t.op, te.PlaceholderOp)]
    inputs = _inputs(script, placeholders)
    try:
        function = te.create_prim_func([*placeholders, output])
    except Exception as error:  # TVM's errors have no common base.
        raise script.error(f"TVM cannot lower it: {error}", lines.get(output.op)) from error
    for name, nth, fault in functions.faults(function):
        namesakes = [t for t in tensors if t.op.name == name and isinstance(t.op, te.ComputeOp)]
        line = lines.get(namesakes[nth].op) if nth < len(namesakes) else None
        raise script.error(f"{name} {fault}", line)
    function = functions.renamed(function)
    first = [_name(script, t) for t in listed] + [tensor.name for tensor in script.declared]
    rank = {name: (*first, t.name).index(t.name) for name, t in inputs.items()}
    dtypes = [str(tensor.dtype) for tensor in (*placeholders, output)]
    tolerance, note = _tolerance(tensors)
    names, sizes = script.names(), [name for name in json.loads(script.values) if name != "dtype"]
    for name in {"reference", "baseline"} & names.keys():
        script.bound(name, dict.fromkeys([*sizes, *(tensor.name for tensor in inputs.values())]))
    return Expression(
        function=tvm.ir.save_json(function),
        structural_hash=int(tvm_ffi.structural_hash(function)),
        inputs=inputs,
        user_order=tuple(sorted(inputs, key=rank.__getitem__)),
        output=Operand(
            tuple(map(int, output.shape)), str(output.dtype), "output", _name(script, output)
        ),
        dtype=next((dtype for dtype in dtypes if dtype in TOLERANCE), None),
        flops=functions.flops(function),
        tolerance=script.tolerance() or tolerance,
        note=None if script.tolerance() else note,
        has_reference="reference" in names,
        has_baseline="baseline" in names,
    )


def _result(script: Script) -> list[te.Tensor]:
    """Any inputs that the code lists, and its output."""
    names, values = run(script)
    if "expression" in names:
        known = *json.loads(script.values), *(i.name for i in script.declared if i.name in names)
        values = [script.call("expression", {name: names[name] for name in known})]
    for value in reversed(values):
        tensors: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
        if tensors and all(isinstance(tensor, te.Tensor) for tensor in tensors):
            *listed, output = tensors
            if isinstance(output.op, te.PlaceholderOp):
                raise script.error("its last tensor is an input, and should be the output")
            if not all(isinstance(tensor.op, te.PlaceholderOp) for tensor in listed):
                raise script.error("a list should have the inputs and then one output")
            return tensors
    who = "its function expression" if "expression" in names else "one of its statements"
    raise script.error(f"{who} should give a tensor, such as that of te.compute")


@contextmanager
def _noting_lines(script: Script) -> Iterator[Lines]:
    """TVM keeps no places, and finds some faults only once the code has ended."""
    lines: Lines = {}
    makers, earlier = (te.compute.__code__, te.placeholder.__code__), sys.getprofile()

    def note(frame: FrameType, event: str, made: Any) -> None:
        if event == "return" and frame.f_code in makers and made is not None:
            op = (made[0] if isinstance(made, tuple) else made).op
            lines[op] = last_line(traceback.extract_stack(frame), script.source)

    sys.setprofile(note)
    try:
        yield lines
    finally:
        sys.setprofile(earlier)


def _graph(output: te.Tensor) -> list[te.Tensor]:
    """Each tensor after those that it reads. Equal expressions give the same order."""
    order: dict[tuple[Any, int], te.Tensor] = {}

    def visit(tensor: te.Tensor) -> None:
        if (tensor.op, tensor.value_index) not in order:
            for source in tensor.op.input_tensors:
                visit(source)
            order[tensor.op, tensor.value_index] = tensor

    visit(output)
    return list(order.values())


def _require_plain(script: Script, tensor: te.Tensor, is_operand: bool, line: int | None) -> None:
    name = _name(script, tensor) or "an input"
    if is_operand and str(tensor.dtype) not in COMPUTED_DTYPES:
        raise script.error(
            f"{name} is {tensor.dtype}: choose from {', '.join(COMPUTED_DTYPES)}", line
        )
    body = tensor.op.body[0] if isinstance(tensor.op, te.ComputeOp) else None
    # The reference would lose them too, and so the check would pass.
    if isinstance(body, tvm.tirx.Reduce) and (body.init or not getattr(body.condition, "value", 0)):
        message = "TVM drops a reduction's where and init: use te.if_then_else, or a further tensor"
        raise script.error(message, line)
    if not all(isinstance(side, tvm.tirx.IntImm) and side.value > 0 for side in tensor.shape):
        shape = ", ".join(map(str, tensor.shape))
        raise script.error(f"{name} should have fixed, positive sizes, and has ({shape})", line)


def _name(script: Script, tensor: te.Tensor) -> str:
    """The name that it was given, or else its variable's."""
    if tensor.op.name not in ("placeholder", "compute"):
        return str(tensor.op.name)
    variables = (n for n, value in script.names().items() if tensor.same_as(value))
    return next(variables, "output" if tensor.op.name == "compute" else "")


def _inputs(script: Script, placeholders: list[te.Tensor]) -> dict[str, Input]:
    declared = {tensor.name: tensor for tensor in script.declared}
    inputs: dict[str, Input] = {}
    for index, tensor in enumerate(placeholders):
        key, dtype = input_name(index), str(tensor.dtype)
        name = _name(script, tensor) or key
        if any(other.name == name for other in inputs.values()):
            raise script.error(f"two inputs are named {name}")
        span = declared.pop(name).range if name in declared else None
        if "int" in dtype:
            span = span or (0 if dtype.startswith("u") else -_SMALL_INTEGERS, _SMALL_INTEGERS)
            limits = np.iinfo(dtype)
            if not limits.min <= span[0] <= span[1] - 1 <= limits.max:
                raise script.error(f"op.inputs.{name}.range should have values of {dtype}")
        inputs[key] = Input(name, tuple(map(int, tensor.shape)), dtype, span)
    for name in declared:
        raise script.error(f"op.inputs has {name}, which the output doesn't depend on")
    return inputs


def _tolerance(tensors: list[te.Tensor]) -> tuple[float, str | None]:
    """That of the narrowest type. A sum in 16 bits loses more, by the root of its length."""
    limit = max(TOLERANCE.get(str(tensor.dtype), FLOAT64_TOLERANCE) for tensor in tensors)
    note = None
    for tensor in tensors:
        dtype, axes = str(tensor.dtype), getattr(tensor.op, "reduce_axis", ())
        if dtype in ("float16", "bfloat16") and axes:
            terms = math.prod(int(getattr(axis.dom.extent, "value", 1)) for axis in axes)
            wider = min(_LOOSEST, TOLERANCE[dtype] * math.sqrt(terms) / 3)
            picks = isinstance(tensor.op.body[0].combiner.result[0], tvm.tirx.Max | tvm.tirx.Min)
            if wider > limit and not picks:
                limit = wider
                note = f"the expression sums {terms} terms in {dtype}, so it may err by {limit:.1g}"
    return limit, note
