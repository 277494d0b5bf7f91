"""The files with which a template or a scheduled expression runs without kernelsweep."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from orchestrator.backends.tvm.expr import RECORD_FILE, SOURCE_FILE
from orchestrator.export.rendering import one_line, rendered
from orchestrator.ops.base import Problem
from orchestrator.ops.expr import Expr, input_name
from orchestrator.runtime.build import Build
from orchestrator.runtime.template import CALL_FILE

FORMAT = 1
_FAILED_S = 1e10  # MetaSchedule's time for a candidate that has none.
# Python would take "coding=..." in a comment of the user's for the encoding, if that came first.
_ENCODING = b"# coding: utf-8\n"
SUMMARY_FILE = "summary.json"
# The builds of a point's candidates, each with its microseconds, which are infinite for a failure.
Tried = Iterable[tuple[Build, float]]


def standalone_files(
    problem: Problem, build: Build, time_us: float | None, tried: Tried
) -> dict[str, bytes]:
    """They replace the build's files of the same name. Other kernels have none."""
    if CALL_FILE in build.files:
        files = {name: text for name, text in build.files.items() if name.startswith("profiler.")}
        summary = {"dimensions": json.loads(build.files[CALL_FILE])["dimensions"]}
    elif RECORD_FILE in build.files:
        files, summary = _of_expression(problem, build)
        files |= _database(build, tried)
    else:
        return {}
    summary = {"format_version": FORMAT, "time_us": time_us, **summary}
    return files | {SUMMARY_FILE: json.dumps(summary, indent=1).encode()}


def _of_expression(problem: Problem, build: Build) -> tuple[dict[str, bytes], dict[str, Any]]:
    manifest, operands = build.manifest, _operands(problem)
    workspace = max((span.start + span.size for span in manifest.workspace.values()), default=0)
    values = {"operands": operands, "manifest": manifest, "workspace": workspace}
    values["name"] = problem.op.name
    files = {SOURCE_FILE: _ENCODING + _comment(problem, "#") + build.files[SOURCE_FILE]}
    if "kernel.cu" in build.files:
        files["kernel.cu"] = _comment(problem, "//") + build.files["kernel.cu"]
        files["launch.cu"] = rendered("launch.cu", values)
    else:
        files[manifest.binary] = build.files[manifest.binary]
        files["launch.py"] = rendered("launch.py", values)
    fields = "kernel", "args", "grid", "block", "dynamic_shared_bytes"
    return files, {
        "operands": operands,
        "workspace_bytes": workspace,
        "workspace": {name: dataclasses.asdict(span) for name, span in manifest.workspace.items()},
        "launches": [{key: getattr(one, key) for key in fields} for one in manifest.launches],
    }


def _operands(problem: Problem) -> list[dict[str, Any]]:
    """The inputs in the user's order, and the output."""
    operands = [
        {"buffer": name, "name": one.label or name, "shape": one.shape, "dtype": one.dtype}
        for name, one in problem.operands.items()
    ]
    if not isinstance(problem.op, Expr):
        operands[-1]["shape"] = problem.op.output_shape()
    return operands


def _comment(problem: Problem, mark: str) -> bytes:
    op = problem.op
    if isinstance(op, Expr):
        lines, sizes = op.file.source.strip().splitlines(), op.sizes
        words = set(re.findall(r"\w+", op.file.source))
        sizes = {name: value for name, value in sizes.items() if name in words}
    else:
        lines, sizes = [op.name], op.model_dump()
    lines += ["", ", ".join(f"{name} = {value}" for name, value in sizes.items())] if sizes else []
    lines.append("")
    for index, operand in enumerate(_operands(problem)):
        is_own = isinstance(op, Expr) or operand["buffer"] in problem.outputs
        own = operand["buffer"] if is_own else input_name(index)  # The function's name for it.
        lines.append("{} is {name}: {dtype} {shape}".format(own, **operand))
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
