"""A user's Python callable as a back end."""

import functools
import math
import pickle
import sys
from typing import Any

import numpy as np
from pydantic import Field, InstanceOf

from orchestrator.backends.base import Backend, Candidate
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Csr, Dense, Layout, Plan, Planner, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call, Returning
from orchestrator.util.callables import Pickled
from orchestrator.util.devices import Device
from orchestrator.util.user_modules import UserModule


class Function(Backend):
    """It gets the op's inputs, and returns the outputs."""

    further_plans = (Csr,)

    callable: InstanceOf[Pickled] = Field(exclude=True)

    def key_fields(self) -> dict[str, object]:
        return {"callable": self.callable.key}

    def user_modules(self) -> list[UserModule]:
        return list(self.callable.imports)

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if device.kind == "cpu" and problem.dtype == "bfloat16":
            return "on a CPU, a function gets no operands of bfloat16"
        return None

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        is_usual = isinstance(planner, Csr if problem.by_entry else Tiles)
        if not is_usual or (isinstance(planner, Dense) and problem.masks):
            return "a function follows no plan: use plan=auto"
        return None

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        layout = planner.layout(problem) if _is_packed(problem) else Layout.MATRIX
        return Candidate(self, Plan("function", layout), "", {}, device.arch, {})

    def compile(self, candidate: Candidate) -> Build:
        source = self.callable.source
        return Build(files={"call.py": source.encode()} if source else {})

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        function = pickle.loads(self.callable.payload)
        arrays = [buffers[name] for name in problem.inputs]
        if device.kind == "cpu":
            arrays = _as_it_takes_them(function, arrays)
        call = functools.partial(function, *arrays)
        if not _is_packed(problem) or problem.by_entry:
            return Returning(call)
        return Returning(call, functools.partial(_packed, problem))


def _is_packed(problem: Problem) -> bool:
    return problem.op.family == "masked_matmul" and "output" in problem.masks


def _as_it_takes_them(function: Any, arrays: list[Array]) -> list[Array]:
    """NumPy's arrays, or torch's tensors on the same memory for a function that refuses those."""
    try:
        function(*arrays)
        return arrays
    except (TypeError, AttributeError):
        if "torch" not in sys.modules:
            raise
    return list(map(sys.modules["torch"].from_numpy, arrays))


def _packed(problem: Problem, output: Any) -> Any:
    """The kept blocks of a dense output. Like the dense library, it need not mask that."""
    shape, mask = problem.op.output_shape(), problem.masks["output"]
    given = tuple(getattr(output, "shape", ()))
    if given == Layout.KEPT_BLOCKS.shape(problem) or math.prod(given) != math.prod(shape):
        return output
    (_, m, n), (bm, bn), stored = shape, mask.block, Layout.KEPT_BLOCKS.stored(problem)
    layouts, rows, columns = np.nonzero(stored)
    kept = mask.at(np.ravel_multi_index((layouts % mask.heads, rows, columns), stored.shape))
    down = np.minimum(rows[:, None] * bm + np.arange(bm), m - 1)[:, :, None]
    across = np.minimum(columns[:, None] * bn + np.arange(bn), n - 1)[:, None, :]
    blocks = output.reshape(-1, len(stored), m, n)[:, layouts[:, None, None], down, across]
    blocks[:, ~kept] = 0
    return blocks
