"""Chooses a GPU's kernel and tiles. The constants here were fitted on an H100."""

import functools

import numpy as np
from numpy.typing import NDArray

from orchestrator.kernels.common.space import Choice, Cut, Params, Schedule, Space, ceil_div, filled
from orchestrator.kernels.masked_matmul import (
    tvm_deep_kernel,
    tvm_float32_kernel,
    tvm_shallow_kernel,
)
from orchestrator.ops.base import Problem
from orchestrator.planning import balance
from orchestrator.planning.tiles import Tiling, Work
from orchestrator.util.devices import Device

_WARPS = 2  # In a block of the shallow kernel.
_WAVE = 12  # Its warps that one multiprocessor holds at once.
_MOST_SHARED_BYTES = 99 * 1024  # What every GPU from sm_80 on grants a thread block.
_DEEP = 256  # From this K on, operands are worth a pass through shared memory.

# A thread block's rows and columns, and those of each of its warps.
_DEEP_SHAPES = {
    (128, 128): (64, 64),
    (64, 256): (64, 64),
    (64, 128): (64, 32),
    (64, 64): (32, 32),
    (32, 256): (32, 64),
    (32, 128): (32, 32),
    (16, 256): (16, 64),
    (16, 128): (16, 32),
    (32, 64): (16, 32),
    (16, 64): (16, 32),
    (32, 32): (16, 32),
    (16, 32): (16, 32),
}
# A thread block's rows and columns, and the rows of each of its threads.
_FLOAT32_SHAPES = {(64, 64): 8, (32, 128): 8, (16, 128): 4, (16, 64): 4, (32, 32): 4}


def is_deep(problem: Problem, work: Work) -> bool:
    """The deep kernel gathers K in 16-byte pieces."""
    return problem.dtype != "float32" and (work.skips_k or problem.sizes["k"] >= _DEEP)


def space(problem: Problem, work: Work, device: Device) -> Space:
    if problem.dtype == "float32":
        axes = {"cta_rows": (16, 32, 64), "cta_cols": (32, 64, 128), "thread_rows": (4, 8, 16)}
        return Space(axes, _float32_allows)
    if is_deep(problem, work):
        sides = 16, 32, 64, 128, 256
        shapes = {"cta_rows": sides[:-1], "cta_cols": sides[1:], "cta_depth": (32, 64)}
        stages = (2, 3, 4) if device.capability >= 80 else (2,)
        return Space(shapes | {"stages": stages}, _deep_allows)
    return Space({"warp_rows": (16, 32, 64), "span": (32, 64, 128, 256, 512), "warps": (1, 2, 4)})


def _float32_allows(config: Choice) -> bool:
    threads = config["cta_cols"] // 4 * config["cta_rows"] // config["thread_rows"]
    return 32 <= threads <= 256


def _deep_allows(config: Choice) -> bool:
    rows, cols = config["cta_rows"], config["cta_cols"]
    shared = 2 * (rows + cols) * config["cta_depth"] * config["stages"]
    return (rows, cols) in _DEEP_SHAPES and shared <= _MOST_SHARED_BYTES


def shortlist(problem: Problem, work: Work) -> list[Params]:
    if problem.dtype == "float32":
        wide: list[Params] = [
            {"cta_rows": 64, "cta_cols": 64, "thread_rows": rows} for rows in (4, 16)
        ]
        return wide + [{"cta_rows": r, "cta_cols": c} for r, c in _FLOAT32_SHAPES]
    if is_deep(problem, work):
        return [{"cta_rows": rows, "cta_cols": columns} for rows, columns in _DEEP_SHAPES]
    spans = (32, 64, 128, 256)
    return [{"warp_rows": rows, "span": span} for rows in (16, 32, 64) for span in spans]


def choose(problem: Problem, work: Work, cut: Cut, device: Device, given: Choice) -> Schedule:
    if problem.dtype == "float32":
        return _float32(problem, cut, device, given)
    mma = {"mma_k": 16 if device.capability >= 80 else 8}
    return (_deep if is_deep(problem, work) else _shallow)(problem, cut, device, mma | given)


def _float32(problem: Problem, cut: Cut, device: Device, given: Choice) -> Schedule:
    shape, tiling = _cheapest(problem, cut, device, given, list(_FLOAT32_SHAPES), load_cost=16)
    thread_rows = _FLOAT32_SHAPES.get(shape, 4)
    choice = {"cta_rows": shape[0], "cta_cols": shape[1], "thread_rows": thread_rows}
    constants = {name: given.get(name, value) for name, value in choice.items()}
    return Schedule(tvm_float32_kernel.product, constants, tiling, choice | given)


