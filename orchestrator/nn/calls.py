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
from orchestrator.kernels.attention.call import Jobs, Sizes, Variant, add_attention
from orchestrator.kernels.common.program import Program
from orchestrator.masks.mask import Mask
from orchestrator.nn import builds
from orchestrator.ops.attention import Attention
from orchestrator.planning.attention import LONGEST_RUN
from orchestrator.planning.forms import Form, FormName
from orchestrator.planning.planners import Tiles
from orchestrator.runtime.launcher import AnySize
from orchestrator.store.winners import Winner
from orchestrator.util.caches import per_sweep

Starts = dict[str, AnySize]  # By the parts of a program.


class Target(NamedTuple):
    """What decides the kernels, beside the sizes."""

    device: torch.device
    dtype: Any
    workdir: str


class Call:
    """A program whose kernels are loaded."""

    def __init__(self, program: Program, starts: Starts, device: torch.device) -> None:
        self._steps = [(starts[step.part], step) for step in program.steps]
        self._spans, self._device, self._host = program.spans, device, builds.host_for(device)
        self._bytes = max((span.start + span.size for span in program.spans.values()), default=0)

    def run(self, tensors: Mapping[str, Tensor]) -> None:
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


@functools.partial(per_sweep, most=1024)
def planning_on_device(target: Target, sizes: Sizes, form: Form) -> Call:
    model, program = builds.model_of(target.device), Program()
    known = {"m": sizes.q_len, "n": sizes.kv_len, "k": sizes.head_dim}
    labels = {"device": model.model, "dtype": target.dtype, "problem": ""}
    place = Winner(labels, {**known, "matrices": sizes.batch * sizes.heads})
    backend, kernels, params = builds.choose(model, target.dtype, place, target.workdir)
    how: Any = backend, kernels, tuple(params.items())
    variant, starts = _for_any_mask(*how, target.device, target.dtype, sizes.head_dim, form.name)
    jobs = device_plan.add_planning(program, form, variant.shape, sizes, model.kind != "cpu")
    add_attention(program, variant, sizes, jobs)
    return Call(program, starts, target.device)


@functools.cache
def _for_any_mask(
    backend: Compiler,
    kernels: writing.Kernels,
    params: tuple[Any, ...],
    device: torch.device,
    dtype: str,
    head_dim: int,
    form: FormName,
) -> tuple[Variant, Starts]:
    variant = kernels.variant(dtype, head_dim, LONGEST_RUN, builds.model_of(device), dict(params))
    planner = device_plan.planner(form, variant.shape, device.type != "cpu")
    starts = _loaded(backend, variant, device)
    return variant, starts | {device_plan.PLAN: builds.loaded(backend, planner, device)}


def _loaded(backend: Compiler, variant: Variant, device: torch.device) -> Starts:
    """With what a later call of another size may need."""
    kernels = {"attention": variant.attention, "combine": variant.combine}
    return {name: builds.loaded(backend, one, device) for name, one in kernels.items() if one}


class Planned:
    """A mask's tables on a device, for arrays of one size."""

    def __init__(self, target: Target, sizes: Sizes, mask: Mask) -> None:
        fields: dict[str, Any] = dict(zip(Sizes._fields[:6], sizes, strict=False))
        op = Attention(**fields, block_m=mask.block[0], block_n=mask.block[1])
        problem, model = op.problem_with(mask, target.dtype), builds.model_of(target.device)
        place = Winner.place_of(problem, model)
        backend, kernels, params = builds.choose(model, target.dtype, place, target.workdir)
        self._variant, plan = writing.planned(kernels, problem, model, Tiles(), params)
        self._starts = _loaded(backend, self._variant, target.device)
        self._jobs, self._device = Jobs.of(plan, mask), target.device
        self._tables = _uploaded(plan.tables(self._variant.order(plan.steps)), target.device)
        self._streams: set[int] = set()
        self._calls: dict[Sizes, Call] = {}

    def run(self, sizes: Sizes, tensors: dict[str, Tensor]) -> None:
        if (call := self._calls.get(sizes)) is None:
            add_attention(program := Program(), self._variant, sizes, self._jobs)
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
