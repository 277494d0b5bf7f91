"""torch's BSR products: `sampled_addmm` for an output mask, and `bsr_dense_mm` for a weight."""

import functools
import warnings

import numpy as np

from orchestrator.backends.library import blocks
from orchestrator.kernels.common.space import Params, Space
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Plan, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call, in_order
from orchestrator.util.devices import Device


def unsupported(problem: Problem, device: Device) -> str | None:
    if device.kind == "cpu":
        reason = blocks.unsupported(problem, "on a CPU, torch's BSR product", ("weight",))
        if reason or problem.block["m"] == problem.block["k"] > 1:
            return reason
        return "on a CPU, torch's BSR product needs square blocks over 1 x 1"
    if reason := blocks.unsupported(problem, "torch's BSR product", ("weight", "output")):
        return reason
    ((role, mask),) = problem.masks.items()
    if any(side < 16 or side & (side - 1) for side in mask.block):
        return "torch's BSR product needs blocks whose sides are powers of two, from 16 on"
    if role == "weight" and problem.sizes["n"] % 16:
        return "torch's bsr_dense_mm needs op.n to be a multiple of 16"
    return None


def space(problem: Problem, device: Device) -> Space:
    """`sampled_addmm` has no settings. With `transpose`, each call first copies I to k x n."""
    if "weight" not in problem.masks or device.kind == "cpu":
        return Space()

    def allows(config: dict[str, int]) -> bool:
        outputs = problem.block["m"] * config["tile_cols"] // (32 * config["num_warps"])
        return 8 <= outputs <= 128 and problem.sizes["n"] % config["tile_cols"] == 0

    axes = {"tile_cols": (16, 32, 64, 128, 256, 512), "num_warps": (1, 2, 4, 8)}
    return Space(axes | {"num_stages": (1, 2, 3, 4), "transpose": (0, 1)}, allows)


def shortlist(problem: Problem, device: Device) -> list[Params]:
    return [
        config
        for config in space(problem, device)
        if config["tile_cols"] in (128, 256)
        and config["num_warps"] == 4
        and config["num_stages"] == 3
    ]


def write(problem: Problem, planner: Tiles, params: Params) -> tuple[Plan, Params]:
    return blocks.plan(problem, planner), params


def bind(problem: Problem, buffers: dict[str, Array], settings: Params, build: Build) -> Call:
    warnings.filterwarnings(
        "ignore", "Sparse (BSR tensor support|invariant checks)|bsr_dense_addmm"
    )
    ((role, mask),) = problem.masks.items()
    calls: list[Call] = []
    first = 0
    for layout in range(mask.heads):
        w, i = (blocks.of_layout(buffers[name], layout, mask.heads) for name in "WI")
        if role == "weight":
            calls += _weighted(mask, layout, w, i, buffers["O"][layout :: mask.heads], settings)
        elif count := int(np.count_nonzero(mask.blocks[layout])):
            calls += _sampled(mask, layout, w, i, buffers["O"][:, first : first + count])
            first += count
    return in_order(calls or [buffers["W"].new_empty(1).zero_])  # A timer needs some work.


def _sparse(mask: Mask, layout: int, values: Array) -> Array:
    import torch

    pointers, _, columns = blocks.structure(mask, layout)
    batch = values.shape[:-3]
    indices = (
        torch.asarray(part, device=values.device).expand(*batch, -1).contiguous()
        for part in (pointers, columns)
    )
    return torch.sparse_bsr_tensor(*indices, values, (*batch, *mask.shape))


def _sampled(mask: Mask, layout: int, w: Array, i: Array, out: Array) -> list[Call]:
    import torch
    from torch.sparse._triton_ops import sampled_addmm

    # As its own input, the output spares the routine a copy of all its values.
    result = _sparse(mask, layout, out)
    calls: list[Call] = [functools.partial(sampled_addmm, result, w, i.mT, beta=0.0, out=result)]
    places = np.flatnonzero(mask.blocks[layout]) + layout * mask.blocks[0].size
    if (partial := np.flatnonzero(np.isin(places, mask.partial))).size:
        slots = torch.asarray(partial, device=out.device)
        kept = torch.asarray(mask.at(places[partial]), device=out.device)
        calls.append(lambda: out.index_copy_(1, slots, out[:, slots] * kept))
    return calls


def _weighted(
    mask: Mask, layout: int, w: Array, i: Array, out: Array, settings: Params
) -> list[Call]:
    import torch

    values, kept = blocks.packed(w, mask, layout)
    values = (values * torch.asarray(kept, device=w.device)).contiguous()
    if out.is_cpu:  # There the routine takes no batch.
        weights = [_sparse(mask, layout, own) for own in values]
        return [
            functools.partial(torch.mm, weights[b % len(weights)], i[b % len(i)].T, out=out[b])
            for b in range(len(out))
        ]
    from torch.sparse._triton_ops import bsr_dense_addmm, bsr_dense_mm

    weight, dense, calls = _sparse(mask, layout, values), i.mT, list[Call]()
    if settings.get("transpose"):
        dense = dense.contiguous()
        calls.append(functools.partial(dense.copy_, i.mT))
    dense = dense.expand(len(out), -1, -1)
    if "tile_cols" not in settings:
        return [*calls, functools.partial(bsr_dense_mm, weight, dense, out=out, skip_checks=True)]
    # This is what bsr_dense_mm calls, without passing its settings on.
    meta = {name: settings[name] for name in ("num_warps", "num_stages")}
    meta |= {"SPLIT_N": out.shape[-1] // settings["tile_cols"], "GROUP_SIZE_ROW": 4}
    product = functools.partial(bsr_dense_addmm, out, weight, dense, beta=0, out=out, meta=meta)
    return [*calls, product]
