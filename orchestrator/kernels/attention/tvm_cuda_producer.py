"""The warpgroup of Hopper's attention that takes tasks and loads their operands, in either pass.

Each warp loads a quarter of every tile: by TMA where the tokens come in runs, and else row by row.
A job's own rows may lie anywhere, so they are always gathered.
"""

import functools
import operator
from collections.abc import Iterator

from orchestrator.kernels.attention.arguments import (
    Arguments,
    ForwardArguments,
    GradientArguments,
    Place,
    strides_of,
    wide,
)
from orchestrator.kernels.attention.tvm_cuda_config import Config
from orchestrator.kernels.attention.tvm_cuda_job import Task, scheduled, share_of, within_head
from orchestrator.kernels.attention.tvm_cuda_stages import Stages
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    Variable,
    allocate,
    below,
    break_loop,
    let,
    maximum,
    minimum,
    once,
    otherwise,
    select,
    serial,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import Pipeline, copy_async, copy_word_async, prefetch
from orchestrator.kernels.common.shared_memory import SwizzledTile
from orchestrator.kernels.common.tma import TensorMap
from orchestrator.planning.attention.tables import START

_BARRIER = 1


def consumed(c: Config, a: Arguments) -> Iterator[tuple[Stages, Task]]:
    """Launch the kernel with its producer. The loop over this is that of the consumers."""
    maps = _tensor_maps(c, a)
    stages = Stages(c, a)
    with when(stages.role == c.consumers):
        _Producer(stages, maps).produce()
    with otherwise():
        for task in stages.each_task():
            yield stages, task


def _tensor_maps(c: Config, a: Arguments) -> list[TensorMap]:
    """Of the visited matrices. They are made before the launch."""
    sides = (a.heads, a.q_len) if c.part == "dkv" else (a.kv_heads, a.kv_len)
    return [
        TensorMap(
            getattr(a, name),
            (a.batch, *sides, c.head_dim),
            [getattr(a, stride) for stride in strides_of(name)],
            lines=c.run,
        )
        for name in c.visited * c.uses_tma
    ]


