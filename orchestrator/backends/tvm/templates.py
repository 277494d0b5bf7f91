"""Renders TVMScript from the templates in `kernels`. This needs no TVM, which is slow to import."""

import math
import operator
from pathlib import Path

import jinja2
import numpy as np

from orchestrator.backends.comments import one_line
from orchestrator.ops.base import Problem


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "kernels"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.globals.update(ceil_div=ceil_div, gcd=math.gcd, lowest=float(np.finfo(np.float32).min))
_ENVIRONMENT.filters.update(xor=operator.xor, one_line=one_line)


def render(template: str, **values: object) -> str:
    """TVM's parser takes no imports, so the text leaves `T`, tvm.script.tirx, to its reader."""
    return render_file(f"{template}.py", **values)


def render_file(file: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(f"{file}.j2").render(values)


def signature(problem: Problem) -> dict[str, object]:
    """The values for a kernel that takes the op's own operands, and a dense output."""
    shapes = problem.op.input_shapes() | {"O": problem.op.output_shape()}
    operands = {name: (math.prod(shape), problem.dtype) for name, shape in shapes.items()}
    return {"name": problem.op.name, "operands": operands, "op": problem.op}
