"""A dense product, which a convolution is too.

A CPU packs both factors as it goes. Hopper has a kernel of its own for matmul. Otherwise a GPU runs
the masked product's kernels, after a copy of each factor whose last axis is not k.
"""

import math

from orchestrator.kernels.common import simd
from orchestrator.kernels.common.program import Program, Written, one_kernel
from orchestrator.kernels.common.space import Params, Space, ceil_div
from orchestrator.kernels.common.tvm_recipe import operands_of, recipe_for
from orchestrator.kernels.common.vectors import TileShape
from orchestrator.kernels.gemm import tvm_cpu_kernel, tvm_hopper
from orchestrator.kernels.gemm.tvm_factors import factors_of
from orchestrator.kernels.gemm.tvm_lay_out_kernel import lay_out
from orchestrator.kernels.masked_matmul import tvm
from orchestrator.masks.patterns import Absent
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.ops.gemm import Matmul
from orchestrator.ops.masked_matmul import MaskedMatmul
from orchestrator.planning.planners import Layout, Plan, Tiles
from orchestrator.util.devices import Device
from orchestrator.util.errors import UsageError


def unsupported(problem: Problem, device: Device) -> str | None:
    try:
        if device.kind == "cuda" and not tvm_hopper.suits(problem, device):
            _product(problem)
    except UsageError as error:
        return str(error)
    return tvm.unsupported(problem, device)


def space(problem: Problem, device: Device, planner: Tiles) -> Space:
    if tvm_hopper.suits(problem, device):
        return tvm_hopper.space()
    if device.kind == "cuda":
        return tvm.space(_product(problem), device, planner)
    tile = simd.space(device)
    blocking = {"depth": (128, 256, 512), "block_cols": (128, 256, 512)}
    return Space({**tile.axes, **blocking}, tile.allows)


def shortlist(problem: Problem, device: Device, planner: Tiles) -> list[Params]:
    if tvm_hopper.suits(problem, device):
        return tvm_hopper.shortlist()
    if device.kind == "cuda":
        return tvm.shortlist(_product(problem), device, planner)
    tiles: list[Params] = [{"reg_rows": r, "reg_strips": s} for r, s in _register_tiles(device)]
    return [*tiles, {"depth": 128}, {"depth": 256}, {"block_cols": 128}, {"block_cols": 512}]


def write(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    # Other parameters are those of the masked product's kernels.
    if tvm_hopper.suits(problem, device) and params.keys() <= tvm_hopper.space().axes.keys():
        return tvm_hopper.write(problem, device, planner, params)
    return (_on_gpu if device.kind == "cuda" else _on_cpu)(problem, device, planner, params)


def _register_tiles(device: Device) -> list[tuple[int, int]]:
    """The best comes first."""
    return [(6, 4), (8, 3), (8, 2)] if simd.registers(device) == 32 else [(6, 2), (4, 3)]


def _on_cpu(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    (matrices, m, n), k = problem.op.output_shape(), problem.sizes["k"]
    lanes = simd.vector_lanes(device)

    def padded(tile: tuple[int, int]) -> int:
        """Within a few percent, padding doesn't count."""
        width = tile[1] * lanes
        return round(16 * ceil_div(m, tile[0]) * tile[0] / m * ceil_div(n, width) * width / n)

    rows, strips = min(_register_tiles(device), key=padded)
    choice = {"reg_rows": min(rows, m), "reg_strips": strips, "depth": 512, "block_cols": 256}
    choice |= {name: int(value) for name, value in params.items()}
    width = choice["reg_strips"] * lanes
    strips = ceil_div(n, width)
    # Each thread gets the same number of jobs: by columns, or else by rows, which packs again.
    per_matrix = device.units // math.gcd(device.units, matrices)
    blocks = ceil_div(strips, max(1, choice["block_cols"] // width))
    block_strips = ceil_div(strips, ceil_div(blocks, per_matrix) * per_matrix)
    block_strips = max(block_strips, min(strips, ceil_div(choice["block_cols"], 4 * width)))
    parts = max(1, device.units // (matrices * ceil_div(strips, block_strips)))
    tile = TileShape(choice["reg_rows"], choice["reg_strips"], lanes)
    even_depth = ceil_div(k, ceil_div(k, choice["depth"]))
    config = tvm_cpu_kernel.Config(
        *factors_of(problem), matrices, tile, even_depth, block_strips, parts
    )
    name = problem.op.name
    recipe = recipe_for(getattr(tvm_cpu_kernel, name), name, operands_of(problem), {}, c=config)
    return one_kernel(planner, recipe.source, choice, recipe)


def _on_gpu(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    product, program, operands = _product(problem), Program(), operands_of(problem)
    buffers = dict(zip("WI", "AB" if isinstance(problem.op, Matmul) else "WX", strict=True))
    for operand, side, factor in zip("WI", ("left", "right"), factors_of(problem), strict=True):
        if factor.k_is_last:
            continue
        matrices, source, name = problem.op.output_shape()[0], buffers[operand], f"{side}_factor"
        size, buffers[operand] = matrices * factor.lines * factor.k, name
        own = {"source": operands[source], "target": (size, problem.dtype)}
        recipe = recipe_for(lay_out, name, own, {}, factor=factor, matrices=matrices)
        program.reserve(name, size, ITEM_BYTES[problem.dtype], [])
        program.add(name, recipe.source, args={"source": source, "target": name}, recipe=recipe)
    _, chosen = tvm.tiled(program, product, device, planner, params)
    program.redirect(buffers)
    return Plan(planner.name, Layout.MATRIX, program.tables), program, chosen


def _product(problem: Problem) -> Problem:
    op = MaskedMatmul(
        batch=problem.op.output_shape()[0],
        heads=1,
        m=problem.sizes["m"],
        n=problem.sizes["n"],
        k=problem.sizes["k"],
        shared_w=not isinstance(problem.op, Matmul),
    )
    return op.problem(Absent(), problem.dtype)
