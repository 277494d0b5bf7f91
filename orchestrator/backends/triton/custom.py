"""A user's Triton kernel: its configurations, and how each is launched."""

import copy
import importlib
import inspect
from typing import Any

from orchestrator.backends.custom.space import first_of, own_op, require_used, sides_of, space_of
from orchestrator.kernels.common.program import Written, one_kernel
from orchestrator.kernels.common.space import Params, Space, Value
from orchestrator.kernels.common.triton_recipe import OPTIONS, Recipe, options_of
from orchestrator.ops.base import Problem
from orchestrator.ops.custom.arguments import ArrayLayout
from orchestrator.ops.custom.definition import Definition
from orchestrator.ops.custom.given import Given
from orchestrator.ops.custom.op import Custom
from orchestrator.ops.user import KernelFile, OwnKernel, is_value
from orchestrator.planning.planners import Planner
from orchestrator.runtime import scalars
from orchestrator.util.caches import per_sweep
from orchestrator.util.devices import Device
from orchestrator.util.sources.triton_kernels import is_kernel, is_tuner, source_of


def unsupported(problem: Problem) -> str | None:
    """A fault in the file is bad input, and this is the driver's moment to say so."""
    if needs_its_launcher(op := own_op(problem)):
        raise op.file.error(
            "a configuration with a pre_hook or num_ctas needs args, and not shapes"
        )
    list(found := _space(problem))  # This runs all of `allows`.
    _recipe(problem, first_of(op, found))
    if isinstance(op, Given) and op.file.get("SPACE") is not None:
        others = (n for n in found.axes if n not in (*op.decorators[-1].arg_names, *OPTIONS))
        heuristics = (f for layer in op.decorators for f in getattr(layer, "values", {}).values())
        known = {*found.axes, *op.launch_values()}
        require_used(op.file, others, [op.file.get("grid"), *heuristics], known)
    return None


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    return _space(problem)


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    return _space(problem).spread()


def write(problem: Problem, device: Device, planner: Planner, params: Params) -> Written:
    op = own_op(problem)
    params = params or first_of(op, _space(problem))
    return one_kernel(planner, _source(op), params, _recipe(problem, params))


def needs_its_launcher(op: OwnKernel) -> bool:
    """A configuration's hook runs Python before each launch, and ours starts no clusters."""
    configs = (c for layer in op.decorators for c in getattr(layer, "configs", ()))
    return op.file.get("SPACE") is None and any(c.pre_hook or c.num_ctas > 1 for c in configs)


def own_launch(op: Given, params: Params) -> dict[str, Any]:
    """What a callable's launcher needs, to launch it through Triton's."""
    configs = next(filter(is_tuner, op.decorators)).configs
    names = _bound(op, params)
    grid = sides_of(op.file, "grid", _values(op, "", names, params))
    config = list(map(_params, configs)).index(params)
    return {
        "by_place": [],
        "by_name": names,
        "grid": grid,
        "config": config,
        "name": op.kernel_name,
    }


def _params(config: Any) -> Params:
    """A value such as a dtype goes by its text."""
    given = config.all_kwargs().items()
    return {n: v if is_value(v) else str(v) for n, v in given if (n, v) != ("num_ctas", 1)}


@per_sweep
def _source(op: OwnKernel) -> str:
    return source_of(op.decorators[-1]) if isinstance(op.file, Definition) else op.file.source


def _space(problem: Problem) -> Space:
    op = own_op(problem)
    tuner = next(filter(is_tuner, op.decorators), None)
    if tuner is None or op.file.get("SPACE") is not None:
        return space_of(op)
    tuner, first = copy.copy(tuner), _params(tuner.configs[0])
    names = _bound(op, first)
    known = _values(op, problem.dtype, names, first, until=tuner.fn)
    tuner.nargs = {
        n: value for n, value in known.items() if n in tuner.arg_names and n not in first
    }
    with op.file.running("prune_configs_by"):
        return space_of(op, list(map(_params, tuner.prune_configs({}))))


