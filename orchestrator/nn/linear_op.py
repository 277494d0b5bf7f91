"""The torch op behind `nn.SparseLinear`, and the packing of its weight."""

import dataclasses
import functools
import json
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.common.program import Kernel, Program
from orchestrator.kernels.common.space import Choice
from orchestrator.kernels.masked_matmul.compressed import Launches, Sizes
from orchestrator.kernels.masked_matmul.tvm import format_of
from orchestrator.kernels.masked_matmul.tvm_bitmap import TOKENS
from orchestrator.masks.build import from_strips
from orchestrator.nn import builds
from orchestrator.runtime.build import Span
from orchestrator.runtime.launcher import AnySize
from orchestrator.util.arrays import dtype_name
from orchestrator.util.devices import Device

_MOST_TOKENS = 2**30


class Packing(NamedTuple):
    """All but the arrays of a packed weight. As text it is an argument of the op."""

    plan: str
    dtype: str
    m: int
    k: int
    numbers: Choice
    arrays: list[str]


def refusal(weight: Tensor) -> str | None:
    """Why no kernel takes a weight of this dtype on this device."""
    dtype, device = dtype_name(weight), weight.device
    if device.type not in ("cpu", "cuda") or (weight.is_cuda and torch.version.hip):
        return f"SparseLinear runs on CPUs and NVIDIA GPUs, and its weight is on {device}"
    dtypes = ["float32", *["float16"] * weight.is_cuda, *["bfloat16"] * _is_recent(device)]
    if dtype not in dtypes:
        return f"on {device}, SparseLinear takes {' or '.join(dtypes)}, and its weight is {dtype}"
    return None


def takes_bitmaps(weight: Tensor) -> bool:
    return _is_recent(weight.device) and weight.element_size() == 2


def cpu_threads() -> int:
    return min(torch.get_num_threads(), builds.model_of(torch.device("cpu")).units)


def pack(weight: Tensor, plan: str) -> tuple[str, dict[str, Tensor]]:
    """It also loads the kernels for every number of tokens, so that no call has to build one."""
    (m, k), device, kept = weight.shape, weight.device, (weight != 0).cpu().numpy()
    mask = from_strips((m, k), (16, 16), 1, lambda _, rows: kept[rows])
    sizes = _sizes(dtype_name(weight), m, 1, k)
    tables, numbers = format_of(plan).plan(mask, sizes, _model(device), {})
    arrays = {name: torch.from_numpy(table).to(device) for name, table in tables.items()}
    names = ["values", *(name for name in tables if name != "sources")]
    packing = Packing(plan, sizes.dtype, m, k, numbers, names)
    for tokens in TOKENS:
        for kernel in (program := _program(packing, device, tokens)).kernels.values():
            _loaded(kernel, device)
    arrays["values"] = weight.new_zeros(program.spans["values"].size // weight.element_size())
    _part(program, device, once=True).run(arrays | {"W": weight.contiguous()})
    if weight.is_cuda:  # A call may come on any stream.
        torch.cuda.current_stream(device).synchronize()
    return json.dumps(packing), {name: arrays[name] for name in names}


def multiply(x: Tensor, bias: Tensor, arrays: list[Tensor], packing: str) -> Tensor:
    out = _empty(x, bias, arrays, packing)
    if tokens := out.numel() // len(bias):
        if not x.is_contiguous() or (x.is_cuda and x.data_ptr() % 16):
            x = x.clone(memory_format=torch.contiguous_format)
        names, call = _call(packing, x.device, tokens)
        call.run(dict(zip(names, arrays, strict=True), I=x, bias=bias.contiguous(), O=out))
    return out


def _empty(x: Tensor, bias: Tensor, arrays: list[Tensor], packing: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], bias.shape[0]))


@functools.lru_cache(4096)
def _call(text: str, device: torch.device, tokens: int) -> tuple[list[str], builds.Call]:
    if tokens > _MOST_TOKENS:
        raise ValueError(f"there are {tokens:,} tokens, and the limit is 2^30")
    packing = Packing(*json.loads(text))
    return packing.arrays, _part(_program(packing, device, tokens), device, once=False)


def _program(packing: Packing, device: torch.device, tokens: int) -> Program:
    program, sizes = Program(), _sizes(packing.dtype, packing.m, tokens, packing.k)
    launches = Launches(program, sizes, builds.model_of(device))
    format_of(packing.plan).add_call(launches, packing.numbers, {})
    return program


def _part(program: Program, device: torch.device, once: bool) -> builds.Call:
    """Its set-up or its call. The packed values are the layer's, and no part of the workspace."""
    spans = {name: span for name, span in program.spans.items() if name != "values" and not once}
    first = min((span.start for span in spans.values()), default=0)
    steps = [step for step in program.steps if step.once == once]
    own = Program(steps=steps, spans={n: Span(s.start - first, s.size) for n, s in spans.items()})
    starts = {step.part: _loaded(program.kernels[step.part], device) for step in steps}
    return builds.Call(own, starts, device)


_LOADED: dict[tuple[int, torch.device], AnySize] = {}


def _loaded(kernel: Kernel, device: torch.device) -> AnySize:
    """Equal kernels are one object, which stays. A build's key would take milliseconds."""
    if (id(kernel), device) not in _LOADED:
        _LOADED[id(kernel), device] = builds.loaded(Tvm(), kernel, device)
    return _LOADED[id(kernel), device]


def _sizes(dtype: str, m: int, tokens: int, k: int) -> Sizes:
    return Sizes(dtype, m, tokens, k, shared_w=True, shared_i=True, is_linear=True)


def _model(device: torch.device) -> Device:
    model = builds.model_of(device)
    return dataclasses.replace(model, units=cpu_threads()) if device.type == "cpu" else model


def _is_recent(device: torch.device) -> bool:
    return device.type == "cuda" and builds.model_of(device).capability >= 80


multiply_op = torch.library.custom_op("kernelsweep::sparse_linear", multiply, mutates_args=())
multiply_op.register_fake(_empty)
