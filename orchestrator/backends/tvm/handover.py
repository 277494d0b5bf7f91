"""The files with which a scheduled expression goes elsewhere."""

import dataclasses
import json
import math
import re
from typing import NamedTuple

from orchestrator.backends.base import SUMMARY_FILE, Build, Tried
from orchestrator.backends.comments import one_line
from orchestrator.backends.tvm.scheduled import RECORD_FILE, SOURCE_FILE
from orchestrator.backends.tvm.templates import render_file
from orchestrator.ops.base import Problem, Shape
from orchestrator.ops.expr import Expr
from orchestrator.ops.expression import input_name

FORMAT = 1
_FAILED_S = 1e10  # MetaSchedule's time for a candidate that has none.
# Python would take "coding=..." in a comment of the user's for the encoding, if that came first.
_ENCODING = b"# coding: utf-8\n"
_C_TYPES = {"float16": "half", "bfloat16": "nv_bfloat16", "float32": "float", "float64": "double"}


class _Operand(NamedTuple):
    buffer: str  # The launches' name for it.
    name: str
    shape: Shape
    dtype: str

    @property
    def c_type(self) -> str:
        return _C_TYPES.get(self.dtype, f"{self.dtype}_t")


def handover(
    problem: Problem, build: Build, time_us: float | None, tried: Tried
) -> dict[str, bytes]:
    manifest, operands = build.manifest, _operands(problem)
    workspace = max((span.start + span.size for span in manifest.workspace.values()), default=0)
    values = {"operands": operands, "manifest": manifest, "workspace": workspace}
    values["name"] = problem.op.name
    files = {SOURCE_FILE: _ENCODING + _comment(problem, "#") + build.files[SOURCE_FILE]}
    if "kernel.cu" in build.files:
        files["kernel.cu"] = _comment(problem, "//") + build.files["kernel.cu"]
        files["launch.cu"] = render_file("launch.cu", **values).encode()
    else:
        files[manifest.binary] = build.files[manifest.binary]
        files["launch.py"] = render_file("launch.py", **values).encode()
    fields = "kernel", "args", "grid", "block", "dynamic_shared_bytes"
    summary = {
        "format_version": FORMAT,
        "time_us": time_us,
        "operands": [operand._asdict() for operand in operands],
        "workspace_bytes": workspace,
        "workspace": {name: dataclasses.asdict(span) for name, span in manifest.workspace.items()},
        "launches": [{key: getattr(one, key) for key in fields} for one in manifest.launches],
    }
    return files | {SUMMARY_FILE: json.dumps(summary, indent=1).encode()} | _database(build, tried)


def _operands(problem: Problem) -> list[_Operand]:
    """The inputs in the user's order, and the output."""
    op = problem.op
    if not isinstance(op, Expr):
        shapes = op.input_shapes() | {"O": op.output_shape()}
        return [_Operand(name, name, shape, problem.dtype) for name, shape in shapes.items()]
    expression, shapes = op.expression, op.input_shapes()
    inputs = ((key, expression.inputs[key]) for key in expression.user_order)
    return [
        *(_Operand(key, tensor.name, shapes[key], tensor.dtype) for key, tensor in inputs),
        _Operand("O", expression.output_name, expression.output_shape, expression.output_dtype),
    ]


def _comment(problem: Problem, mark: str) -> bytes:
    op = problem.op
    if isinstance(op, Expr):
        lines, sizes = op.file.source.strip().splitlines(), op.sizes
        words = set(re.findall(r"\w+", op.file.source))
        sizes = {name: value for name, value in sizes.items() if name in words}
    else:
        lines, sizes = [op.name], op.model_dump()
    lines += ["", ", ".join(f"{name} = {value}" for name, value in sizes.items())] if sizes else []
    own = {name: input_name(index) for index, name in enumerate(op.input_shapes())} | {"O": "O"}
    lines += [
        "",
        *(f"{own[o.buffer]} is {o.name}: {o.dtype} {o.shape}" for o in _operands(problem)),
    ]
    return "".join(one_line(f"{mark} {line}") + "\n" for line in lines).encode() + b"\n"


def _database(winner: Build, tried: Tried) -> dict[str, bytes]:
    """The two files of a JSONDatabase."""
    lines = []
    for build, us in tried:
        if RECORD_FILE in build.files:
            trace, _, *rest = json.loads(build.files[RECORD_FILE])["record"]
            lines.append([0, [trace, [us / 1e6 if us < math.inf else _FAILED_S], *rest]])
    tables = {
        "workload": [json.loads(winner.files[RECORD_FILE])["workload"]],
        "tuning_record": lines,
    }
    return {
        f"records/database_{name}.json": "".join(f"{json.dumps(line)}\n" for line in table).encode()
        for name, table in tables.items()
    }
