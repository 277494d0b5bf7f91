"""SDDMM on gathered tiles. A user's template for it gets the same tables."""

from orchestrator.kernels.common import simd
from orchestrator.kernels.common.space import Params, Space
from orchestrator.ops.base import Problem
from orchestrator.planning import balance, copies
from orchestrator.planning.planners import Plan, Planner, Tiles
from orchestrator.planning.tiles import Tiler
from orchestrator.util.devices import Device


def unsupported(problem: Problem, device: Device) -> str | None:
    if device.kind == "rocm":
        return "SDDMM has no template in HIP"
    if device.kind == "cuda" and problem.dtype != "float32" and device.capability < 80:
        return (
            f"SDDMM's template needs sm_80 or later for {problem.dtype}, and this is {device.arch}"
        )
    return None


def space(problem: Problem, device: Device, planner: Planner) -> Space:
    if device.kind == "cpu":
        return simd.space(device)
    return Space({"rows": (16, 32, 64), "span": (32, 64, 128, 256, 512), "warps": (1, 2, 4)})


def shortlist(problem: Problem, device: Device, planner: Planner) -> list[Params]:
    if device.kind == "cpu":
        return simd.shortlist(device)
    return [{"rows": rows, "span": span} for rows in (16, 32, 64) for span in (64, 256)]


def choose(problem: Problem, device: Device, given: Params) -> Params:
    if device.kind == "cpu":
        return {"reg_rows": 4, "reg_strips": 4 if simd.registers(device) == 32 else 3, **given}
    outputs = problem.op.output_shape()[0] * problem.sizes["m"] * problem.sizes["n"]
    large = outputs * problem.block_density >= device.units * 2**16
    return {
        "rows": 64 if large and problem.dtype != "float32" else 16,
        "span": 256 if large else 32,
        "warps": 2,
        **given,
    }


def template(problem: Problem, device: Device, params: Params) -> tuple[str, dict[str, object]]:
    if device.kind == "cpu":
        lanes = min(simd.vector_lanes(device), 1 << (problem.block["n"] - 1).bit_length())
        return "sddmm.cpp", {"lanes": lanes}
    return "sddmm.cu", {"usual_k": problem.sizes["k"]}


def tiled(problem: Problem, planner: Tiles, params: Params) -> tuple[Plan, dict[str, int]]:
    """With the constants that describe its tables."""
    tiler = Tiler(work := planner.work(problem))
    rows = int(params.get("rows", params.get("reg_rows", 1)))
    columns = int(params.get("span", 192))
    tiling = tiler.tiling(*planner.shape(work, rows, columns))
    tiling = tiling.ordered(balance.for_queue(tiling.widths))
    layout = planner.layout(problem)
    tables = tiling.tables() | copies.output_bitmaps(problem, layout)
    tables = {f"tile_{name}" if name in ("rows", "cols") else name: t for name, t in tables.items()}
    plan = planner.plan(problem, tiling, tables, tiler.elapsed_ms)
    return plan, {
        "block_m": problem.block["m"],
        "block_n": problem.block["n"],
        "blocks": layout.shape(problem)[1],
        "layout_count": problem.layouts,
        "tiles": len(tiling),
        "tile_height": tiling.height,
        "tile_width": tiling.width,
    }