class _Producer:
    """A lane looks up one of its warp's tokens, and the others ask it."""

    def __init__(self, stages: Stages, maps: list[TensorMap]) -> None:
        if stages.c.moves_registers:
            cuda.set_registers(stages.c.producer_registers, more=False)
        self.stages, self.c, self.a, self.maps = stages, stages.c, stages.a, maps
        self.lane, self.quarter = let(stages.threads.thread % 32), self.c.tile_cols // 4
        self.warp = cuda.from_lane(stages.threads.thread // 32 % 4, 0)

    def produce(self) -> None:
        """A load returns only after the copies before it, so the tables are read ahead of those."""
        c, a = self.c, self.a
        for tensor_map in self.maps:
            tensor_map.prefetch()
        for turn in serial(a.blocks + 1, rolled=True):
            job, repeat, split = self._next_task(turn)
            with when(job < 0):
                break_loop()
            entries = self._entries(a.table_row(job, 0))
            first = a.locate(a.table_row(job, 0), repeat)
            for member in serial(a.group, rolled=True) if c.part == "dkv" else [0]:
                place, row = first._replace(head=let(first.head + member)), a.table_row(job, member)
                skipped, steps = share_of(a, row, split)
                start = let(a.field(row, START) + skipped * (c.tile_cols // c.run))
                steps_ahead = range(2 if c.part == "attention" else 1)
                runs = [Variable("int32", self._look_up(start, step)) for step in steps_ahead]
                with when(member == 0):
                    self._load_own(first, entries, after=runs)
                self._load_visit(place, start, steps, runs)

    def _next_task(self, turn: Value) -> Task:
        """The first is the thread block's own, and the others go to whichever asks first."""
        a, tasks, threads = self.a, self.stages.tasks, self.stages.threads
        with when(threads.thread % 128 == 0):
            block = Variable("int32", select(turn == 0, threads.block, a.blocks))
            with when((turn > 0) & (a.grid < a.blocks)):
                block.set(a.grid + cuda.atomic_increment(a.taken))
            job, *rest = scheduled(a, let(minimum(block, a.blocks - 1)))
            tasks.await_empty()
            for word, value in enumerate((let(select(block < a.blocks, job, -1)), *rest)):
                tasks.write_note(word, value)
            tasks.expect(0)
        cuda.sync_some(_BARRIER, 128)
        task = self.stages.noted_task()
        tasks.advance()
        return task

    def _entries(self, row: Value) -> Buffer:
        """A lane has one of the 16 rows that its warp gathers for each consumer."""
        entries = allocate("int32", self.c.consumers)
        for consumer in unroll(self.c.consumers):
            line = consumer * 64 + self.warp * 16 + self.lane % 16
            entries[consumer] = self.a.queries[wide(row) * self.c.tile_rows + wide(line)]
        return entries

    def _look_up(self, start: Value, step: Int) -> Value:
        """The first token of the run that has this lane's place."""
        c, place = self.c, self.warp * self.quarter + self.lane % self.quarter
        return let(self.a.keys[wide(start + step * (c.tile_cols // c.run) + place // c.run)])

    def _load_own(self, place: Place, entries: Buffer, after: list[Variable]) -> None:
        """The copies seem to need what is loaded into `after`, or ptxas would load that later."""
        c, a, own, top = self.c, self.a, self.stages.own, let(self.warp * 16)
        zero = let(functools.reduce(operator.or_, after) & a.zero)
        for consumer in unroll(c.consumers):
            entries[consumer] = maximum(entries[consumer], zero)
        for consumer in unroll(c.consumers):
            self._prefetch(place, let(entries[consumer]))
        own.await_empty()
        for consumer in unroll(c.consumers):
            for which, (operand, start) in enumerate(a.own_rows(place, let(entries[consumer]))):
                first, tile = once(operand.number_of(start)), self.stages.own_tile(which, consumer)
                for turn in unroll(4):
                    line = turn * 4 + self.lane // 8
                    self._copy_row(tile, top + line, cuda.from_lane(first, line))
        self._publish(own, has_copies=True)

    def _prefetch(self, place: Place, entry: Value) -> None:
        """What must wait for the only stage, and what the consumers will load themselves."""
        c, a = self.c, self.a
        rows = a.own_rows(place, entry) * (c.own_stages == 1)
        if isinstance(a, GradientArguments) and not a.by_key:
            row = let(wide(a.gradient_row(place, entry)))
            prefetch(a.LSE.address(row))
            rows.append((a.O, row * c.head_dim))
        for operand, start in rows:
            prefetch(operand.address(start + wide(self.lane // 16 * (c.head_dim - 1))))

    def _load_visit(self, place: Place, start: Value, steps: Value, runs: list[Variable]) -> None:
        """In the order of their use. Given two steps' `runs`, the first matrix is one ahead."""
        ahead = len(runs) > 1
        if ahead:
            with when(steps > 0):
                self._load_tile(0, place, runs[0])
        for step in serial(steps, rolled=True):
            coming = self._look_up(start, step + len(runs))
            with when(step + 1 < steps if ahead else True):
                self._load_tile(0, place, runs[-1])
            self._load_tile(1, place, runs[0])
            for run, later in zip(runs, (*runs[1:], coming), strict=True):
                run.set(later)

    def _load_tile(self, which: int, place: Place, run: Value) -> None:
        c, a, ring, top = self.c, self.a, self.stages.ring, let(self.warp * self.quarter)
        token = let(minimum(run + self.lane % c.run, a.visited_len - 1))
        ring.await_empty()
        tile = self.stages.tile(let(ring.stage))
        if isinstance(a, GradientArguments) and a.by_key:
            self._copy_statistic(a, which, place, token)
        if self.maps:
            firsts = [cuda.from_lane(token, line) for line in range(0, self.quarter, c.run)]
            head = place.head if c.part == "dkv" else place.kv_head
            policy = a.l2_policy if isinstance(a, ForwardArguments) else None
            with when(cuda.is_elected()):
                for i, first in enumerate(firsts):
                    for panel in range(c.panels):
                        target = tile.region + (panel * c.tile_cols + top + i * c.run) * 8
                        at = place.sequence, head, first, 64 * panel
                        self.maps[which].load(target, at, ring.full, l2_policy=policy)
        else:
            matrix = a.matrix(c.visited[which], place)
            first = once(matrix.buffer.number_of(matrix.start))
            lines = [turn * 4 + self.lane // 8 for turn in range(self.quarter // 4)]
            for line, own in [(line, cuda.from_lane(token, line)) for line in lines]:
                self._copy_row(
                    tile, top + line, cuda.multiply_add_wide(own, matrix.stride * 2, first)
                )
        self._publish(ring, c.part == "dkv" or not self.maps, c.tile_size // 4 * bool(self.maps))

    def _copy_row(self, tile: SwizzledTile, line: Value, first: Value) -> None:
        """Eight lanes copy the row whose address is `first`, with zeros past the head's end."""
        count = self.c.pieces
        for panel in unroll(self.c.panels):
            piece = panel * 8 + self.lane % 8
            source = first + wide(within_head(self.c, piece) * 16)
            exists = below(piece, count, may_pass=count % 8)
            copy_async(tile.address(line, self.lane % 8, panel), source.as_address(), exists)

    def _copy_statistic(self, a: GradientArguments, which: int, place: Place, token: Value) -> None:
        """They lie in the order in which the consumers' threads read them."""
        room, lane = self.stages.statistics(let(self.stages.ring.stage)), self.lane
        word = lane // 16 * 16 + lane % 8 // 2 * 4 + lane // 8 % 2 * 2 + lane % 2
        target = (room.origin + room.start) * 16 + (self.warp * self.quarter + word) * 4
        with when(below(lane, self.quarter, may_pass=self.quarter < 32)):
            row = a.output_row(place.sequence, place.head, token)
            copy_word_async(target.to("uint32"), a.statistics.address(wide(row) * 2 + which))

    def _publish(self, pipeline: Pipeline, has_copies: bool, pieces_by_tma: int = 0) -> None:
        if has_copies:
            pipeline.hold_for_copies()
            cuda.sync_warp()
        with when(cuda.is_elected()):
            pipeline.expect(pieces_by_tma)
        pipeline.advance()
