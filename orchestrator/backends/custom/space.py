"""The configurations of a user's kernel, and the user's functions of them."""

import inspect
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from orchestrator.kernels.common.space import MOST_CONFIGS, Params, Space
from orchestrator.kernels.common.triton_recipe import OPTIONS
from orchestrator.ops.base import Problem
from orchestrator.ops.custom.arguments import plain
from orchestrator.ops.user import KernelFile, OwnKernel, is_shape, is_value


def own_op(problem: Problem) -> OwnKernel:
    assert isinstance(problem.op, OwnKernel)
    return problem.op


def space_of(op: OwnKernel, listed: list[Params] | None = None) -> Space:
    """`listed` are the configurations where the file has no SPACE."""
    file, known = op.file, op.launch_values()
    given = file.get("SPACE")
    given = listed or {} if given is None else given
    space = _of_list(file, given) if isinstance(given, list) else _of_axes(file, given)
    for name in sorted(space.axes.keys() & known.keys()):
        what = "a size" if name in op.sizes else "an argument"
        raise file.error(f"{name} is both {what} and a parameter in SPACE")
    for name in space.axes.keys() & set(OPTIONS):
        if not is_shape(list(space.axes[name])):
            raise file.error(f"{name} in SPACE should have positive whole numbers")
    if file.get("allows") is None:
        return space
    return Space(space.axes, lambda p: bool(value_of(file, "allows", known | p)), space.listed)


def first_of(op: OwnKernel, space: Space) -> Params:
    if (first := next(iter(space), None)) is None and space.axes:
        raise op.file.error("allows refuses every configuration in SPACE")
    return first or {}


def value_of(file: KernelFile, name: str, known: Mapping[str, Any]) -> Any:
    """A constant, or a function's result. A lone parameter such as `meta` gets all as a dict."""
    if not callable(value := file.get(name)):
        return value
    if not _takes_all(file.takes(name), known):
        return file.call(name, known)
    with file.running(f"{name}, which gets one dict of {', '.join(known)},"):
        return value(dict(known))


def require_used(
    file: KernelFile, parameters: Iterable[str], functions: Iterable[Any], known: Collection[str]
) -> None:
    """The kernel's own code lacks these. A misspelt one would be searched without any effect."""
    named = set[str]()
    for function in filter(callable, functions):
        takes = inspect.signature(function).parameters
        if _takes_all(takes, known) or any(p.kind is p.VAR_KEYWORD for p in takes.values()):
            return
        named.update(takes)
    for idle in (name for name in parameters if name not in named):
        raise file.error(f"SPACE has {idle}, which neither the code nor its launch uses")


def _takes_all(takes: Mapping[str, inspect.Parameter], known: Collection[str]) -> bool:
    unknown = [p for p in takes.values() if p.name not in known and p.kind is not p.VAR_KEYWORD]
    return len(takes) == len(unknown) == 1 and unknown[0].default is unknown[0].empty


def sides_of(file: KernelFile, name: str, known: Mapping[str, Any]) -> tuple[int, int, int]:
    """Of a grid or a thread block."""
    if file.get(name) is None:
        raise file.error(f"it has no function {name}, which a GPU's kernel needs")
    sides = value_of(file, name, known)
    sides = (sides,) if isinstance(sides, numbers.Integral) else sides
    if not is_shape(sides) or not 1 <= len(sides) <= 3:
        raise file.error(f"{name} should give one to three positive sizes, and gave {sides!r}")
    x, y, z, *_ = *map(int, sides), 1, 1
    return x, y, z


def _of_axes(file: KernelFile, given: object) -> Space:
    def is_axis(values: Any) -> bool:
        is_list = isinstance(values, list | tuple | range | np.ndarray) and len(values) > 0
        return is_list and (isinstance(values, range) or all(is_value(plain(v)) for v in values))

    axes = file.table("SPACE", given, is_axis, "a list of numbers or texts")
    if (count := math.prod(map(len, axes.values()))) > MOST_CONFIGS:
        raise file.error(f"SPACE has {count:,} configurations, and the limit is {MOST_CONFIGS:,}")
    return Space({name: list(dict.fromkeys(map(plain, values))) for name, values in axes.items()})


def _of_list(file: KernelFile, given: list[Any]) -> Space:
    if not given:
        raise file.error("SPACE is an empty list")
    tables = (
        file.table(
            "a configuration in SPACE", one, lambda v: is_value(plain(v)), "a number or text"
        )
        for one in given
    )
    return Space.of_list([{name: plain(value) for name, value in one.items()} for one in tables])
