"""The launches of `nn.attention` for one set of sizes, worked out once and run on any tensors."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.backends.compiler import Compiler
from orchestrator.kernels.attention import device_plan, writing
from orchestrator.kernels.attention.call import (
    KernelType,
    Part,
    Sizes,
    Variant,
)
from orchestrator.kernels.attention.launches import add_part, merge_name
from orchestrator.kernels.common.program import Kernel, Program
from orchestrator.masks.mask import Mask
from orchestrator.nn import builds
from orchestrator.nn.builds import Call, Starts
from orchestrator.ops.attention import Attention
from orchestrator.planning.forms import Form, FormName
from orchestrator.planning.planners import Tiles
from orchestrator.store.winners import Winner
from orchestrator.util.caches import per_sweep


class Target(NamedTuple):
    """What decides the kernels, beside the sizes."""

    device: torch.device
    dtype: Any
    parts: tuple[Part, ...]
    workdir: str


@functools.partial(per_sweep, most=1024)
def planning_on_device(target: Target, sizes: Sizes, form: Form) -> Call:
    model, program = builds.model_of(target.device), Program()
    known = {"m": sizes.q_len, "n": sizes.kv_len, "k": sizes.head_dim}
    labels = {"device": model.model, "dtype": target.dtype, "problem": ""}
    place = Winner(labels, {**known, "matrices": sizes.batch * sizes.heads})
    backend, kernels, params = builds.choose(model, target.parts, place, target.workdir)
    how: Any = backend, kernels, tuple(params.items())
    kind = sizes.kernel_type(target.dtype)
    has_large_tiles = device_plan.has_large_tiles(form)
    variants, starts = _for_any_mask(*how, target, kind, form.name, has_large_tiles)
    shapes = {part: variant.shape for part, variant in variants.items()}
    jobs = device_plan.add_planning(program, form, shapes, sizes, model.kind != "cpu")
    for part, variant in variants.items():
        add_part(program, part, variant, sizes, jobs[part])
    return Call(program, starts, target.device)


@functools.cache
def _for_any_mask(
    backend: Compiler,
    kernels: writing.Kernels,
    params: tuple[Any, ...],
    target: Target,
    kind: KernelType,
    form: FormName,
    has_large_tiles: bool,
) -> tuple[dict[Part, Variant], Starts]:
    device, model = target.device, builds.model_of(target.device)
    variants = kernels.for_any_mask(target.parts, kind, model, dict(params), has_large_tiles)
    shapes = {part: variant.shape for part, variant in variants.items()}
    planners = device_plan.planners(form, shapes, device.type != "cpu")
    return variants, _loaded(backend, variants, planners, device)


def _loaded(
    backend: Compiler,
    variants: Mapping[Part, Variant],
    others: dict[str, Kernel],
    device: torch.device,
) -> Starts:
    """With what a later call of another size may need."""
    kernels: dict[str, Kernel] = dict(others)
    for part, variant in variants.items():
        own = {part: variant.kernel, "clear": variant.clear, "dsinks": variant.sinks}
        own["combine"] = variant.combine and variant.combine.kernel
        kernels |= {name: kernel for name, kernel in own.items() if kernel}
    return {name: builds.loaded(backend, kernel, device) for name, kernel in kernels.items()}


class Planned:
    """A mask's tables on a device, for one pass and arrays of one size."""

    def __init__(self, target: Target, sizes: Sizes, mask: Mask) -> None:
        fields: dict[str, Any] = dict(zip(Sizes._fields[:6], sizes, strict=False))
        op = Attention(**fields, block_m=mask.block[0], block_n=mask.block[1])
        problem, model = op.problem_with(mask, target.dtype), builds.model_of(target.device)
        place, kind = Winner.place_of(problem, model), sizes.kernel_type(target.dtype)
        backend, kernels, params = builds.choose(model, target.parts, place, target.workdir)
        planned = kernels.planned(target.parts, kind, problem, model, Tiles(), params)
        self._variants = {part: one.variant for part, one in planned.items()}
        self._jobs = {part: one.jobs for part, one in planned.items()}
        merges = {merge_name(p): o.variant.merge.kernel for p, o in planned.items() if o.jobs.slots}
        self._starts = _loaded(backend, self._variants, merges, target.device)
        tables = {name: table for one in planned.values() for name, table in one.tables.items()}
        self._tables, self._device = _uploaded(tables, target.device), target.device
        self._streams: set[int] = set()
        self._calls: dict[Sizes, Call] = {}

    def run(self, sizes: Sizes, tensors: dict[str, Tensor]) -> None:
        if (call := self._calls.get(sizes)) is None:
            program = Program()
            for part, variant in self._variants.items():
                add_part(program, part, variant, sizes, self._jobs[part])
            call = Call(program, self._starts, self._device)
            self._calls = {**dict(list(self._calls.items())[-15:]), sizes: call}
        stream = builds.host_for(self._device).stream()
        if self._device.type == "cuda" and stream not in self._streams:
            self._streams.add(stream)
            for table in self._tables.values():  # Their memory isn't reused while it reads them.
                table.record_stream(torch.cuda.current_stream(self._device))
        call.run(tensors | self._tables)


def _uploaded(tables: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """By another thread, since torch.compile may have this one allocating from a graph's pool."""

    def upload() -> dict[str, Tensor]:
        return {name: torch.from_numpy(table).to(device) for name, table in tables.items()}

    if device.type == "cpu":
        return upload()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(upload).result()
