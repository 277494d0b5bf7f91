"""The function `baseline` of a user's file."""

from types import ModuleType

from orchestrator.backends.base import Call, Params, Returning
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.custom import Custom


def bind(library: ModuleType, problem: Problem, buffers: dict[str, Array], params: Params) -> Call:
    op = problem.op
    assert isinstance(op, Custom)
    return Returning(op.file.bound("baseline", op.sizes | buffers))
