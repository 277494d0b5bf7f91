"""The function `baseline` of a user's file."""

from types import ModuleType

from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.user import UserOp
from orchestrator.runtime.calls import Call, Returning


def bind(library: ModuleType, problem: Problem, buffers: dict[str, Array], params: Params) -> Call:
    assert isinstance(problem.op, UserOp)
    return Returning(problem.op.bound("baseline", buffers))
