"""What the back ends share that take only a user's kernel."""

from abc import abstractmethod
from collections.abc import Callable

from orchestrator.backends.base import Candidate
from orchestrator.backends.compiler import Compiler
from orchestrator.backends.custom.space import first_of, space_of
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import Problem
from orchestrator.ops.custom.given import Given
from orchestrator.planning.planners import Layout, Plan, Planner
from orchestrator.util.devices import Device


def given_op(problem: Problem) -> Given:
    assert isinstance(problem.op, Given)
    return problem.op


class OwnBackend(Compiler):
    """The kind of a file's kernel chooses it, and no config names it."""

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        """A fault in the file is bad input, and this is the driver's moment to say so."""
        planner = Planner()
        list(self.space(problem, device, planner))  # This runs all of `allows`.
        self.generator(problem, device, planner, {})
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        return space_of(given_op(problem))

    def shortlist(self, problem: Problem, device: Device, planner: Planner) -> list[Params]:
        return self.space(problem, device, planner).spread()

    def generator(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Callable[[], Candidate]:
        op, plan = given_op(problem), Plan("tiles", Layout.MATRIX)
        params = params or first_of(op, self.space(problem, device, planner))
        return self._generator(op, device, plan, params)

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        return self.generator(problem, device, planner, params)()

    @abstractmethod
    def _generator(
        self, op: Given, device: Device, plan: Plan, params: Params
    ) -> Callable[[], Candidate]: ...
