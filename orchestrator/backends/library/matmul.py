"""One batched GEMM, which takes each transpose as a flag."""

import functools
from types import ModuleType

from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.matmul import Matmul
from orchestrator.runtime.calls import Call


def bind(library: ModuleType, problem: Problem, buffers: dict[str, Array], params: Params) -> Call:
    assert isinstance(problem.op, Matmul)
    return functools.partial(library.matmul, *problem.op.factors(buffers), out=buffers["O"])
