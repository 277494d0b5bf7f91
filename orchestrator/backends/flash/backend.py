"""`backend=flash`: FlashAttention-4's own causal, windowed and packed kernels, or its blocks."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from orchestrator.backends.base import Candidate
from orchestrator.backends.library.block_lists import LISTS, Blocks, lookup
from orchestrator.backends.library.gpu_attention import GpuAttention
from orchestrator.backends.library.passes import Results, bind_passes
from orchestrator.kernels.common.space import Params, Space
from orchestrator.masks.mask import Mask
from orchestrator.ops.attention import attention_of
from orchestrator.ops.base import Array, Problem
from orchestrator.planning import forms
from orchestrator.planning.planners import Layout, Plan, Planner, Tables
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call
from orchestrator.util.devices import Device
from orchestrator.util.keys import digest
from orchestrator.util.sources import module_of

_SOURCE = """\
from cutlass import Boolean, cute
from flash_attn.cute.utils import scalar_to_ssa


def abs(x):
    return cute.where(x < 0, 0 - x, x)


def mask_mod(batch, head, i, j, lengths, tables):
{body}
"""
_LOOKUP = """\
    kinds, elements = tables[0], tables[-1]
    batch, head, i, j = batch[0], head[0], i[0], j[0]
    return scalar_to_ssa({rule} != 0, Boolean)"""
# `native` is its own kernel for the mask. The others are the queries and keys of a sparse block.
_TILES = "native", "128x128", "128x64", "64x128", "64x64", "64x32"


class Flash(GpuAttention):
    """flash-attn-4."""

    imports = "torch", "flash_attn.cute"
    distribution, lacks, largest_head = "flash-attn-4", ("alibi", "bias"), 256

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        """The backward pass has its own keys a block, so only the queries make a difference."""
        op, tiles = attention_of(problem), _TILES[_native(problem) is None :]
        if not op.has_forward:
            distinct = "native", "128x128", *["64x128"] * (op.head_dim > 64)
            tiles = tuple(tile for tile in tiles if tile in distinct)
        return Space({"tile": tiles})

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        op, mask, native = attention_of(problem), problem.masks["output"], _native(problem)
        tile = str(params.get("tile", "native"))
        if native and tile == "native":
            plan = Plan(planner.name, Layout.MATRIX, native)
            return self.candidate(device, plan, {"tile": tile})
        tile = _TILES[1] if tile == "native" else tile
        rows, columns = map(int, tile.split("x"))
        blocks = Blocks(mask, (rows, columns))
        tables = blocks.lists()
        if op.has_backward:
            by_key = Blocks(mask, _backward_block(op.head_dim, rows)).lists(by_key=True)
            tables |= {f"backward_{name}": table for name, table in by_key.items()}
        body = f"    return {problem.formula}"
        if not problem.formula or "~" in problem.formula:  # CuTe's tensors have no such operator.
            rule, own = lookup(mask)
            tables |= {n: t.view(np.uint8) if t.dtype == bool else t for n, t in own.items()}
            body = _LOOKUP.format(rule=rule)
        source = _SOURCE.format(body=body)
        return self.candidate(device, blocks.plan(planner.name, tables), {"tile": tile}, source)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        op, tile = attention_of(problem), str(self.settings(build)["tile"])
        routine = _own_kernel(buffers) if tile == "native" else _blocks(build, tile, buffers)
        options = {"softmax_scale": op.scale, "softcap": op.softcap or 0.0, "return_lse": op.lse}

        def attend(q: Array, k: Array, v: Array, sinks: Array = None) -> Results:
            by_token = (x.transpose(1, 2) for x in (q, k, v))
            out, lse = routine(*by_token, learnable_sink=sinks, **options)
            return {"O": out.transpose(1, 2), "LSE": lse}

        return bind_passes(problem, buffers, attend)


def _backward_block(head_dim: int, rows: int) -> tuple[int, int]:
    """What its kernel for Hopper demands."""
    if head_dim <= 64:
        return 128, 128
    return rows, 128 if head_dim <= 128 else 96 if head_dim <= 192 else 64


def _native(problem: Problem) -> Tables | None:
    return _described(problem.masks["output"], attention_of(problem).batch)


@functools.lru_cache(4)
def _described(mask: Mask, batch: int) -> Tables | None:
    """The mask as a `window` around the last tokens, and perhaps the `bounds` of documents."""
    (m, n), own = mask.shape, np.arange(mask.shape[1] - mask.shape[0], mask.shape[1])
    if mask.layouts > 1 or (ranges := forms.ranges_of(mask, most=1)) is None:
        return None
    starts, ends = (bounds.ravel() for bounds in ranges)
    left = int((own - starts)[starts > 0].max(initial=-1))
    right = int((ends - 1 - own)[ends < n].max(initial=-1))
    low = (own - left).clip(min=0) if left >= 0 else 0
    high = (own + right + 1).clip(max=n) if right >= 0 else n
    if (starts == low).all() and (ends == high).all():
        return {"window": np.array([left, right], np.int32)}
    found = forms.as_documents(mask, *ranges)
    if not found or m != n or batch > 1:
        return None
    bounds = np.append(np.unique(starts), n).astype(np.int32)
    return {"window": np.array([-1, 0 if found[0].causal else -1], np.int32), "bounds": bounds}


def _own_kernel(buffers: dict[str, Array]) -> Callable[..., Any]:
    flash = importlib.import_module("flash_attn.cute")
    left, right = (None if reach < 0 else reach for reach in buffers["window"].tolist())
    window = {"causal": True} if (left, right) == (None, 0) else {"window_size": (left, right)}
    if (bounds := buffers.get("bounds")) is None:
        return functools.partial(flash.flash_attn_func, **window)
    longest = int(bounds.diff().max())
    lengths = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    lengths |= {"max_seqlen_q": longest, "max_seqlen_k": longest}

    def packed(*arrays: Array, **options: Any) -> tuple[Array, Array]:
        # Unlike an index, `squeeze` adds no kernel to the backward pass.
        tokens = (x.squeeze(0) for x in arrays)
        out, lse = flash.flash_attn_varlen_func(*tokens, **lengths, **window, **options)
        return out.unsqueeze(0), lse

    return packed


def _blocks(build: Build, tile: str, buffers: dict[str, Array]) -> Callable[..., Any]:
    lists = importlib.import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
    source, (rows, columns) = build.files["call.py"].decode(), map(int, tile.split("x"))
    mask_mod, backward = module_of(source).mask_mod, None
    mask_mod.__cute_hash__ = digest(source)
    if f"backward_{LISTS[0]}" in buffers:
        block = _backward_block(buffers["Q"].shape[-1], rows)
        backward = lists(*(buffers[f"backward_{name}"] for name in LISTS), block_size=block)
    return functools.partial(
        importlib.import_module("flash_attn.cute").flash_attn_func,
        mask_mod=mask_mod,
        aux_tensors=[buffers[name] for name in ("kinds", "elements") if name in buffers] or None,
        block_sparse_tensors=lists(*map(buffers.get, LISTS), block_size=(rows, columns)),
        block_sparse_tensors_bwd=backward,
    )
