"""`orchestrator.tune`: gives its keywords to `op=custom` in the place of a file, and runs that."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.api.sweeping import size_key, sweep_call, with_kernels
from orchestrator.api.tuning_result import Tuning
from orchestrator.config.compose import PythonValue
from orchestrator.engine.point import Options
from orchestrator.ops.custom.arguments import Alias, Values, normalised, plain
from orchestrator.ops.custom.definition import SourcePath
from orchestrator.ops.user import UserOp
from orchestrator.sweeps.settings import SweepSettings
from orchestrator.util.arrays import is_tensor
from orchestrator.util.callables import Unkeyed, pickled
from orchestrator.util.errors import UsageError, as_value_error
from orchestrator.util.sources.triton_kernels import is_kernel, layers

Args = Mapping[str, Any] | Callable[..., Mapping[str, Any]]
Function = Callable[..., Any]


def tune(
    kernel: Any,
    *,
    args: Args,
    outputs: str | Sequence[str],
    space: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] | None = None,
    allows: Function | None = None,
    name: str | None = None,
    grid: Any = None,
    block: Any = None,
    shared_memory: int | Function | None = None,
    flags: Sequence[str] = (),
    compiler: str | None = None,
    updates: Sequence[str] = (),
    scratch: Sequence[str] = (),
    second: Args | None = None,
    reference: Function | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    baseline: Function | None = None,
    flops: float | Function | None = None,
    sizes: Mapping[str, Any] | None = None,
    mask_shape: Function | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    strategy: str = "auto",
    seed: int = 0,
    timeout: float | None = None,
    workdir: "str | os.PathLike[str]" = ".",
    overrides: Sequence[str] = (),
    **keys: Any,
) -> Tuning:
    """Build, check and time a kernel's configurations, and log them to MLflow.

    `kernel` is the path of a C, C++ or CUDA file, a Triton kernel, or a callable. `args` are its
    arguments by name and in its order, or a function that makes them. They are never changed.
    `keys` are config keys such as `device`, `cluster` and `mask`, as for `sweep`.
    docs/own-kernels.md describes the other keywords.

    Raises ValueError for bad input, and RuntimeError where no configuration passes the check.
    """
    with as_value_error():
        label, kernel = _label(kernel, name), _located(kernel)
        if block is not None and not _is_cuda(kernel):
            keys["block"], block = block, None  # It is the mask's.
        sizes = {key: plain(value) for key, value in (sizes or {}).items()}
        _refuse_unknown(keys)
        given = {*sizes, *keys, *(text.partition("=")[0] for text in overrides)}
        usual = {"dtype", *(() if "mask" in given else UserOp.model_fields)}
        names = {"kernel": kernel, "NAME": name, "FLAGS": flags, "COMPILER": compiler}
        names |= {"OUTPUTS": outputs, "UPDATES": updates, "SCRATCH": scratch}
        names |= {"SPACE": space, "allows": allows, "mask_shape": mask_shape, "flops": flops}
        names |= {"grid": grid, "block": block, "shared_memory": shared_memory}
        names |= {"reference": reference, "TOLERANCE": tolerance, "baseline": baseline}
        names["SIZES"] = {key: 0 for key in sizes if key not in UserOp.model_fields}
        names["UNSET"] = sorted(usual - given)
        names |= {"args": _kept(args, names), "second": _kept(second, names)}
        definition = pickled(names, "the kernel or one of its functions")
    own = {"op": "custom", "op.path": label, "backend.interpret": True, "sweep.kernels": True}
    own |= {"tuning": "full", "tuning.trials": trials, "tuning.seconds": seconds}
    own |= {"tuning.strategy": strategy, "tuning.seed": seed, **_device(kernel, args, keys)}
    own |= {f"timeout.{stage}": timeout for stage in ("compile", "measure") if timeout}
    for key, value in sizes.items():
        is_axis = not isinstance(value, str) and hasattr(value, "__iter__")
        own[size_key(key)] = list(value) if is_axis else value
    call = sweep_call(own | keys, overrides, workdir, "tune")
    values = {**call.values, ("op", "custom"): PythonValue(("op=custom",), definition)}
    call = replace(call, values=values, directory=os.getcwd())
    with with_kernels(call) as (finished, folder), as_value_error():
        return Tuning(call, finished, folder)


def _refuse_unknown(keys: Mapping[str, Any]) -> None:
    """The config's own message would list its keys, and none of the keywords."""
    known = {*Options.model_fields, *SweepSettings.model_fields, "mask"}
    for key in (key for key in keys if key.isidentifier() and key not in known):
        keywords = ", ".join(list(inspect.signature(tune).parameters)[1:-1])
        raise TypeError(f"tune has no keyword {key}. It has {keywords}, and config keys")


def _label(kernel: Any, name: str | None) -> str:
    """What the results call it."""
    if isinstance(kernel, str | os.PathLike):
        if "\n" in os.fspath(kernel):
            raise UsageError("kernel should be a file's path: write the source to a .c or .cu file")
        return Path(kernel).name
    if not callable(kernel) and not is_kernel(kernel):
        kind = type(kernel).__name__
        raise UsageError(f"kernel should be a path, a Triton kernel or a callable, and is a {kind}")
    inner = layers(kernel)[-1].fn if is_kernel(kernel) else getattr(kernel, "func", kernel)
    return name or str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def _located(kernel: Any) -> Any:
    if isinstance(kernel, str | os.PathLike):
        return SourcePath(os.path.abspath(os.path.expanduser(kernel)))
    return kernel


def _is_cuda(kernel: Any) -> bool:
    return isinstance(kernel, SourcePath) and kernel.value.endswith(".cu")


def _kept(args: Args | None, names: dict[str, Any]) -> Any:
    """The arrays as any process can read them. What `np.empty` has left is no part of the key."""
    if args is None or callable(args):
        return args
    outputs, scratch = (
        [n] if isinstance(n := names[k], str) else list(n or ()) for k in ("OUTPUTS", "SCRATCH")
    )
    found = normalised(args, [*outputs, *scratch])
    read = {*outputs}
    with suppress(TypeError, ValueError):  # There is no reference, or it has no signature.
        takes = inspect.signature(names["reference"]).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in takes.values()):
            read = {*takes, *(value.output for value in found.values() if isinstance(value, Alias))}
    for name in {*outputs, *scratch} - read:
        if isinstance(values := found.get(name), Values):
            found[name] = replace(values, held=Unkeyed(values.array))
    return found


def _device(kernel: Any, args: Args, keys: Mapping[str, Any]) -> dict[str, Any]:
    """A callable runs where its arrays are. Of several models of GPU, any kernel takes theirs."""
    if not isinstance(args, Mapping) or (isinstance(kernel, SourcePath) and not _is_cuda(kernel)):
        return {}
    places = [value.device for value in args.values() if is_tensor(value) and value.is_cuda]
    if not places:
        return {} if isinstance(kernel, SourcePath) or is_kernel(kernel) else {"device": "cpu"}
    if keys.keys() & {"cluster", "device"}:
        return {"device": "cuda"}
    return {"device": "cuda", "device_model": sys.modules["torch"].cuda.get_device_name(places[0])}
