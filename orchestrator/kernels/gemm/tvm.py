"""A dense product, which a convolution is too.

A CPU packs both factors as it goes. A GPU runs the masked product's kernels, after a copy of each
factor whose last axis is not k.
"""

import math

from orchestrator.kernels.common import simd
from orchestrator.kernels.common.program import Program, Written, one_kernel
from orchestrator.kernels.common.space import Params, Space
from orchestrator.kernels.common.tvm_templates import ceil_div, render, signature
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
        if device.kind == "cuda":
            _product(problem)
    except UsageError as error:
        return str(error)
    return tvm.unsupported(problem, device)


def space(problem: Problem, device: Device, planner: Tiles) -> Space:
    if device.kind == "cuda":
        return tvm.space(_product(problem), device, planner)
    tile = simd.space(device)
    blocking = {"depth": (128, 256, 512), "block_cols": (128, 256, 512)}
    return Space({**tile.axes, **blocking}, tile.allows)


def shortlist(problem: Problem, device: Device, planner: Tiles) -> list[Params]:
    if device.kind == "cuda":
        return tvm.shortlist(_product(problem), device, planner)
    tiles: list[Params] = [{"reg_rows": r, "reg_strips": s} for r, s in _register_tiles(device)]
    return [*tiles, {"depth": 128}, {"depth": 256}, {"block_cols": 128}, {"block_cols": 512}]


def write(problem: Problem, device: Device, planner: Tiles, params: Params) -> Written:
    values = signature(problem) | problem.sizes | {"tables": {}, "dtype": problem.dtype}
    values["matrices"] = problem.op.output_shape()[0]
    return (_on_gpu if device.kind == "cuda" else _on_cpu)(problem, device, planner, params, values)


def _register_tiles(device: Device) -> list[tuple[int, int]]:
    """The best comes first."""
    return [(6, 4), (8, 3), (8, 2)] if simd.registers(device) == 32 else [(6, 2), (4, 3)]


def _on_cpu(
    problem: Problem, device: Device, planner: Tiles, params: Params, values: dict[str, object]
) -> Written:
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
    shape = {"lanes": lanes, "block_strips": block_strips, "parts": parts}
    even_depth = ceil_div(k, ceil_div(k, choice["depth"]))
    source = render("gemm_cpu", **values, **shape, **choice | {"depth": even_depth})
    return one_kernel(planner, source, choice)


def _on_gpu(
    problem: Problem, device: Device, planner: Tiles, params: Params, values: dict[str, object]
) -> Written:
    op, product, program = problem.op, _product(problem), Program()
    buffers = {"W": "W", "I": "X"}
    copied = {"I": "right"}
    if isinstance(op, Matmul):
        buffers = {"W": "A", "I": "B"}
        copied = {"W": "left"} if op.is_transposed("A") else {}
        copied |= {} if op.is_transposed("B") else {"I": "right"}
    for operand, side in copied.items():
        source, size = buffers[operand], math.prod(product.op.input_shapes()[operand])
        operands = {
            source: (math.prod(op.input_shapes()[source]), problem.dtype),
            "target": (size, problem.dtype),
        }
        name = buffers[operand] = f"{side}_factor"
        program.reserve(name, size, ITEM_BYTES[problem.dtype], [])
        text = render("lay_out", **values | {"name": name, "operands": operands, "side": side})
        program.add(name, text, args={"target": name})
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
