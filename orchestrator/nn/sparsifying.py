"""`nn.sparsify`: sweeps a model's pruned layers, and swaps in `SparseLinear` where that wins."""

import functools
import os
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.utils.prune import BasePruningMethod

from orchestrator.nn import linear_op
from orchestrator.nn.sparse_linear import SparseLinear, pruned
from orchestrator.search.plans import VERY_SPARSE
from orchestrator.util.arrays import dtype_name

if TYPE_CHECKING:
    import pandas as pd

_LEAST_SPARSITY = 0.25  # With fewer zeros, a layer doesn't count as pruned.


class _Layer(NamedTuple):
    module: torch.nn.Linear
    calls: Counter[int]  # By their tokens.


def sparsify(
    model: torch.nn.Module,
    example_inputs: Any,
    *,
    cuda_graphs: bool = False,
    workdir: "str | os.PathLike[str]" = ".",
    overrides: Sequence[str] = (),
) -> "pd.DataFrame":
    """Replace each pruned `Linear` that `SparseLinear` beats, and return the sweep's table.

    `example_inputs` is one call's tensor, tuple of arguments or dict of keywords, or a list of such
    calls. With `cuda_graphs`, the time that Python takes to launch a layer doesn't count.
    """
    import pandas as pd

    if isinstance(model, torch.nn.Linear):
        raise TypeError("a Linear can't be replaced in place: use SparseLinear.from_linear")
    layers = {
        name: _Layer(module, Counter())
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and _density(module) <= 1 - _LEAST_SPARSITY
    }
    if not layers:
        raise ValueError(f"the model has no Linear with {_LEAST_SPARSITY:.0%} zeros or more")
    obstacles = {name: _obstacle(layer.module) for name, layer in layers.items()}
    _count_calls(model, example_inputs, layers)
    obstacles |= {n: "the examples never call it" for n, one in layers.items() if not one.calls}
    swept = {name: layer for name, layer in layers.items() if not obstacles[name]}
    if not swept:
        raise ValueError(
            "no pruned layer can be swapped, such as {}: {}".format(*obstacles.popitem())
        )

    frame = _sweep(swept, Path(workdir).expanduser().absolute(), overrides)
    frame["tokens"] = frame["op.n"]
    frame["calls"] = [
        swept[n].calls[t] for n, t in zip(frame["layer"], frame["tokens"], strict=True)
    ]
    frame["swapped"], replacements = False, {}
    for name, rows in frame.groupby("layer"):
        if plan := _winner(rows, module := swept[name].module, cuda_graphs):
            replacements[module] = SparseLinear.from_linear(module, plan)
            frame.loc[rows.index[rows["plan"] == plan], "swapped"] = True
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(path, replacements[module])

    for name in (name for name in layers if name not in swept):
        left = {"layer": name, "status": "unsupported", "error": obstacles[name], "swapped": False}
        attrs, frame = frame.attrs, pd.concat([frame, pd.DataFrame([left])], ignore_index=True)
        frame.attrs = attrs
    first = ["layer", "tokens", "calls", "swapped", "plan", "sparsity", "speedup"]
    return frame[[*first, *(column for column in frame if column not in first)]]


def _density(layer: torch.nn.Linear) -> float:
    weight = pruned(layer, "weight")
    return (
        1 if weight.is_meta or not weight.numel() else int(weight.count_nonzero()) / weight.numel()
    )


def _obstacle(layer: torch.nn.Linear) -> str | None:
    if getattr(layer.forward, "__func__", None) is not torch.nn.Linear.forward:
        return "it has a forward of its own"
    hooks = *layer._forward_hooks.values(), *layer._forward_pre_hooks.values()
    if not all(isinstance(hook, BasePruningMethod) for hook in hooks):
        return "it has hooks, which a swap would drop"
    return linear_op.refusal(layer.weight)