def _bound(op: OwnKernel, params: Params) -> dict[str, str]:
    """The user's name for each argument of the kernel that is given, by the kernel's name."""
    name, kernel = _kernel(op)
    if not isinstance(op, Given):
        assert isinstance(op, Custom)
        for missing in (tensor for tensor in op.shapes() if tensor not in kernel.arg_names):
            raise op.file.error(f"shapes has {missing}, which is no argument of {name}")
        return {tensor: tensor for tensor in op.shapes()}
    given = op.arguments.passed
    if set(given) <= set(kernel.arg_names):
        return {name: name for name in given}
    derived = {key for layer in op.decorators for key in getattr(layer, "values", ())}
    free = [name for name in kernel.arg_names if name not in derived and name not in params]
    bound = dict(zip(free, given, strict=False))
    if len(given) > len(free) or any(v in kernel.arg_names and k != v for k, v in bound.items()):
        raise op.file.error(
            f"{name} takes {', '.join(free)}, and args has {', '.join(given)}: give them by the "
            "kernel's names, or in its order"
        )
    return bound


def _values(
    op: OwnKernel, dtype: str, names: dict[str, str], params: Params, until: object = None
) -> dict[str, Any]:
    """What the grid may name. The kernel's decorators add to it, down to the one `until`."""
    file, decorators = op.file, op.decorators[:-1]
    known = op.launch_values(as_tensors=True) | params
    if isinstance(op, Given):
        known |= {own: known[name] for own, name in names.items()}
    elif file.get("arguments") is not None:
        found = file.call("arguments", known)
        known |= file.table("arguments(...)", found, lambda v: isinstance(v, Value), "a scalar")
    if isinstance(op, Custom) and decorators:
        known |= {
            n: ArrayLayout(s, dtype, None, "cpu").as_meta_tensor() for n, s in op.shapes().items()
        }
    for layer in decorators:
        if layer is until:
            break
        if is_tuner(layer):
            known |= next((c.all_kwargs() for c in layer.configs if _params(c) == params), {})
            continue
        for name, heuristic in layer.values.items():
            with file.running(f"the heuristic of {name}"):
                known[name] = heuristic(dict(known))
    return known


def _recipe(problem: Problem, params: Params) -> Recipe:
    op = own_op(problem)
    file, names, name = op.file, _bound(op, params), _kernel(op)[0]
    known, function = _values(op, problem.dtype, names, params), op.decorators[-1].fn
    if isinstance(op, Given):
        buffers = {own: b for own, name in names.items() if (b := op.arguments.buffer_of(name))}
        where = "args or SPACE"
    else:
        assert isinstance(op, Custom)
        buffers, where = names | {op.output: "O"}, "shapes, SIZES, SPACE or arguments"
    grid = sides_of(file, "grid", known)
    recipe = Recipe(name, grid, options=options_of(params), buffer_names=buffers)
    for argument, parameter in inspect.signature(function).parameters.items():
        value = known.get(argument, parameter.default)
        is_constant = "constexpr" in str(parameter.annotation)
        if argument in buffers:
            recipe.tensors[argument] = problem.operands[buffers[argument]].dtype
        elif value is parameter.empty:
            raise file.error(f"{name} takes {argument}, which is in none of {where}")
        elif isinstance(value, Value) and not is_constant:
            recipe.scalars[argument] = value
        elif argument in known:
            with file.running(f"the argument {argument}"):
                recipe.constants[argument] = scalars.encoded(value)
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


def _kernel(op: OwnKernel) -> tuple[str, Any]:
    """With its name in the source."""
    if not op.decorators:
        found = ", ".join(n for n, value in op.file.names().items() if is_kernel(value)) or "none"
        raise op.file.error(
            f"it should have one @triton.jit function, or one named kernel; it has {found}"
        )
    is_rebuilt = isinstance(op.file, Definition)
    return op.decorators[-1].fn.__name__ if is_rebuilt else op.kernel_name, op.decorators[0]
