"""One job as it is planned on the device: its bitmaps of runs, and its part of the tables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from orchestrator.kernels.attention.arguments import wide
from orchestrator.kernels.common import cuda
from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    Variable,
    constant,
    divide,
    let,
    load_if,
    maximum,
    minimum,
    otherwise,
    popcount,
    select,
    serial,
    when,
)
from orchestrator.planning.attention.tables import JOB_COLUMNS, LONGEST_RUN, JobShape

RUN = LONGEST_RUN
WHOLE_RUN = 2**RUN - 1
# A job's rows of `runs`: three bitmaps of the runs, and for each word the set bits before it. MIXED
# is for the mask's form to use.
SOME, WHOLE, MIXED, WHOLE_BEFORE, PARTIAL_BEFORE = range(5)
BITMAPS = 5

RunBits = Callable[[Value], Value]  # One query's bits, from the first key of a run.


@dataclass(frozen=True, kw_only=True)
class PlanArguments:
    """planning/forms.py says what `source` and `ends` hold."""

    source: Buffer
    ends: Buffer | None = None
    jobs: Buffer
    queries: Buffer
    keys: Buffer
    bits: Buffer
    runs: Buffer
    source_batch: Value  # The strides.
    source_head: Value
    source_row: Value
    source_item: Value
    ends_batch: Value
    ends_head: Value
    ends_row: Value
    ends_item: Value
    blocks: Value
    tiles: Value  # The jobs of one layout.
    mask_heads: Value
    q_len: Value
    kv_len: Value
    pack: Value
    pack_bits: Value
    words: Value  # Of a bitmap.
    most_steps: Value
    most_masked_steps: Value
    items: Value
    block_rows: Value
    block_columns: Value
    ahead: Value  # A query sees its document up to so many tokens after itself.
    members: Value  # So many layouts in a row have their jobs of the same rows side by side.
    # Of the plan that is transposed. `source` has its `runs`, and `ends` its `bits`.
    source_tiles: Value
    source_words: Value
    source_masked_steps: Value


@dataclass(frozen=True, eq=False)
class Team:
    """The threads that plan one job. A CPU has one."""

    thread: Value | None = None
    size: int = 1

    def share(self, count: Int) -> Iterator[Value]:
        """Each index, in one of the threads."""
        if self.thread is None:
            yield from serial(count)
            return
        for turn in serial((count + (self.size - 1) - self.thread) // self.size):
            yield let(turn * self.size + self.thread)

    @property
    def lanes(self) -> int:
        """Of a warp."""
        return min(self.size, 32)

    def extremes(self, count: Value, value_at: Callable[[Value], Value]) -> tuple[Value, Value]:
        """The least and the greatest of so many values. All threads call it, and all get both."""
        first, lane = let(value_at(let(0))), 0 if self.thread is None else self.thread % self.lanes
        low, high = Variable(first.dtype, first), Variable(first.dtype, first)
        for turn in serial((count + (self.lanes - 1)) // self.lanes):
            own = let(value_at(minimum(turn * self.lanes + lane, count - 1)))
            low.set(minimum(low, own))
            high.set(maximum(high, own))
        cuda.across_lanes(low, minimum, self.lanes)
        cuda.across_lanes(high, maximum, self.lanes)
        return let(low), let(high)

    def sums_up_to(self, lane: Value, value: Value) -> tuple[Value, Value]:
        """Over the lanes up to this one, and over all."""
        total = Variable("int32", value)
        for distance in (2**bit for bit in range(self.lanes.bit_length() - 1)):
            earlier = cuda.from_lane(total, maximum(lane - distance, 0))
            total.set(total + select(lane >= distance, earlier, 0))
        return let(total), cuda.from_lane(total, 31) if self.lanes > 1 else let(total)

    def sync(self) -> None:
        if self.thread is not None:
            cuda.sync_block()

    def set_bits(self, words: Buffer, index: Value, bits: Value) -> None:
        if self.thread is None:
            words[index] |= bits
        else:
            cuda.atomic_or(words, index, bits)


def bit_span(low: Value, high: Value) -> Value:
    """A word with the bits from `low` to before `high`, as far as it has them."""
    one = constant(1, "int64")
    below_low, below_high = ((one << wide(clamp(x, 32))) - 1 for x in (low, high))
    return (below_high ^ (below_high & below_low)).to("int32")


def clamp(value: Value, most: Int) -> Value:
    return maximum(0, minimum(value, most))


def each_bit(word: Value) -> Iterator[Value]:
    """The numbers of its set bits, from the lowest."""
    rest = Variable("uint32", word.bits_as("uint32"))
    for _ in serial(let(popcount(word))):
        lower = let(rest - 1)
        bit = let(popcount(lower ^ (lower & rest)))
        rest.set(rest & lower)
        yield bit


class PlanJob:
    """Its queries are those from `top` to before `bottom`. Row y has query top + y // pack."""

    def __init__(
        self, a: PlanArguments, shape: JobShape, index: Value, team: Team, source: JobShape | None
    ) -> None:
        """With the shape of a `source`, it transposes that plan, and its queries are keys."""
        self.a, self.shape, self.index, self.team, self.source = a, shape, index, team, source
        self.runs_a_step = shape.step // RUN
        block, member = divide(index, a.members) if source else (index, 0)
        layout, turn = divide(block, a.tiles)
        self.layout = let(layout * a.members + member) if source else layout
        self.sequence, self.head = divide(self.layout, a.mask_heads)
        # Late queries mostly have more keys, and early keys more queries. A GPU takes those first.
        # A CPU's threads, which get equal shares of the jobs, take early and late ones in turn.
        tile = turn if source else a.tiles - 1 - turn
        if team.thread is None:
            tile = select(turn % 2 == 0, turn // 2, a.tiles - 1 - turn // 2)
        height = divide(shape.rows, a.pack)[0]
        self.top = let(tile * height)
        self.bottom = let(minimum(self.top + height, a.q_len))
        self.rows = let((self.bottom - self.top) * a.pack)
        self.first_key = let(index * a.most_steps * self.runs_a_step)
        self.first_bits = let(index * a.most_masked_steps)

    def source_job(self, tile: Value) -> Value:
        """The job of the source's plan that has this tile of queries, in this job's layout."""
        tiles = self.a.source_tiles
        turn = tiles - 1 - tile
        if self.team.thread is None:
            turn = select(tile < (tiles + 1) // 2, 2 * tile, 2 * turn + 1)
        return let(self.layout * tiles + turn)

    def query(self, row: Value) -> Value:
        return self.top + divide(row, self.a.pack)[0]

    def at(self, bitmap: int, word: Int) -> Value:
        return (wide(self.index) * BITMAPS + bitmap) * wide(self.a.words + 1) + wide(let(word))

    def partial_runs(self, word: Value) -> Value:
        return self.a.runs[self.at(SOME, word)] ^ self.a.runs[self.at(WHOLE, word)]

    def mark(self, bitmap: int, low: Value, high: Value) -> None:
        """The runs from `low` to before `high`. A whole run must be marked as SOME too."""
        with when(low < high):
            for word in serial(low // 32, (high + 31) // 32):
                marks = bit_span(low - word * 32, high - word * 32)
                self.team.set_bits(self.a.runs, self.at(bitmap, word), marks)

    def mark_run(self, bitmap: int, run: Value) -> None:
        bit = constant(1, "int32") << run % 32
        self.team.set_bits(self.a.runs, self.at(bitmap, run // 32), bit)

    def is_marked(self, bitmap: int, run: Value) -> Value:
        return (self.a.runs[self.at(bitmap, run // 32)] >> run % 32 & 1) == 1

    def start(self) -> None:
        a = self.a
        for word in self.team.share(a.words):
            for bitmap in (SOME, WHOLE, MIXED):
                a.runs[self.at(bitmap, word)] = 0
        for row in self.team.share(self.shape.rows):
            query, head = divide(row, a.pack)
            entry = select(row < self.rows, ((self.top + query) << a.pack_bits) + head, -1)
            a.queries[wide(self.index) * self.shape.rows + wide(row)] = entry
        self.team.sync()

    def list_runs(self) -> None:
        a, team = self.a, self.team
        team.sync()
        for lane in team.share(team.lanes):
            self._count_runs(lane)
        team.sync()
        self.whole = let(a.runs[self.at(WHOLE_BEFORE, a.words)])
        self.listed = let(self.whole + a.runs[self.at(PARTIAL_BEFORE, a.words)])
        self.whole_steps = let(self.whole // self.runs_a_step)
        self.steps = let((self.listed + self.runs_a_step - 1) // self.runs_a_step)
        for _ in team.share(1):
            steps = self.whole_steps, self.steps, self.first_bits
            for column, value in enumerate((self.sequence, self.head, self.first_key, *steps)):
                a.jobs[wide(self.index) * JOB_COLUMNS + column] = value
        for word in team.share(a.words):
            self._list(word, let(a.runs[self.at(WHOLE, word)]), WHOLE_BEFORE, 0)
            self._list(word, let(self.partial_runs(word)), PARTIAL_BEFORE, self.whole)
        team.sync()
        for spare in team.share(self.steps * self.runs_a_step - self.listed):
            a.keys[self.first_key + self.listed + spare] = a.keys[self.first_key]

    def fill_bits(self, bits_of: Callable[[Value], RunBits] | None = None) -> None:
        """`bits_of` gets a query. A thread stays with its row, and so asks about it once."""
        a, rows, words = self.a, self.shape.rows, self.shape.words
        ways = max(1, self.team.size // rows)  # The threads of a row.
        count = let((self.steps - self.whole_steps) * words)
        for cell in self.team.share(select(count > 0, ways * rows, 0)):
            row, way = let(cell % rows), let(cell // rows)
            run_bits = bits_of and bits_of(let(self.query(minimum(row, self.rows - 1))))
            listed = let(select(row < self.rows, self.listed, 0))
            for turn in serial((count + (ways - 1) - way) // ways):
                at, word = let(turn * ways + way), Variable("int32", 0)
                first = let((self.whole_steps + at // words) * self.runs_a_step + at % words * 2)
                for half in range(min(2, self.runs_a_step)):
                    with when(first + half < self.whole):
                        word.set(word | (WHOLE_RUN, ~WHOLE_RUN)[half])
                    if run_bits:
                        with otherwise(), when(first + half < listed):
                            bits = run_bits(let(a.keys[self.first_key + first + half]))
                            word.set(word | (bits << RUN * half))
                a.bits[(wide(self.first_bits) * words + wide(at)) * rows + wide(row)] = word

    def add_bits(self, row: Value, place: Value, bits: Value) -> None:
        """For the run at this place of the visit."""
        step, within = place // self.runs_a_step, place % self.runs_a_step
        word = wide(self.first_bits + step - self.whole_steps) * self.shape.words + wide(
            within // 2
        )
        self.team.set_bits(
            self.a.bits, word * self.shape.rows + wide(row), bits << within % 2 * RUN
        )

    def _count_runs(self, lane: Value) -> None:
        """The word after the last gets the totals."""
        a, lanes = self.a, self.team.lanes
        totals = {WHOLE_BEFORE: Variable("int32", 0), PARTIAL_BEFORE: Variable("int32", 0)}
        for turn in serial(a.words // lanes + 1):
            word = let(turn * lanes + lane)
            whole = let(popcount(load_if(word < a.words, a.runs[self.at(WHOLE, word)])))
            partial = let(popcount(load_if(word < a.words, self.partial_runs(word))))
            for (row, total), own in zip(totals.items(), (whole, partial), strict=True):
                so_far, of_all = self.team.sums_up_to(lane, own)
                with when(word <= a.words):
                    a.runs[self.at(row, word)] = total + so_far - own
                total.set(total + of_all)

    def _list(self, word: Value, marks: Value, before: int, first: Int) -> None:
        place = Variable("int32", self.first_key + first + self.a.runs[self.at(before, word)])
        for bit in each_bit(marks):
            self.a.keys[place] = (word * 32 + bit) * RUN
            place.set(place + 1)
