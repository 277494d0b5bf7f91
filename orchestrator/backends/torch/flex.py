"""FlexAttention. It compiles itself in the prepare step, on the measuring node."""

import functools
import time

import numpy as np

from orchestrator.kernels.common.space import Params, Space
from orchestrator.masks.algebra import reblocked
from orchestrator.masks.mask import FIRST_PATTERN, Grid
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Layout, Plan, Tables, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call, Returning
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status, failure_of
from orchestrator.util.sources import module_of

_SOURCE = """\
import torch
from torch.nn.attention.flex_attention import flex_attention


def mask_mod(kinds, elements):
    def keeps(batch, head, i, j):
        return {rule}

    return keeps


@torch.compile(dynamic=False, fullgraph=True)
def attend(q, k, v, block_mask):
    # For {shapes}.
    options = {options}
    return flex_attention(q, k, v, block_mask=block_mask, enable_gqa={gqa}, kernel_options=options)
"""
_SIDES = 16, 32, 64, 128
# The block mask's rows and columns, and the warps.
_SHORT = (16, 16, 1), (32, 32, 2), (64, 16, 4), (64, 64, 4), (128, 64, 8)


def unsupported(problem: Problem, device: Device) -> str | None:
    if device.kind == "cuda" and problem.sizes["k"] < 16:
        return "FlexAttention needs heads of at least 16 values"
    return None


def space(problem: Problem, device: Device) -> Space:
    def allows(config: dict[str, int]) -> bool:
        return 8 <= config["tile_rows"] // config["num_warps"] <= 32

    blocks = {"tile_rows": _SIDES, "tile_cols": _SIDES}
    if device.kind == "cpu":
        return Space(blocks)
    return Space({**blocks, "num_warps": (1, 2, 4, 8), "num_stages": (2, 3)}, allows)


def shortlist(problem: Problem, device: Device) -> list[Params]:
    """Blocks under both the mask's and 64 skip no more, and only make the tiles small."""
    return [
        {"tile_rows": rows, "tile_cols": cols}
        | ({"num_warps": warps, "num_stages": 3} if device.kind == "cuda" else {})
        for rows, cols, warps in _SHORT
        if rows >= min(64, problem.block["m"]) and cols >= min(64, problem.block["n"])
    ]


def write(problem: Problem, planner: Tiles, params: Params) -> tuple[Plan, Params, str]:
    """Without parameters, torch's defaults hold: blocks of 128, and its choice of kernel."""
    started, mask = time.perf_counter(), problem.masks["output"]
    block = int(params.get("tile_rows", 128)), int(params.get("tile_cols", 128))
    coarse = reblocked(mask, block)
    whole = coarse.whole()
    partial = coarse.blocks & ~whole
    tables = _lists("full", whole, coarse.batch) | _lists("partial", partial, coarse.batch)
    rule = problem.formula
    if rule is None:
        (bm, bn), layout = mask.block, "head" if mask.heads > 1 else "0"
        layout = f"batch * {mask.heads} + {layout}" if mask.batch > 1 else layout
        tables["kinds"], rule = mask.blocks, f"kinds[{layout}, i // {bm}, j // {bn}]"
        if mask.partial.size:  # Kinds 0 and 1 are then the empty and the whole block.
            tables["kinds"] = mask.blocks.astype(np.int32)
            tables["kinds"].flat[mask.partial] = FIRST_PATTERN + mask.kinds
            tables["elements"] = mask.palette
            rule = f"elements[{rule}, i % {bm}, j % {bn}]"
    options = {name: int(value) for name, value in params.items() if name.startswith("num_")}
    options |= {"BLOCK_M": block[0], "BLOCK_N": block[1]} if options else {}  # A CPU has none.
    shapes = problem.op.input_shapes()
    # torch compiles a function a few times only, so each problem gets a source of its own.
    described = f"{problem.dtype}, {shapes}, and tables { {n: t.shape for n, t in tables.items()} }"
    gqa = shapes["Q"][1] != shapes["K"][1]
    source = _SOURCE.format(rule=rule, shapes=described, gqa=gqa, options=options)
    blocks = int(np.count_nonzero(coarse.blocks))
    needed = np.count_nonzero(mask.blocks) / mask.layouts * np.prod(mask.block)
    computed = blocks / coarse.layouts * np.prod(block)
    stats = {
        "tiles": blocks,
        "padding": max(0.0, float(1 - needed / computed)) if blocks else 0.0,
        "split_ms": (time.perf_counter() - started) * 1e3,
    }
    return Plan(planner.name, Layout.MATRIX, tables, stats), params, source


def bind(problem: Problem, buffers: dict[str, Array], settings: Params, build: Build) -> Call:
    import torch._inductor.config
    from torch._dynamo.exc import TorchDynamoException
    from torch.nn.attention.flex_attention import BlockMask

    torch._inductor.config.compile_threads = 1  # A pool would go on working while we time.
    module = module_of(build.files["call.py"].decode())
    lists = "partial_counts", "partial_blocks", "full_counts", "full_blocks"
    block_mask = BlockMask.from_kv_blocks(
        *(buffers[name] for name in lists),
        BLOCK_SIZE=(settings.get("tile_rows", 128), settings.get("tile_cols", 128)),
        mask_mod=module.mask_mod(buffers.get("kinds"), buffers.get("elements")),
        seq_lengths=problem.masks["output"].shape,
    )
    call = functools.partial(module.attend, *(buffers[name] for name in "QKV"), block_mask)
    try:
        call()
    except TorchDynamoException as error:
        failure = failure_of(error, Status.COMPILE_ERROR)
        raise StageError(failure.status, failure.message, failure.log, failure.transient) from error
    return Returning(call)


def _lists(kind: str, grid: Grid, batch: int) -> Tables:
    """For each block row, how many blocks it has, and their columns first."""
    grid = grid.reshape(batch, -1, *grid.shape[1:])
    counts, columns = grid.sum(axis=3), np.argsort(~grid, axis=3, kind="stable")
    tables = {f"{kind}_counts": counts, f"{kind}_blocks": columns}
    return {name: np.ascontiguousarray(table, np.int32) for name, table in tables.items()}