def _deep(problem: Problem, cut: Cut, device: Device, given: Choice) -> Schedule:
    shape, tiling = _cheapest(problem, cut, device, given, list(_DEEP_SHAPES), load_cost=192)
    warp_rows, warp_cols = _DEEP_SHAPES.get(shape, (16, 32))
    asynchronous = device.capability >= 80
    choice = {
        "cta_rows": shape[0],
        "cta_cols": shape[1],
        "cta_depth": 64 if asynchronous else 32,
        "warp_rows": warp_rows,
        "warp_cols": warp_cols,
        # Large tiles gain more from room for another thread block than from a third stage.
        "stages": 3 if asynchronous and sum(shape) <= 128 else 2,
        "asynchronous": int(asynchronous),
        "min_blocks": 2,
    }
    config = filled(tvm_deep_kernel.Config, choice | given)
    return Schedule(tvm_deep_kernel.product, {"c": config}, tiling, choice | given)


def _cheapest(
    problem: Problem,
    cut: Cut,
    device: Device,
    given: Choice,
    shapes: list[tuple[int, int]],
    load_cost: int,
) -> tuple[tuple[int, int], Tiling]:
    """The shape of thread block that ends soonest. A load costs so many multiplications."""
    repeats = problem.repeats
    if "cta_rows" in given:
        shapes = [(given["cta_rows"], given["cta_cols"])]

    def costs(shape: tuple[int, int]) -> NDArray[np.float64]:
        """Of one thread block of each tile. Starting and storing count as 128 values of k."""
        depths = cut(*shape).depths * float(cut(*shape).work.block[2])
        return (depths + 128) * (shape[0] * shape[1] + load_cost * sum(shape))

    def time(shape: tuple[int, int]) -> float:
        tiling = cut(*shape)
        bm, bn, _ = tiling.work.block
        blocks = ceil_div(tiling.height * bm, shape[0]) * ceil_div(tiling.width * bn, shape[1])
        each = costs(shape)
        return float(repeats * blocks * each.sum() / device.units + each.max(initial=0))

    best = min(shapes, key=time)
    return best, cut(*best).ordered(balance.for_queue(costs(best)))


def _shallow(problem: Problem, cut: Cut, device: Device, given: Choice) -> Schedule:
    repeats, k = problem.repeats, problem.sizes["k"]
    bm, bn = problem.block["m"], problem.block["n"]

    def steps(rows: int, span: int) -> NDArray[np.int64]:
        """For each warp that works on one repeat, its steps of 32 columns."""
        tiling = cut(rows, span)
        return np.repeat((tiling.widths * bn + 31) // 32, ceil_div(tiling.height * bm, rows))

    def warps_per_sm(shape: tuple[int, int]) -> float:
        return repeats * len(steps(*shape)) / device.units

    @functools.cache
    def likely_cut() -> tuple[int, int]:
        """A warp's rows and span. This plans several cuts, so it runs only where one is needed."""
        # A step costs its 32 rows of I and the warp's rows of W, padding included. Up to a depth
        # of 128, the warp's rows should be few enough to stay in registers from step to step.
        heights = (32, 16) if 64 < k <= 128 else (64, 32, 16)
        best = min(heights, key=lambda r: steps(r, 256).sum() * (r + 32))
        # A small problem takes as long as one warp, so it gets the finest cut that runs all at
        # once. A large one gets long visits, which reuse W.
        cuts = ((16, 32), (32, 32), (best, 64), (best, 128))
        long_tile = best, (256 if warps_per_sm((best, 256)) >= 2 * _WAVE else 128)
        if warps_per_sm(long_tile) > _WAVE:
            return long_tile
        return next((shape for shape in cuts if warps_per_sm(shape) <= _WAVE), long_tile)

    rows = given.get("warp_rows") or likely_cut()[0]
    span = given.get("span") or likely_cut()[1]

    # Left alone, ptxas saves registers by issuing some loads after the first mma, and each such
    # load is one more wait for memory. That pays only for many waves of the lightest warps.
    resident = rows * ceil_div(k, 32) <= 128
    plain = k % 8 == bm % 8 == bn % 8 == 0 and problem.output_dtype == problem.dtype
    if rows == 16 and warps_per_sm((rows, span)) > _WAVE:
        min_blocks = 0
    else:  # A whole wave has 168 registers a thread. Narrow loads and stores need more.
        min_blocks = _WAVE // given.get("warps", _WARPS) if resident and plain else 1
    choice = {
        "warp_rows": rows,
        "span": span,
        "warps": _WARPS,
        "resident": int(resident),
        "min_blocks": min_blocks,
    }
    tiling = cut(rows, span)
    tiling = tiling.ordered(balance.for_queue(tiling.widths))
    config = filled(tvm_shallow_kernel.Config, choice | given)
    return Schedule(tvm_shallow_kernel.product, {"c": config}, tiling, choice | given)
