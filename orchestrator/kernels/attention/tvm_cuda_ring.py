"""The stages of Hopper's attention, into which its warps gather the tokens that they visit."""

from collections.abc import Callable

from orchestrator.kernels.attention.arguments import Matrix, wide
from orchestrator.kernels.attention.tvm_cuda_job import Rows, Visit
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
from orchestrator.kernels.common.pipeline import commit_copies, copy_word_async
from orchestrator.kernels.common.shared_memory import Region, SwizzledTile


class _Source:
    """One head's matrix. Each method gives the address of a thread's first piece."""

    def __init__(self, rows: Rows, matrix: Matrix, length: Value) -> None:
        self._head_dim, self._length, self._bytes = rows.c.head_dim, length, let(matrix.stride * 2)
        self._first = allocate("int64", 1)
        self._first[0] = matrix.buffer.number_of(matrix.start + wide(rows.piece_of(0) * 8))
        cuda.pin(self._first)

    def anywhere(self, token: Value) -> Callable[[Value], Value]:
        """For the rows some way after this one, with any stride, and none after the last token."""
        return lambda further: self._address(minimum(token + further, self._length - 1))

    def adjacent(self, token: Value) -> Callable[[Value], Value]:
        """The same for contiguous rows, whose copies then share one address register."""
        first = self._address(token)
        return lambda further: first + wide(further * (2 * self._head_dim))

    def _address(self, token: Value) -> Value:
        return cuda.multiply_add_wide(token, self._bytes, self._first[0])


_Locate = Callable[[Value], Callable[[Value], Value]]


