"""Collects the kernels of one call, their tables, and the workspace between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.kernels.common.space import Params, Value
from orchestrator.kernels.common.tvm_recipe import Parameters, Recipe, code_of
from orchestrator.planning.copies import padded
from orchestrator.planning.planners import Layout, Plan, Planner, Tables
from orchestrator.runtime.build import Span

MAIN = "product"  # The kernel whose tables go by their own names.
_ALIGNMENT = 256


@dataclass(frozen=True)
class Step:
    """One run of a kernel."""

    part: str
    args: dict[str, str]  # Buffers, where their names differ from the kernel's for them.
    once: bool = False  # It prepares a static operand, and is not part of a call.
    # For a kernel that is built for any size: its thread blocks, and its scalars.
    blocks: int = 0
    scalars: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """The source of one kernel, and all else that compiling it takes."""

    source: str
    params: Params
    tables: dict[str, str]  # From its names for them to the plan's.
    recipe: object = None


@dataclass
class Program:
    """The kernels of one call, in the order in which they run."""

    kernels: dict[str, Kernel] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    tables: Tables = field(default_factory=dict)
    spans: dict[str, Span] = field(default_factory=dict)

    def add(
        self,
        name: str,
        source: str,
        params: Params | None = None,
        tables: Tables | None = None,
        args: dict[str, str] | None = None,
        once: bool = False,
        recipe: object = None,
    ) -> None:
        """A kernel, and one run of it."""
        self._define(name, source, params or {}, tables or {}, recipe)
        self.run(name, args or {}, once)

    def define(self, name: str, other: "Program") -> None:
        """Take over the only kernel of another program."""
        (kernel,) = other.kernels.values()
        self._define(name, kernel.source, kernel.params, other.tables, kernel.recipe)

    def run(self, name: str, args: dict[str, str], once: bool = False) -> None:
        self.steps.append(Step(name, self.kernels[name].tables | args, once))

    def redirect(self, buffers: dict[str, str]) -> None:
        """Give the steps so far other buffers in place of these."""
        self.steps = [
            replace(step, args={arg: buffers.get(to, to) for arg, to in step.args.items()})
            for step in self.steps
        ]

    def reserve(
        self, name: str, size: int, item_bytes: int, parts: Sequence[tuple[int, int]]
    ) -> list[str]:
        """A buffer of `size` elements. Returns names for its parts, given by start and size."""
        used = max((span.start + span.size for span in self.spans.values()), default=0)
        start = padded(used, _ALIGNMENT)
        self.spans[name] = Span(start, size * item_bytes)
        for at, length in parts:
            self.spans[f"{name}.{at}"] = Span(start + at * item_bytes, length * item_bytes)
        return [f"{name}.{at}" for at, _ in parts]

    def _define(
        self, name: str, source: str, params: Params, tables: Tables, recipe: object
    ) -> None:
        names = {table: table if name == MAIN else f"{name}.{table}" for table in tables}
        self.tables |= {names[table]: array for table, array in tables.items()}
        self.kernels[name] = Kernel(source, params, names, recipe)


Written = tuple[Plan, Program, Params]  # With the parameters that were chosen.


def for_any_size(
    kernel: Callable[..., None],
    name: str,
    parameters: Parameters,
    params: Params | None = None,
    **constants: object,
) -> Kernel:
    """One of TVM's, which gets its sizes at each call."""
    recipe = Recipe(kernel, name, parameters, constants, code_of(kernel))
    return Kernel(recipe.source, params or {}, {}, recipe)


def one_kernel(
    plan: Plan | Planner, source: str, params: Mapping[str, Value], recipe: object = None
) -> Written:
    """A call that is one kernel. A planner stands for a plan without tables."""
    plan, program = plan if isinstance(plan, Plan) else Plan(plan.name, Layout.MATRIX), Program()
    program.add(MAIN, source, dict(params), plan.tables, recipe=recipe)
    return plan, program, dict(params)
