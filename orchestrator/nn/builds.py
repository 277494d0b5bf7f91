"""Chooses a back end, builds its kernels into the user's cache, and loads them."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from orchestrator.backends.compiler import Compiler
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.attention.call import FORWARD, Part
from orchestrator.kernels.attention.writing import Kernels
from orchestrator.kernels.common.program import Kernel, Program
from orchestrator.kernels.common.space import Params
from orchestrator.masks.patterns import Dense
from orchestrator.ops.attention import Attention
from orchestrator.planning.planners import Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.hosts import Host, host_of, limit_tvm_threads
from orchestrator.runtime.launcher import AnySize, launcher_class
from orchestrator.store.store import FOLDER, Store
from orchestrator.store.winners import Winner, family_key
from orchestrator.util import devices
from orchestrator.util.caches import per_sweep
from orchestrator.util.devices import Device

_BACKENDS = Tvm(), Triton()  # The first that can is the default.
_FARTHEST = 4  # A winner is for a similar problem if its queries are within this factor.
Starts = dict[str, AnySize]  # By the parts of a program.
_LOCK = threading.Lock()
_LOADED: dict[tuple[str, torch.device], AnySize] = {}


class Choice(NamedTuple):
    """A back end, and parameters for it."""

    backend: Compiler
    kernels: Kernels
    params: Params


def user_cache() -> Store:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Store(Path(home, "kernelsweep", FOLDER), warnings.warn)


@functools.cache
def model_of(device: torch.device) -> Device:
    if device.type == "cpu":
        return devices.probe(gpus=False).cpu
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"nn.attention runs on CPUs and NVIDIA GPUs, and q is on {device}")
    model, _ = list(devices.visible_gpus().values())[int(device.index)]
    return model


@functools.cache
def host_for(device: torch.device) -> Host:
    if device.type == "cpu":
        limit_tvm_threads(torch.get_num_threads())
    return host_of(device.type, device.index or 0)


def choose(device: Device, parts: tuple[Part, ...], place: Winner, workdir: str) -> Choice:
    """The winner of the nearest problem that a sweep has tuned, or else a back end's heuristic."""
    pass_ = "forward" if parts == FORWARD else "backward"
    default, tuned = _choices(device, pass_, place.labels["dtype"], int(place.sizes["k"]), workdir)
    ratios = ((winner.sizes["m"] / place.sizes["m"], winner, choice) for winner, choice in tuned)
    near = [(w, choice) for ratio, w, choice in ratios if 1 / _FARTHEST <= ratio <= _FARTHEST]
    if not near:
        return default
    return min(near, key=lambda pair: (place.distance(pair[0]), pair[0].time_us))[1]


@per_sweep
def _choices(
    device: Device, pass_: str, dtype: Any, head_dim: int, workdir: str
) -> tuple[Choice, list[tuple[Winner, Choice]]]:
    sizes = {"batch": 1, "heads": 1, "q_len": 128, "kv_len": 128, "head_dim": head_dim}
    ops = [Attention.model_validate(sizes | {"pass": own}) for own in (pass_, "both")]
    problem, store = ops[1].problem(Dense(), dtype), Store(Path(workdir, FOLDER), warnings.warn)
    reasons = [backend.unsupported(problem, device) for backend in _BACKENDS]
    if all(reasons):
        raise ValueError(reasons[device.kind != "cpu"])
    plain, tuned = [], []
    for backend in (backend for backend, why in zip(_BACKENDS, reasons, strict=True) if not why):
        name = "triton" if isinstance(backend, Triton) else f"tvm_{device.kind}"
        kernels: Kernels = importlib.import_module(f"orchestrator.kernels.attention.{name}").KERNELS
        plain.append(Choice(backend, kernels, {}))
        known = backend.space(problem, device, Tiles()).axes.keys()
        families = (family_key(op.kind, backend, device) for op in ops)
        for winner in (winner for family in families for winner in store.winners(family)):
            found = winner.labels["device"], winner.labels["dtype"], winner.sizes["k"]
            if found == (device.model, dtype, head_dim) and winner.params.keys() <= known:
                tuned.append((winner, Choice(backend, kernels, winner.params)))
    return plain[0], tuned


def loaded(backend: Compiler, kernel: Kernel, device: torch.device) -> AnySize:
    """It is compiled if no process of this user has done that."""
    model, host = model_of(device), host_for(device)
    candidate = backend.part(kernel, model.arch)
    key = candidate.build_key
    with _LOCK:
        if (key, device) not in _LOADED:
            store = user_cache()
            if not isinstance(build := store.build(key), Build):
                store.put_build(key, build := candidate.backend.compile(candidate))
            kind = launcher_class(backend.runtime(model).kind)
            _LOADED[key, device] = host.run(lambda: kind.for_any_size(build, host))
        return _LOADED[key, device]


class Call:
    """A program whose kernels are loaded."""

    def __init__(self, program: Program, starts: Starts, device: torch.device) -> None:
        self._steps = [(starts[step.part], step) for step in program.steps]
        self._spans, self._device, self._host = program.spans, device, host_for(device)
        self._bytes = max((span.start + span.size for span in program.spans.values()), default=0)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> None:
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        if self._bytes:  # torch's allocator keeps streams and captured graphs apart.
            scratch = torch.empty(self._bytes, dtype=torch.uint8, device=self._device)
            first = scratch.data_ptr()
            addresses |= {name: first + span.start for name, span in self._spans.items()}

        def launch() -> None:
            for start, step in self._steps:
                renamed = {name: addresses[other] for name, other in step.args.items()}
                start(step.blocks, {**addresses, **step.scalars, **renamed})

        self._host.run(launch)