def _count_calls(model: torch.nn.Module, examples: Any, layers: dict[str, _Layer]) -> None:
    """In evaluation mode, so that the model's statistics stay as they are."""

    def count(calls: Counter[int], module: torch.nn.Linear, _: object, out: torch.Tensor) -> None:
        if tokens := out.numel() // module.out_features:
            calls[tokens] += 1

    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for module, calls in layers.values():
            stack.enter_context(module.register_forward_hook(functools.partial(count, calls)))
        model.eval()
        for one in examples if isinstance(examples, list) else [examples]:
            if isinstance(one, Mapping):
                model(**one)
            else:
                model(*one if isinstance(one, tuple) else (one,))


def _sweep(layers: dict[str, _Layer], workdir: Path, overrides: Sequence[str]) -> "pd.DataFrame":
    from orchestrator.api.sweeping import saved_mask, sweep

    cases, points = {}, []
    labels = {name: _label(name, number) for number, name in enumerate(layers)}
    for name, (module, calls) in layers.items():
        weight = pruned(module, "weight")
        path = saved_mask(weight != 0, "mask", workdir)
        cases[labels[name]] = {
            "mask.path": str(path),
            "device": weight.device.type,
            "dtype": dtype_name(weight),
        }
        plans = ["csr"]
        if linear_op.takes_bitmaps(weight):
            plans = ["bitmap", *plans * (_density(module) <= VERY_SPARSE)]
        points += [(name, tokens, plan) for tokens in sorted(calls) for plan in plans]
    axes = dict(zip(("layer", "op.n", "plan"), map(list, zip(*points, strict=True)), strict=True))
    keys: dict[str, Any] = {"op": "linear", "mask": "file", "sweep.named": {"layer": cases}}
    keys |= {"sweep.zip": (tuple(axes),), "measure.threads": linear_op.cpu_threads()}
    names = axes.pop("layer")
    keys |= axes | {"+layer": [labels[name] for name in names]}
    frame = sweep(**keys, workdir=workdir, overrides=overrides).sort_values("point")
    if len(frame) != len(points):
        raise ValueError(f"with these overrides, {len(frame)} points ran instead of {len(points)}")
    frame["layer"] = names
    return frame


def _label(name: str, number: int) -> str:
    """As a key of Hydra's, which would take the name 0.10 for a number."""
    is_plain = re.fullmatch(r"(?ai)(?!(true|false|null|inf|nan)$)[a-z][\w.]*", name)
    return name if is_plain else f"_{number}_" + re.sub(r"(?a)[^\w.]", "_", name)


def _winner(rows: "pd.DataFrame", layer: torch.nn.Linear, cuda_graphs: bool) -> str | None:
    """The plan that saves the most over all of the examples' calls, beyond the intervals."""
    weight = layer.weight
    is_free = cuda_graphs and weight.is_cuda
    sparse_us, dense_us = (0, 0) if is_free else _launch_us(weight.device, weight.dtype)

    def total(own: "pd.DataFrame", times: "pd.Series", launch_us: float) -> float:
        """A GPU works while Python launches, and a CPU does one after the other."""
        each = times.clip(lower=launch_us) if weight.is_cuda else times + launch_us
        return float((each * own["calls"]).sum())

    savings = {
        plan: total(own, own["baseline_time_us"] - own["baseline_ci_us"], dense_us)
        - total(own, own["time_us"] + own["time_ci_us"], sparse_us)
        for plan, own in rows.groupby("plan")
        if own["speedup"].notna().all()
    }
    return max(
        (plan for plan in savings if savings[plan] > 0), key=savings.__getitem__, default=None
    )


@functools.cache
@torch.no_grad()  # type: ignore[untyped-decorator]
def _launch_us(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """What Python takes for a call of each kind of layer, which a sweep leaves out."""
    x, dense = torch.ones(8, 8, device=device, dtype=dtype), torch.nn.Linear(8, 8, device="meta")
    dense.load_state_dict({"weight": x, "bias": x[0]}, assign=True)

    def once(layer: torch.nn.Module) -> float:
        started = time.perf_counter()
        layer(x)
        return (time.perf_counter() - started) * 1e6

    sparse = SparseLinear.from_linear(dense, "csr")
    return min(once(sparse) for _ in range(100)), min(once(dense) for _ in range(100))
