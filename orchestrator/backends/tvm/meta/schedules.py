"""Makes the schedule that a candidate's parameters stand for: a searched one, or the default.

The default is one of MetaSchedule's sketches, decided by rules of thumb.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir

from orchestrator.backends.tvm.expr import SEARCHED, Scheduled
from orchestrator.backends.tvm.meta.sketches import Decision, Sketches, sketches_of
from orchestrator.kernels.common.simd import vector_lanes
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Problem
from orchestrator.ops.expr import Expr
from orchestrator.ops.functions import found, free_loops, spread_over_threads
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status
from orchestrator.util.keys import digest


def scheduled(sketches: Sketches, params: Params) -> tuple[int | None, s_tir.Schedule]:
    if params["schedule"] != SEARCHED:
        return schedule_for(sketches, {k: int(v) for k, v in params.items() if k != "schedule"})
    sketch = int(params["sketch"])
    if schedule := sketches.given(sketch, json.loads(str(params["decisions"]))):
        return sketch, schedule
    raise StageError(Status.UNSUPPORTED, "MetaSchedule refuses these decisions")


def write(problem: Problem, device: Device, params: Params) -> tuple[str, Scheduled]:
    """The source is for readers. Parsing it again would be slow, and is not always exact."""
    sketches = sketches_of(problem, device)
    _, schedule = scheduled(sketches, params)
    function = schedule.mod["main"].with_attr("global_symbol", problem.op.name)
    op = problem.op  # An expression's operands are in its user's order, and not its function's.
    buffers = *(op.expression.inputs if isinstance(op, Expr) else problem.inputs), *problem.outputs
    key = digest(tvm_ffi.structural_hash(function), buffers, str(sketches.target))
    recipe = Scheduled(tvm.ir.save_json(function), buffers, sketches.record(schedule), key)
    return function.script(), recipe


Hints = dict[str, int]  # The axes of the space in backends/tvm/expr.py.
_SPATIAL = tvm.tirx.IterVar.DataPar
_LONG = 64  # A reduction that is worth several threads.
_PLAIN_THREADS = 256


def schedule_for(sketches: Sketches, hints: Hints) -> tuple[int | None, s_tir.Schedule]:
    """With its sketch. Hints that no schedule meets are made smaller."""
    ranked = _ranked(sketches) if hints["sketch"] >= 0 else []
    first = hints["sketch"] % max(1, len(ranked))
    for sketch in (ranked[first:] + ranked[:first])[:4]:
        for smaller in _ever_smaller(hints):
            if schedule := sketches.decided(sketch, _Rules(sketches, smaller).decide):
                return sketch, schedule
    return None, _plain(sketches)


def _ever_smaller(hints: Hints) -> Iterator[Hints]:
    yield hints
    yield hints | {"depth": max(1, hints["depth"] // 4)}
    yield hints | {"depth": 1, "outputs": max(1, hints["outputs"] // 4), "fetch": 1}


def _ranked(sketches: Sketches) -> list[int]:
    """Tensor cores, then tiles, then threads that share a reduction where that pays."""
    blocks = found(sketches.context.mod["main"].body, s_tir.SBlock)
    sizes = [_sizes(block) for block in blocks if block.init is not None]
    if sketches.on_gpu:
        shared = all(terms >= _LONG for _, terms in sizes)
    else:
        shared = any(
            outputs < sketches.device.units and terms >= _LONG**2 for outputs, terms in sizes
        )

    def rank(index: int) -> tuple[int, ...]:
        trace = sketches.traces[index]
        kinds = [instruction.kind.name for instruction in trace.insts]
        text = str(trace)
        tiled = text.count("tiling_structure")
        # Only the rule for threads that share a reduction offers as few as four.
        sharing = kinds.count("RFactor") + kinds.count("SetScope") + ("candidates=[4," in text)
        staged = kinds.count("CacheWrite")
        return "Blockize" in kinds, tiled, sharing if shared else -sharing, staged

    return sorted(range(len(sketches.traces)), key=rank, reverse=True)


def _sizes(block: s_tir.SBlock) -> tuple[int, int]:
    """Its outputs, and the terms of each."""
    extents = [
        (a.iter_type == _SPATIAL, getattr(a.dom.extent, "value", 1)) for a in block.iter_vars
    ]
    return math.prod(n for s, n in extents if s), math.prod(n for s, n in extents if not s)


class _Rules:
    def __init__(self, sketches: Sketches, hints: Hints) -> None:
        self._sketches, self._hints = sketches, hints
        self._block: Any = None
        self._tiles: dict[Any, list[int]] = {}  # For the block's loops, by their variables.

    def decide(
        self, schedule: s_tir.Schedule, instruction: Any, inputs: Any, attributes: Any
    ) -> Decision | None:
        kind = instruction.kind.name
        if kind == "GetLoops":
            self._block, self._tiles = inputs[0], {}
        elif kind == "SampleComputeLocation":
            return -1  # By itself, at the root.
        elif kind == "SampleCategorical":
            return self._pick([int(value) for value in attributes[0]])
        elif kind == "SamplePerfectTile":
            loop, levels = schedule.get(inputs[0]), int(attributes[0])
            extent, block = int(loop.extent), schedule.get(self._block)
            if not self._tiles:
                places = found(schedule.mod["main"].body, s_tir.SBlockRealize)
                loops = next(place.iter_values for place in places if place.block.same_as(block))
                self._tiles = dict(zip(loops, self._tile(block, int(attributes[1])), strict=True))
            tiles = self._tiles.get(loop.loop_var, [])
            if (math.prod(tiles), len(tiles)) == (extent, levels):
                return tiles
            inner = _divisor(extent, int(attributes[1]) // 4)  # Such as a reduction's for threads.
            return [extent // inner, *[1] * (levels - 2), inner]
        return None

    def _pick(self, values: list[int]) -> int:
        """What is asked for shows only in the values."""
        hint = "unroll" if values[0] == 0 else "fetch" if values[0] == 1 else "threads"
        most = self._hints[hint]
        if hint == "threads" and values[0] < 32:  # No more than the longest reduction can use.
            blocks = found(self._sketches.context.mod["main"].body, s_tir.SBlock)
            terms = max(_sizes(block)[1] for block in blocks)
            most = min(most, max(32, terms // 4))
        return max((i for i, value in enumerate(values) if value <= most), default=0)

    def _tile(self, block: s_tir.SBlock, longest: int) -> list[list[int]]:
        """For each loop, its factors from the outermost level to the innermost."""
        hints, device = self._hints, self._sketches.device
        cut = _Cut(block, *((5, 3) if self._sketches.on_gpu else (4, 2)))
        if not self._sketches.on_gpu:  # A register tile inside a tile for the caches.
            width = cut.take(cut.across[:1], 3, min(longest, hints["fetch"] * vector_lanes(device)))
            vectors = -(-width // vector_lanes(device))
            cut.take(cut.down or cut.across[1:], 3, max(1, hints["outputs"] // vectors))
            cut.take(cut.reduced, 1, min(longest, hints["depth"]))
            for axes in (cut.down, cut.across):
                cut.take(axes, 2, min(hints["threads"] // 32, cut.left // (4 * device.units)))
            return cut.factors
        in_fragments = "meta_schedule.auto_tensorize" in block.annotations
        threads = hints["threads"] // (32 if in_fragments else 1)
        # A small problem gets small tiles, so that it reaches all multiprocessors.
        outputs = hints["outputs"] // (4 if in_fragments else 1)
        outputs = max(1, min(outputs, cut.left // (device.units * threads)))
        side = 1 << (outputs.bit_length() - 1) // 2
        got = cut.take(cut.across[:1], 4, min(side, longest, 4))
        got *= cut.take(cut.down, 4, min(outputs // side, longest))
        busy = cut.take(cut.across, 2, 2 if in_fragments else 16)
        for axes in (cut.down, cut.across, cut.spatial):
            busy *= cut.take(axes, 2, threads // busy)
        cut.take(cut.across, 3 if in_fragments else 1, min(8, outputs // got))
        cut.take(cut.reduced, 1, max(1, hints["depth"] // (8 if in_fragments else 1)))
        return cut.factors


class _Cut:
    """Deals the extents of a block's axes to the levels of a tiling. Lists go from the inside out.

    `across` are the last axis and those that the same operands use. `down` are those that none of
    these operands use, so that a tile of both reuses all that it loads.
    """

    def __init__(self, block: s_tir.SBlock, spatial_levels: int, reduced_levels: int) -> None:
        axes = list(block.iter_vars)
        self.factors = [
            [int(a.dom.extent)]
            + [1] * ((spatial_levels if a.iter_type == _SPATIAL else reduced_levels) - 1)
            for a in axes
        ]
        long = [i for i in reversed(range(len(axes))) if self.factors[i][0] > 1]
        self.spatial = [i for i in long if axes[i].iter_type == _SPATIAL]
        self.reduced = [i for i in long if i not in self.spatial]
        reads = [set(found([r.min for r in read.region], tvm.ir.Var)) for read in block.reads]
        users = {
            i: {n for n, used in enumerate(reads) if axes[i].var in used} for i in self.spatial
        }
        own = users[self.spatial[0]] if self.spatial else set()
        self.across = [i for i in self.spatial if users[i] == own]
        self.down = [i for i in self.spatial if users[i] and not users[i] & own]

    @property
    def left(self) -> int:
        """The tiles that there are by now."""
        return math.prod(self.factors[i][0] for i in self.spatial)

    def take(self, axes: Sequence[int], level: int, most: int) -> int:
        """Move up to `most` from the outermost level of these axes. Returns how much."""
        taken = 1
        for axis in axes:
            factor = _divisor(self.factors[axis][0], most // taken)
            self.factors[axis][0] //= factor
            self.factors[axis][level] *= factor
            taken *= factor
        return taken


def _divisor(size: int, most: int) -> int:
    return next((d for d in range(most, 1, -1) if size % d == 0), 1)


def _plain(sketches: Sketches) -> s_tir.Schedule:
    """Each tensor by itself, with its elements spread over the threads."""
    schedule = sketches.blank()
    if not sketches.on_gpu:
        spread_over_threads(schedule)
        return schedule
    for block, free in free_loops(schedule):
        free = free or [schedule.add_unit_loop(next(iter(schedule.get_loops(block)), block))]
        outer, inner = schedule.split(schedule.fuse(*free), [None, _PLAIN_THREADS])
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(inner, "threadIdx.x")
    return schedule
