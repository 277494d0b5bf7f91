"""Renders TVMScript from the templates in `kernels`. This needs no TVM, which is slow to import."""

import math
import operator

import jinja2
import numpy as np

from orchestrator.ops.base import Problem
from orchestrator.util.keys import PACKAGE
from orchestrator.util.templates import environment


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


_ENVIRONMENT = environment(jinja2.FileSystemLoader(sorted(PACKAGE.glob("kernels/*/"))))
_ENVIRONMENT.globals.update(ceil_div=ceil_div, gcd=math.gcd, lowest=float(np.finfo(np.float32).min))
_ENVIRONMENT.filters.update(xor=operator.xor)


def render(template: str, **values: object) -> str:
    """TVM's parser takes no imports, so the text leaves `T`, tvm.script.tirx, to its reader."""
    return _ENVIRONMENT.get_template(f"{template}.py.j2").render(values)


def signature(problem: Problem) -> dict[str, object]:
    """The values for a kernel that takes the op's own operands, and a dense output."""
    operands = {name: (math.prod(one.shape), one.dtype) for name, one in problem.operands.items()}
    return {"name": problem.op.name, "operands": operands, "op": problem.op}
