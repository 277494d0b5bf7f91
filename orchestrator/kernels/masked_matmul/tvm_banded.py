"""A sparse W times a dense I on Hopper, with W packed and tiles that skip inside.

The constants that choose its tiles and pieces were fitted on an H100.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.kernels.common import hopper
from orchestrator.kernels.common.program import MAIN, Program
from orchestrator.kernels.common.space import Choice, Params, Space, ceil_div, filled
from orchestrator.kernels.common.tvm_recipe import recipe_for
from orchestrator.kernels.masked_matmul import schedule_cuda
from orchestrator.kernels.masked_matmul.tvm_banded_kernel import Config, product
from orchestrator.kernels.masked_matmul.tvm_operands import packed, sizes_of
from orchestrator.masks.base import Indices
from orchestrator.ops.base import Problem
from orchestrator.planning import balance
from orchestrator.planning.bands import STEP, Bands, can_band, plan_bands
from orchestrator.planning.planners import Plan, Tiles
from orchestrator.planning.tiles import Tiler, Work, within_limit
from orchestrator.util.devices import Device

_SHAPES = (256, 128), (128, 256), (128, 128), (256, 64), (128, 64), (64, 128), (64, 64)
_BANDS = 16, 32, 64, 128, 256
_ROOM = hopper.SHARED_BYTES - 18 * 1024  # For the stages, beside the staged output.
_MOST_STAGES = 8


@dataclass(frozen=True)
class Banded:
    """A plan of bands, with the parameters that it was made for."""

    bands: Bands
    choice: Choice
    costs: NDArray[np.float64]  # Of a job of each group, in cycles.


def space(work: Work) -> Space:
    def allows(config: Choice) -> bool:
        rows = config["cta_rows"]
        return (rows, config["cta_cols"]) in _SHAPES and config["band"] <= rows

    band, grain = _finest(work)
    axes = {
        "cta_rows": (64, 128, 256),
        "cta_cols": (64, 128, 256),
        "band": [side for side in _BANDS if side >= band],
        "cta_depth": [side for side in _BANDS if grain <= side <= STEP],
        "cluster": (0, 1, 2),
    }
    return Space(axes, allows)


def shortlist(work: Work) -> list[Params]:
    """Each shape with the finest pieces, and the largest ones with all that the heuristic knows.

    The heuristic chooses how they load I, except for one that shares it.
    """
    finest = _finest(work)
    choices = _choices(*finest)
    listed: list[Params] = [
        dict(choice)
        for choice in choices
        if (choice["band"], choice["cta_depth"]) == finest
        or (choice["cta_rows"], choice["cta_cols"]) in _SHAPES[:2]
    ]
    return [*listed, listed[0] | {"cluster": 2}]


def choose(problem: Problem, device: Device, planner: Tiles, work: Work, given: Choice) -> Banded:
    tiler, (band, grain) = Tiler(work), _finest(work)
    band, grain = given.get("band", band), given.get("cta_depth", grain)

    @functools.cache
    def plan(rows: int, own_band: int, own_grain: int) -> Bands:
        if own_grain > grain:
            return plan(rows, own_band, grain).coarser(own_band, own_grain)
        if own_band > band:
            return plan(rows, own_band // 2, grain).coarser(own_band, grain)
        return plan_bands(problem, planner, tiler, rows, band, grain)

    def option(shape: Choice) -> Banded:
        choice = _completed(shape) | given
        cluster = choice["cluster"]
        bands = plan(shape["cta_rows"] * max(1, cluster), shape["band"], shape["cta_depth"])
        bands = bands.in_clusters(cluster) if cluster else bands
        return Banded(bands, choice, _job_cycles(bands, choice))

    clusters = [given["cluster"]] if "cluster" in given else [0, 1]
    choices = (shape | {"cluster": own} for shape in _choices(band, grain) for own in clusters)
    shapes = (c for c in choices if all(given.get(k, c[k]) == c[k] for k in c))
    return min(map(option, shapes), key=lambda found: _cycles(problem, device, found))


def stages(choice: Choice, pieces: int) -> int:
    """As many as fit, where a step has up to so many pieces."""
    stage = 2 * (pieces * choice["band"] * choice["cta_depth"] + choice["cta_cols"] * STEP)
    return min(_MOST_STAGES, _ROOM // stage)


def _finest(work: Work) -> tuple[int, int]:
    """Smaller pieces than these would skip no more."""
    if work.weight is None:
        return STEP, STEP
    band, _, grain = (max(16, math.gcd(side, STEP)) for side in work.block)
    return band, grain


def _choices(band: int, grain: int) -> list[Choice]:
    """Bands from the given one up, and for each shape the piece that is a whole step."""
    return [
        {"cta_rows": rows, "cta_cols": cols, "band": own_band, "cta_depth": own_grain}
        for rows, cols in _SHAPES
        for own_band, own_grain in dict.fromkeys(
            [(side, grain) for side in _BANDS if band <= side <= rows] + [(rows, STEP)]
        )
    ]


def _completed(choice: Choice) -> Choice:
    """Shares a tile out: a warpgroup has `reach` x 64 columns of one of `parts` of its rows."""
    rows, cols, band = choice["cta_rows"], choice["cta_cols"], choice["band"]
    reach, parts = max(1, cols // 128), 1
    if band < 64:  # Each piece is a branch, so a warpgroup should have few, and wide ones.
        reach = min(2, cols // 64)
        parts = min(4 * 64 * reach // cols, rows // 32)
    # With I in registers, a step's pieces share one read of it. Two warpgroups have room for that.
    in_registers = (rows, cols, band) == (256, 128, 32)
    shares = {"reach": reach, "parts": 2 if in_registers else parts}
    return choice | shares | {"in_registers": int(in_registers)}


def _job_cycles(bands: Bands, choice: Choice) -> NDArray[np.float64]:
    """Loading, multiplying and branching overlap, though not fully. Storing does not."""
    rows, cols = choice["cta_rows"], choice["cta_cols"]
    weights = bands.counts * float(bands.band * bands.grain)
    is_scattered = bands.grain == 16 and not bands.cluster
    inputs = bands.grains * bands.grain * cols * (1.5 if is_scattered else 1)
    loading = (inputs + weights) / (26 if bands.cluster else 25)
    # Narrow pieces wait for shared memory, and wide ones for the clock, which their power lowers.
    reading = (25 if choice["in_registers"] else 37) / bands.band
    multiplying = weights * cols * max(0.72, 0.32 + reading) / 2048
    branching = (290 + 30 * choice["in_registers"]) * bands.steps + 29 * bands.counts / choice[
        "parts"
    ]
    looping: NDArray[np.float64] = np.cbrt(loading**3 + multiplying**3 + branching**3)
    return looping + 770 + 0.21 * rows * cols


def _cycles(problem: Problem, device: Device, found: Banded) -> float:
    bands, (m, n, k) = found.bands, (problem.sizes[axis] for axis in "mnk")
    each = problem.repeats * ceil_div(n, found.choice["cta_cols"])
    waves = each * len(found.costs) / device.units
    # Jobs of uneven length make up for part of a last wave that isn't full.
    busy = max(found.costs.mean() * math.sqrt(waves * math.ceil(waves)), found.costs.max())
    elements = problem.repeats * (bands.counts.sum() * bands.band * bands.grain + n * (m + k))
    return float((busy**6 + (elements / 750) ** 6) ** (1 / 6))  # The latter is memory's time.


# From so many columns and multiplications on, packing W pays even within one call.
_WIDE, _MANY = 1024, 2**31
_NEAR_COLUMNS = 1024


def suits(problem: Problem, device: Device, planner: Tiles, work: Work) -> bool:
    m, n, k = (problem.sizes[axis] for axis in "mnk")
    large = n >= _WIDE and problem.op.output_shape()[0] * m * n * k >= _MANY
    return (
        hopper.multiplies(device, problem.dtype)
        and ("W" in problem.op.static_operands or large)
        and schedule_cuda.is_deep(problem, work)
        and can_band(problem, planner, work)
    )


def write(
    program: Program, problem: Problem, device: Device, planner: Tiles, work: Work, given: Choice
) -> tuple[Plan, Params]:
    found = choose(problem, device, planner, work, given)
    bands, choice = found.bands, found.choice
    pieces, steps = bands.in_steps()
    run = math.gcd(work.block[0], 16)  # So many rows in a row are neighbours.
    tables = {
        "jobs": _jobs(problem, device, found),
        "steps": steps,
        "runs": np.ascontiguousarray(bands.lines[:, ::run]),
    }
    split_ms = bands.tiler.elapsed_ms
    buffers, operands, packing, i = packed(program, problem, device, bands, pieces)
    most = int(steps[:, -1].max())
    config = filled(
        Config,
        choice | {"stages": stages(choice, most)},
        sizes=sizes_of(problem),
        i=i,
        packing=packing,
        most_pieces=most,
        is_whole=len(pieces) == bands.kept.shape[1] * STEP // bands.grain * int(bands.steps.sum()),
        run=run,
    )
    recipe = recipe_for(product, problem.op.name, operands, tables, c=config)
    program.add(MAIN, recipe.source, dict(choice), tables, buffers, recipe=recipe)
    return bands.plan(problem, planner, choice["cta_cols"], program.tables, split_ms), dict(choice)


def _jobs(problem: Problem, device: Device, found: Banded) -> Indices:
    """Entry (j, c) is the j-th job of thread block c. Jobs of no steps fill up the lists.

    A job has its first step, how many, its matrix, its first column, and its group.
    """
    bands, width = found.bands, found.choice["cta_cols"]
    together = max(1, bands.cluster)
    costs = found.costs.reshape(-1, together).max(axis=1)
    shape = problem.repeats, len(costs), ceil_div(problem.sizes["n"], width)
    within_limit(5 * together * math.prod(shape))
    repeat, group, panel = np.indices(shape).reshape(3, -1)
    # Jobs that run together should share both operands, so they go a few panels at a time.
    near = np.lexsort((-costs[group], panel * width // _NEAR_COLUMNS, repeat))
    lists = balance.for_lists(costs[group[near]], max(1, device.units // together))
    lists = lists.repeat(together, axis=1)
    repeat, group, panel = (own[near[lists]] for own in (repeat, group, panel))
    group = group * together + np.arange(lists.shape[1]) % together
    starts = np.cumsum(bands.steps) - bands.steps
    matrix = repeat * problem.layouts + bands.layouts[group]
    jobs = np.stack([starts[group], bands.steps[group], matrix, panel * width, group], axis=2)
    jobs = np.where(lists[:, :, None] < 0, 0, jobs)
    # The kernel reads one job ahead.
    return np.pad(jobs, ((0, 1), (0, 0), (0, 0))).astype(np.int32)
