"""A user's tensor expression, before and after it has run."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.ops.base import Operand, Shape
from orchestrator.ops.user import KernelFile
from orchestrator.util.caches import per_sweep
from orchestrator.util.imports import with_tvm
from orchestrator.util.sources import run_script


def input_name(index: int) -> str:
    """A function's own name for an input, whatever the user calls it."""
    return f"in{index}"


class Input(NamedTuple):
    """An input of an expression, with the range of its values if it has one."""

    name: str  # The user's.
    shape: Shape | None  # A config may leave it to the code.
    dtype: str
    range: tuple[float, float] | None


@dataclass(frozen=True)
class Script(KernelFile):
    """Code that runs with TVM, the sizes and the config's inputs at hand."""

    values: str  # The sizes and `dtype` as JSON, which unlike a tuple tells 1 from 1.0.
    declared: tuple[Input, ...]

    def names(self) -> dict[str, Any]:
        return run(self)[0]


@dataclass(frozen=True)
class Expression:
    """All that the other processes need of it, so that only a reference runs the code again."""

    function: str  # The unscheduled PrimFunc as JSON, with names that follow from its structure.
    structural_hash: int
    inputs: dict[str, Input]  # By the function's names for them, in its order.
    user_order: tuple[str, ...]  # The same names as the user listed them.
    output: Operand
    dtype: str | None  # Of its first operand that has a type of the key `dtype`.
    flops: float | None
    tolerance: float
    note: str | None
    has_reference: bool
    has_baseline: bool


@functools.partial(per_sweep, most=8)
def run(script: Script) -> tuple[dict[str, Any], list[object]]:
    """Its globals, and the values of its statements."""
    names = with_tvm(f"{__package__}.tracing").at_hand(script)
    with script.running():
        return names, run_script(script.source, names, script.importer)
