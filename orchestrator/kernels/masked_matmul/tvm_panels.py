"""A sparse W times a dense I on a CPU, with W packed and I taken a panel at a time."""

import math

import numpy as np
from numpy.typing import NDArray

from orchestrator.kernels.common.program import MAIN, Program
from orchestrator.kernels.common.simd import registers, vector_lanes
from orchestrator.kernels.common.space import Choice, Params, ceil_div
from orchestrator.kernels.common.tvm_recipe import recipe_for
from orchestrator.kernels.common.vectors import CACHE_LINE, TileShape
from orchestrator.kernels.masked_matmul.tvm_operands import packed, sizes_of
from orchestrator.kernels.masked_matmul.tvm_panels_kernel import Ahead, Config, product
from orchestrator.ops.base import Problem
from orchestrator.planning.bands import Bands, can_band, plan_bands
from orchestrator.planning.planners import Plan, Tables, Tiles
from orchestrator.planning.tiles import Tiler, Work
from orchestrator.util.devices import Device

_PANEL_BYTES = 2**18  # Half of the smallest L2 caches.
_WIDE = 256  # From so many columns on, packing W pays even within one call.
_STORE_STEPS = 16  # Starting and storing a register tile take as long as so many values of k.
_CACHED_BYTES = 2**20  # Up to so much of I and O for each thread, prefetching only costs.
_EVEN_GRAIN = 16  # With longer pieces, prefetches would come in bursts, and stall.


def suits(problem: Problem, planner: Tiles, work: Work) -> bool:
    pays = "W" in problem.op.static_operands or problem.sizes["n"] >= _WIDE
    return pays and work.weight is not None and can_band(problem, planner, work)


def write(
    program: Program, problem: Problem, device: Device, planner: Tiles, work: Work, given: Choice
) -> tuple[Plan, Params]:
    bands, choice = _choose(problem, device, planner, Tiler(work), given)
    width, pieces = choice["reg_strips"] * choice["lanes"], bands.in_order()
    # Every thread should have panels of its own, or several would turn the same one over.
    tiles = ceil_div(problem.sizes["n"], width)
    share = problem.op.output_shape()[0] * tiles // (2 * device.units)
    together = max(1, min(tiles, share, _PANEL_BYTES // (4 * width * problem.sizes["k"])))
    tables = _jobs(problem, device, bands, width, together) | {
        "lines": bands.lines,
        "starts": np.r_[0, np.cumsum(bands.counts)].astype(np.int32),
        "fronts": np.ascontiguousarray(pieces[:, 2]),
    }
    split_ms = bands.tiler.elapsed_ms
    buffers, operands, packing, i = packed(program, problem, device, bands, pieces)
    tile = TileShape(choice["reg_rows"], choice["reg_strips"], choice["lanes"])
    ahead = _ahead(problem, device, bands, choice)
    config = Config(sizes_of(problem), i, packing, tile, together, ahead)
    recipe = recipe_for(product, problem.op.name, operands, tables, c=config)
    program.add(MAIN, recipe.source, dict(choice), tables, buffers, recipe=recipe)
    return bands.plan(problem, planner, width, program.tables, split_ms), dict(choice)


def _choose(
    problem: Problem, device: Device, planner: Tiles, tiler: Tiler, given: Choice
) -> tuple[Bands, Choice]:
    lanes = vector_lanes(device)
    shapes = [(4, 3), (6, 2), (4, 2), (8, 1), (2, 4), (1, 8)]
    if registers(device) == 32:
        shapes = [(8, 3), (8, 2), (6, 4), (4, 4), (16, 1), (2, 8), (1, 8)]
    shapes = [(given.get("reg_rows", r), given.get("reg_strips", s)) for r, s in shapes]
    grain = tiler.work.block[2]
    if lanes == CACHE_LINE and grain % _EVEN_GRAIN == 0:
        grain = _EVEN_GRAIN
    plans = {rows: plan_bands(problem, planner, tiler, rows, rows, grain) for rows in dict(shapes)}

    def cycles(shape: tuple[int, int]) -> float:
        """With two FMA and two load ports, and an L2 cache that delivers 20 bytes a cycle."""
        rows, strips = shape
        step = max(4.5, rows * strips / 2, (rows + strips) / 1.8, strips * lanes / 5)
        tiles = ceil_div(problem.sizes["n"], strips * lanes)
        return float(_steps(plans[rows]).sum() * tiles * (step + 1))

    rows, strips = min(shapes, key=cycles)
    return plans[rows], {"lanes": lanes, "reg_rows": rows, "reg_strips": strips}


def _ahead(problem: Problem, device: Device, bands: Bands, choice: Choice) -> Ahead | None:
    """Shares that add up to a job's I and a tile's O, or None where prefetching doesn't pay.

    With vectors shorter than a cache line, or very thin pieces, it takes the FMAs' issue slots.
    """
    moved = 4 * (math.prod(problem.op.input_shapes()["I"]) + math.prod(problem.op.output_shape()))
    if moved <= _CACHED_BYTES * device.units or choice["lanes"] < CACHE_LINE or bands.grain < 4:
        return None
    pieces = int(bands.counts.sum())
    vectors = ceil_div(choice["reg_strips"] * problem.sizes["k"] * problem.layouts, pieces)
    rows = ceil_div(bands.lines.size, pieces)
    return Ahead(min(vectors, bands.grain), min(rows, choice["reg_rows"]))


def _steps(bands: Bands) -> NDArray[np.int64]:
    return bands.counts * bands.grain + _STORE_STEPS


def _jobs(problem: Problem, device: Device, bands: Bands, width: int, together: int) -> Tables:
    """A job has its matrix, its first column, and where its groups start and end.

    All panels' groups in a row are cut into one equally costly share for each thread. `shares` has
    the first job of each.
    """
    tiles = ceil_div(problem.sizes["n"], width)
    matrix, first = np.mgrid[: problem.op.output_shape()[0], :tiles:together].reshape(2, -1)
    bounds = np.searchsorted(bands.layouts, np.arange(problem.layouts + 1))
    start, end = bounds[matrix % problem.layouts], bounds[matrix % problem.layouts + 1]
    before, wide = np.r_[0, np.cumsum(_steps(bands))], np.minimum(together, tiles - first)
    reached = np.r_[0, np.cumsum((before[end] - before[start]) * wide)]
    marks = np.arange(device.units) * (reached[-1] / device.units)
    cut = np.searchsorted(reached, marks, side="right") - 1
    group = np.searchsorted(before, before[start[cut]] + (marks - reached[cut]) / wide[cut])
    # A place is a panel and one of its groups, as one number.
    span = len(before)
    cuts = cut * span + group
    places = np.union1d(np.arange(len(start)) * span + start, cuts[group < end[cut]])
    panel, begin = np.divmod(places, span)
    finish = np.minimum(end[panel], np.r_[places[1:], len(start) * span] - panel * span)
    jobs = np.column_stack([matrix[panel], first[panel] * width, begin, finish])
    shares = np.r_[np.searchsorted(places, cuts), len(places)]
    return {"jobs": jobs.astype(np.int32), "shares": shares.astype(np.int32)}
