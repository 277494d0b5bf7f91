"""The stages of Hopper's attention, into which its warps gather keys and values."""

from collections.abc import Callable

from orchestrator.kernels.attention.arguments import wide
from orchestrator.kernels.attention.tvm_cuda_job import Config, Job
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    allocate,
    let,
    minimum,
    once,
    otherwise,
    select,
    unroll,
    when,
)
from orchestrator.kernels.common.pipeline import commit_copies
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile


class _Rows:
    """The keys or values of one head. Each method gives the address of a thread's first piece."""

    def __init__(self, job: Job, operand: Buffer, start: Value, stride: Value) -> None:
        self._job, self._bytes = job, let(stride * 2)
        self._first = allocate("int64", 1)
        self._first[0] = operand.number_of(start + wide(job.piece_of(0) * 8))
        cuda.pin(self._first)

    def anywhere(self, key: Value) -> Callable[[Value], Value]:
        """For the rows some way after this one, with any stride, and none after the last key."""
        last = self._job.a.kv_len - 1
        return lambda further: self._address(minimum(key + further, last))

    def adjacent(self, key: Value) -> Callable[[Value], Value]:
        """The same for contiguous rows, whose copies then share one address register."""
        first = self._address(key)
        return lambda further: first + wide(further * (2 * self._job.c.head_dim))

    def _address(self, key: Value) -> Value:
        return cuda.multiply_add_wide(key, self._bytes, self._first[0])


_Locate = Callable[[Value], Callable[[Value], Value]]


class Ring:
    """A warp copies four keys a turn.

    A load returns only after the copies that were started before it. So the table is read ahead of
    the copies, or the next fence would wait for those too.
    """

    def __init__(self, c: Config, job: Job, stages: Region) -> None:
        self.c, self.job, self.stages, a = c, job, stages, job.a
        turns = c.tile_cols * 4 // c.tile_rows
        self.span = max(1, min(turns, c.run // 4))  # So many turns in a row stay inside one run.
        self.first_key = let(job.thread // 32 * (4 * turns) + job.lane // 8)
        # The runs of the first steps. Later, three of these hold those of the steps to be copied.
        self.runs = [allocate("int32", turns // self.span) for _ in range(c.stages + 1)]
        for step, runs in enumerate(self.runs):
            self._look_up(runs, step)
        self.K = _Rows(job, a.K, job.origins.k, a.k_stride)
        self.V = _Rows(job, a.V, job.origins.v, a.v_stride)
        # Only a masked step can have a run that reaches past the last key.
        inside = select(a.kv_len % c.run == 0, job.steps, minimum(job.whole_steps, job.steps))
        is_contiguous = (a.k_stride == c.head_dim) & (a.v_stride == c.head_dim)
        self.adjacent_steps = once(select(is_contiguous, inside, 0))
        # Its addresses in the first tile, for even and odd turns. All others are a constant away.
        self.targets = allocate("int32", 2)
        for turn in unroll(2):
            place = self.values(0).place(self.first_key + turn * 4, job.lane % 8)
            self.targets[turn] = (stages.origin + place) * 16
        cuda.pin(self.targets)

    def values(self, stage: Int) -> SwizzledTile:
        return SwizzledTile(self.stages + stage * (2 * self.c.tile_size), self.c.tile_cols)

    def keys(self, stage: Int) -> SwizzledTile:
        return SwizzledTile(self.values(stage).region + self.c.tile_size, self.c.tile_cols)

    def start(self) -> None:
        """The first keys go to the last stage, and the other stages fill."""
        steps, last = self.job.steps, self.c.stages - 1
        with when(steps > 0):
            self._gather(self.K.anywhere, self.runs[0], self.keys(last))
        commit_copies()
        for stage in range(last):
            with when(stage < steps):
                self._gather(self.V.anywhere, self.runs[stage], self.values(stage))
            with when(stage + 1 < steps):
                self._gather(self.K.anywhere, self.runs[stage + 1], self.keys(stage))
            commit_copies()

    def look_ahead(self, step: Value) -> None:
        """For the next turn's `load_next`."""
        self._look_up(self.runs[0], step + self.c.stages + 1)

    def load_next(self, step: Value, stage: Value) -> None:
        """Into the stage that the step before this one has left."""
        ahead, value_runs, key_runs = self.runs[0], *self.runs[-2:]
        coming, values, keys = step + self.c.stages - 1, self.values(stage), self.keys(stage)
        with when(coming + 1 < self.adjacent_steps):
            self._gather(self.V.adjacent, value_runs, values)
            self._gather(self.K.adjacent, key_runs, keys)
        with otherwise(), when(coming < self.job.steps):
            self._gather(self.V.anywhere, value_runs, values)
            with when(coming + 1 < self.job.steps):
                self._gather(self.K.anywhere, key_runs, keys)
        commit_copies()
        for u in unroll(len(ahead)):
            value_runs[u] = key_runs[u]
            key_runs[u] = ahead[u]

    def _place(self, u: Value) -> Value:
        """Of this thread's first key in its span u, within a step."""
        return self.first_key + u * (4 * self.span)

    def _look_up(self, runs: Buffer, step: Int) -> None:
        job, run = self.job, self.c.run
        for u in unroll(len(runs)):
            first = wide(job.start + self._place(u) // run)
            runs[u] = job.a.keys[first + wide(let(step * (self.c.tile_cols // run)))]

    def _gather(self, locate: _Locate, runs: Buffer, tile: SwizzledTile) -> None:
        c, job = self.c, self.job
        for u in unroll(len(runs)):
            row_at = locate(let(runs[u] + self._place(u) % c.run))
            for v in unroll(self.span):
                row, turn = row_at(4 * v), u * self.span + v
                for panel in unroll(c.panels):
                    offset = tile.region.start + panel * (c.tile_cols * 8) + turn // 2 * 64
                    target = (self.targets[turn % 2] + offset * 16).to("uint32")
                    source = row + wide((job.piece_of(panel) - job.piece_of(0)) * 16)
                    job.copy_piece(target, source.as_address(), panel, job.a.l2_policy)
