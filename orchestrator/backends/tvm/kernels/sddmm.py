"""SDDMM: which template a device gets, its parameters, and the tiles that they ask for."""

import functools

import numpy as np
from numpy.typing import NDArray

from orchestrator.backends.base import Params
from orchestrator.backends.tvm.templates import ceil_div, render
from orchestrator.devices import Device
from orchestrator.ops.base import Problem
from orchestrator.planning.base import Plan, Planner

Choice = dict[str, int]

_LANES = {"x86-64-v4": 16, "x86-64-v3": 8}  # float32 lanes; SSE and NEON have 4.
_THIRTY_TWO_REGISTERS = {"x86-64-v4", "aarch64"}
_WARPS = 2  # In a block of the tensor-core kernel.
_WAVE = 12  # Its warps that one multiprocessor holds at once.


def unsupported(problem: Problem, device: Device) -> str | None:
    mask = problem.masks["output"]
    if len(mask.blocks) > 1 or mask.elements is not None:
        return "sddmm needs a mask of whole blocks that all heads share"
    if device.kind == "cpu" and problem.dtype != "float32":
        return f"on a CPU, sddmm runs in float32 only, not {problem.dtype}"
    if problem.dtype == "bfloat16" and _capability(device) < 80:
        return f"bfloat16 needs sm_80 or later, and this is {device.arch}"
    return None


def shortlist(problem: Problem, device: Device) -> list[Params]:
    if device.kind == "cpu":
        shapes = [(4, 2), (4, 3), (8, 1)]
        if device.arch in _THIRTY_TWO_REGISTERS:
            shapes = [(8, 2), (8, 3), (4, 4), (16, 1)]
        return [{"reg_rows": rows, "reg_strips": strips} for rows, strips in shapes]
    if problem.dtype == "float32":
        return [{"thread_rows": rows} for rows in (4, 8, 16)]
    spans = (32, 64, 128, 256)
    return [{"warp_rows": rows, "span": span} for rows in (16, 32, 64) for span in spans]


def write(
    problem: Problem, device: Device, planner: Planner, params: Params
) -> tuple[Plan, str, Params]:
    given = {name: int(value) for name, value in params.items()}
    if device.kind == "cpu":
        template, choose = "sddmm_cpu", _simd
    elif problem.dtype == "float32":
        template, choose = "sddmm_cuda_float32", _cuda_float32
    else:
        template, choose = "sddmm_tensor_core", _tensor_core
    plan, choice = choose(problem, device, planner, given)
    matrices, blocks, bm, bn = plan.output_shape(problem)
    if not blocks:
        return plan, render("nothing", name="sddmm", on_gpu=device.kind == "cuda"), {}
    tiles, tile_rows, tile_cols = plan.tables["slots"].shape
    source = render(
        template,
        **problem.sizes,
        **choice,
        dtype=problem.dtype,
        matrices=matrices,
        blocks=blocks,
        bm=bm,
        bn=bn,
        tiles=tiles,
        tile_rows=tile_rows,
        tile_cols=tile_cols,
    )
    return plan, source, dict(choice)


def _simd(problem: Problem, device: Device, planner: Planner, given: Choice) -> tuple[Plan, Choice]:
    mask = problem.masks["output"]
    bm, bn = mask.block
    lanes = min(_LANES.get(device.arch, 4), 1 << (bn - 1).bit_length())
    # Two FMA ports with four cycles of latency want eight accumulators or more.
    most = 16 if device.arch in _THIRTY_TWO_REGISTERS else 12
    rows = ceil_div(bm, ceil_div(bm, 4))
    choice = {"lanes": lanes, "reg_rows": rows, "reg_strips": min(8, most // rows)} | given
    return planner.plan(mask, (1, 2 * choice["reg_strips"])), choice


def _cuda_float32(
    problem: Problem, device: Device, planner: Planner, given: Choice
) -> tuple[Plan, Choice]:
    return _tiles_of(problem, planner, 64, 64), {"thread_rows": 8} | given


def _tensor_core(
    problem: Problem, device: Device, planner: Planner, given: Choice
) -> tuple[Plan, Choice]:
    """The constants here were fitted on an H100."""
    matrices, k = problem.op.output_shape()[0], problem.sizes["k"]
    bm, bn = problem.masks["output"].block
    plan = functools.cache(functools.partial(_tiles_of, problem, planner))

    def steps(rows: int, span: int) -> NDArray[np.int64]:
        """For each warp that works on one matrix, its steps of 32 columns."""
        tables = plan(rows, span).tables
        bands = ceil_div(tables["rows"].shape[1] * bm, rows)
        return np.repeat((tables["widths"].astype(np.int64) * bn + 31) // 32, bands)

    def warps_per_sm(shape: tuple[int, int]) -> float:
        return matrices * len(steps(*shape)) / device.units

    def likely_cut() -> tuple[int, int]:
        """A warp's rows and span. This plans several cuts, so it runs only where one is needed."""
        # A step costs its 32 rows of I and the warp's rows of W, padding included. Up to a depth
        # of 128, the warp's rows should be few enough to stay in registers from step to step.
        heights = (32, 16) if 64 < k <= 128 else (64, 32, 16)
        best = min(heights, key=lambda r: steps(r, 256).sum() * (r + 32))
        # A small problem takes as long as one warp, so it gets the finest cut that runs all at
        # once. A large one gets long walks, which reuse W.
        cuts = ((16, 32), (32, 32), (best, 64), (best, 128))
        walk = best, (256 if warps_per_sm((best, 256)) >= 2 * _WAVE else 128)
        return next((cut for cut in cuts if warps_per_sm(cut) <= _WAVE), walk)

    rows = given.get("warp_rows") or likely_cut()[0]
    span = given.get("span") or likely_cut()[1]

    # Left alone, ptxas saves registers by issuing some loads after the first mma, and each such
    # load is one more wait for memory. That pays only for many waves of the lightest warps.
    resident = rows * ceil_div(k, 32) <= 128
    if rows == 16 and warps_per_sm((rows, span)) > _WAVE:
        min_blocks = 0
    else:  # A whole wave has 168 registers a thread. Narrow loads and stores need more.
        min_blocks = _WAVE // _WARPS if resident and k % 8 == bm % 8 == bn % 8 == 0 else 1
    return plan(rows, span), {
        "warp_rows": rows,
        "span": span,
        "warps": _WARPS,
        "resident": int(resident),
        "min_blocks": min_blocks,
        "mma_k": 16 if _capability(device) >= 80 else 8,
    } | given


def _tiles_of(problem: Problem, planner: Planner, rows: int, columns: int) -> Plan:
    """Tiles of as many blocks as fit in rows x columns elements; a larger block is a tile."""
    mask = problem.masks["output"]
    return planner.plan(mask, (max(1, rows // mask.block[0]), max(1, columns // mask.block[1])))


def _capability(device: Device) -> int:
    return int(device.arch.removeprefix("sm_"))