class _Ring:
    """A stage has a tile of each of two matrices. A warp copies four tokens a turn.

    A load returns only after the copies that were started before it. So the table is read ahead of
    the copies, or the next fence would wait for those too.
    """

    def __init__(
        self, visit: Visit, stages: Region, matrices: list[Matrix], ahead: int, policy: Value | None
    ) -> None:
        c, rows = visit.c, visit.rows
        self.c, self.rows, self.visit, self.stages = c, rows, visit, stages
        self._l2_policy, turns = policy, c.tile_cols * 4 // c.tile_rows
        self.span = max(1, min(turns, c.run // 4))  # So many turns in a row stay inside one run.
        self.first_token = let(rows.thread // 32 * (4 * turns) + rows.lane // 8)
        # The runs of the first steps. Later, some of these hold those of the steps to be copied.
        self.runs = [allocate("int32", turns // self.span) for _ in range(ahead)]
        for step, runs in enumerate(self.runs):
            self._look_up(runs, step)
        self.sources = [_Source(rows, matrix, visit.length) for matrix in matrices]
        # Only a masked step can have a run that reaches past the last token.
        whole_steps = minimum(visit.whole_steps, visit.steps)
        inside = select(visit.length % c.run == 0, visit.steps, whole_steps)
        is_contiguous = (matrices[0].stride == c.head_dim) & (matrices[1].stride == c.head_dim)
        self.adjacent_steps = once(select(is_contiguous, inside, 0))
        # Its addresses in the first tile, for even and odd turns. All others are a constant away.
        self.targets = allocate("int32", 2)
        for turn in unroll(2):
            place = self.tile(0, 0).place(self.first_token + turn * 4, rows.lane % 8)
            self.targets[turn] = (stages.origin + place) * 16
        cuda.pin(self.targets)

    def tile(self, stage: Int, which: int) -> SwizzledTile:
        size = self.c.tile_size
        return SwizzledTile(self.stages + stage * (2 * size) + which * size, self.c.tile_cols)

    def _place(self, u: Value) -> Value:
        """Of this thread's first token in its span u, within a step."""
        return self.first_token + u * (4 * self.span)

    def _look_up(self, runs: Buffer, step: Int) -> None:
        visit, run = self.visit, self.c.run
        for u in unroll(len(runs)):
            first = wide(visit.start + self._place(u) // run)
            runs[u] = visit.a.keys[first + wide(let(step * (self.c.tile_cols // run)))]

    def _gather(self, locate: _Locate, runs: Buffer, tile: SwizzledTile) -> None:
        c, rows = self.c, self.rows
        for u in unroll(len(runs)):
            row_at = locate(let(runs[u] + self._place(u) % c.run))
            for v in unroll(self.span):
                row, turn = row_at(4 * v), u * self.span + v
                for panel in unroll(c.panels):
                    offset = tile.region.start + panel * (c.tile_cols * 8) + turn // 2 * 64
                    target = (self.targets[turn % 2] + offset * 16).to("uint32")
                    source = row + wide((rows.piece_of(panel) - rows.piece_of(0)) * 16)
                    rows.copy_piece(target, source.as_address(), panel, self._l2_policy)


class ForwardRing(_Ring):
    """A stage has the values of one step, and the keys of the next."""

    def __init__(self, visit: Visit, stages: Region, k: Matrix, v: Matrix, policy: Value) -> None:
        super().__init__(visit, stages, [k, v], visit.c.stages + 1, policy)
        self.K, self.V = self.sources

    def values(self, stage: Int) -> SwizzledTile:
        return self.tile(stage, 0)

    def keys(self, stage: Int) -> SwizzledTile:
        return self.tile(stage, 1)

    def start(self) -> None:
        """The first keys go to the last stage, and the other stages fill."""
        steps, last = self.visit.steps, self.c.stages - 1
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
        with otherwise(), when(coming < self.visit.steps):
            self._gather(self.V.anywhere, value_runs, values)
            with when(coming + 1 < self.visit.steps):
                self._gather(self.K.anywhere, key_runs, keys)
        commit_copies()
        for u in unroll(len(ahead)):
            value_runs[u] = key_runs[u]
            key_runs[u] = ahead[u]


class GradientRing(_Ring):
    """A stage has both matrices for one step, and the statistics of Q and dO with those."""

    def __init__(
        self, visit: Visit, stages: Region, matrices: list[Matrix], of: Matrix | None, room: Region
    ) -> None:
        """The statistics of the matrix `of` go to `room`, which lies in the stages' memory."""
        super().__init__(visit, stages, matrices, visit.c.stages, None)
        self._statistics, self._room = of, room

    def start(self) -> None:
        for stage in range(self.c.stages - 1):
            with when(stage < self.visit.steps):
                self._load(self.runs[stage], stage, are_adjacent=False)
            commit_copies()

    def load_next(self, step: Value, stage: Value) -> None:
        """Into the stage that the step before this one has left."""
        runs, ahead, coming = self.runs[0], self.runs[-1], step + self.c.stages - 1
        for u in unroll(len(runs)):
            runs[u] = ahead[u]
        self._look_up(ahead, coming + 1)
        with when(coming < self.adjacent_steps):
            self._load(runs, stage, are_adjacent=True)
        with otherwise(), when(coming < self.visit.steps):
            self._load(runs, stage, are_adjacent=False)
        commit_copies()

    def statistics(self, stage: Value, which: int, square: Value) -> Callable[[Value], Value]:
        """The log-sum-exp or the delta for each of a thread's eight registers of a square."""
        words, quarter = allocate("uint32", 4), self.c.tile_cols // 4
        piece = (stage * 2 + which) * quarter + square * 4 + self.rows.lane % 4
        words.view("uint32x4", 1)[0] = self._room[piece]
        return lambda register: words[register // 4 * 2 + register % 2].bits_as("float32")

    def _load(self, runs: Buffer, stage: Int, are_adjacent: bool) -> None:
        for which, source in enumerate(self.sources):
            locate = source.adjacent if are_adjacent else source.anywhere
            self._gather(locate, runs, self.tile(stage, which))
        if self._statistics:
            self._load_statistics(self._statistics, runs, stage)

    def _load_statistics(self, of: Matrix, runs: Buffer, stage: Int) -> None:
        """Of a token's eight threads, one for each turn copies the log-sum-exp, and one delta."""
        turn, which = self.rows.lane % 4, self.rows.lane // 4 % 2
        for u in unroll(len(runs)):
            x = self._place(u) + turn * 4
            token = minimum(runs[u] + x % self.c.run, self.visit.length - 1)
            source = of.buffer.address(of.row(token) + wide(which))
            word = (
                x // 16 * 16 + x % 8 // 2 * 4 + x // 8 % 2 * 2 + x % 2
            )  # By the threads that read.
            word += (stage * 2 + which) * self.c.tile_cols
            with when(turn < self.span if self.span < 4 else True):
                target = (self._room.origin + self._room.start) * 16 + word * 4
                copy_word_async(target.to("uint32"), source)
