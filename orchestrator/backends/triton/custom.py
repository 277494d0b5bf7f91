"""The kernel of a user's file, over its grid of parameters."""

import importlib
import inspect
import math
import numbers
from typing import Any

from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Params, Space, Value
from orchestrator.kernels.common.triton_recipe import OPTIONS, Recipe, options_of
from orchestrator.ops.base import Problem
from orchestrator.ops.user import Custom, KernelFile, is_shape, is_value
from orchestrator.planning.planners import Planner
from orchestrator.runtime import scalars
from orchestrator.util.devices import Device

_MOST_CONFIGS = 10**6


def unsupported(problem: Problem) -> str | None:
    """A fault in the file is bad input, and this is the driver's moment to say so."""
    op = _op(problem)
    list(_space(op))  # This runs all of `allows`.
    _recipe(problem, _first(op))
    return None


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    return _space(_op(problem))


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    return _space(_op(problem)).spread()


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    op = _op(problem)
    params = params or _first(op)
    return one_kernel(planner, op.file.source, params, _recipe(problem, params))


def _op(problem: Problem) -> Custom:
    assert isinstance(problem.op, Custom)
    return problem.op


def _space(op: Custom) -> Space:
    def is_axis(values: object) -> bool:
        return (
            isinstance(values, list | tuple | range) and bool(values) and all(map(is_value, values))
        )

    file, sizes = op.file, op.sizes
    axes = file.table("SPACE", file.get("SPACE", {}), is_axis, "a list of numbers or texts")
    for name in sorted(axes.keys() & sizes.keys()):
        raise file.error(f"{name} is both a size and a parameter in SPACE")
    for name in axes.keys() & set(OPTIONS):
        if not is_shape(list(axes[name])):
            raise file.error(f"{name} in SPACE should have positive whole numbers")
    if (count := math.prod(map(len, axes.values()))) > _MOST_CONFIGS:
        raise file.error(f"SPACE has {count:,} configurations, and the limit is {_MOST_CONFIGS:,}")
    if file.get("allows") is None:
        return Space(axes)
    return Space(axes, lambda params: bool(file.call("allows", sizes | params)))


def _first(op: Custom) -> Params:
    space = _space(op)
    if (first := next(iter(space), None)) is None and space.axes:
        raise op.file.error("allows refuses every configuration in SPACE")
    return first or {}


def _recipe(problem: Problem, params: Params) -> Recipe:
    op = _op(problem)
    file, shapes, known = op.file, op.shapes(), op.sizes | params
    name, function = _kernel(file)
    if file.get("arguments") is not None:
        found = file.call("arguments", known)
        known |= file.table("arguments(...)", found, lambda v: isinstance(v, Value), "a scalar")
    grid = file.call("grid", known)
    grid = (grid,) if isinstance(grid, numbers.Integral) else grid
    if not is_shape(grid) or not 1 <= len(grid) <= 3:
        raise file.error(f"grid should give one to three positive sizes, and gave {grid!r}")
    x, y, z, *_ = *map(int, grid), 1, 1
    recipe = Recipe(name, (x, y, z), options=options_of(params), output=op.output)
    parameters = inspect.signature(function).parameters
    for missing in (tensor for tensor in shapes if tensor not in parameters):
        raise file.error(f"shapes has {missing}, which is no argument of {name}")
    for argument, parameter in parameters.items():
        value = known.get(argument, parameter.default)
        if argument in shapes:
            recipe.tensors[argument] = problem.dtype
        elif value is parameter.empty:
            where = "shapes, SIZES, SPACE or arguments"
            raise file.error(f"{name} takes {argument}, which is in none of {where}")
        elif argument in known and "constexpr" in str(parameter.annotation):
            recipe.constants[argument] = value
        elif isinstance(value, Value) and "constexpr" not in str(parameter.annotation):
            recipe.scalars[argument] = value
    _apply_annotations(file, function, recipe)
    return recipe


def _apply_annotations(file: KernelFile, function: Any, recipe: Recipe) -> None:
    """Give the annotated scalars their types, and refuse a value that its type can't hold."""
    # Under Triton's interpreter, the file's own kernel has not read its annotations.
    for param in importlib.import_module("triton").JITFunction(function).params:
        name, kind = param.name, param.annotation_type
        if (value := recipe.scalars.get(name)) is None:
            continue
        try:
            if kind:
                recipe.scalars[name], recipe.types[name] = scalars.converted(kind, value), kind
            elif type(value) is int:
                scalars.converted(kind := scalars.unannotated_type(value), value)
        except ValueError as error:
            raise file.error(
                f"{recipe.kernel} takes {name} as {kind}, and it is {value!r}: {error}"
            ) from error


def _kernel(file: KernelFile) -> tuple[str, Any]:
    """The name and the plain function of the file's only kernel, or of the one named `kernel`."""
    names = [n for n, value in file.names().items() if hasattr(value, "arg_names")]
    if "kernel" not in names and len(names) != 1:
        found = ", ".join(names) or "none"
        raise file.error(
            f"it should have one @triton.jit function, or one named kernel; it has {found}"
        )
    name = "kernel" if "kernel" in names else names[0]
    if not inspect.isfunction(function := file.get(name).fn):
        raise file.error(f"{name} should have @triton.jit alone: SPACE and arguments do the rest")
    return name, function
