"""How each form of mask marks a job's runs of keys, and gives the bits of its masked steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from orchestrator.kernels.attention.arguments import wide
from orchestrator.kernels.attention.tvm_plan_job import (
    MIXED,
    PARTIAL_BEFORE,
    RUN,
    SOME,
    WHOLE,
    WHOLE_RUN,
    PlanJob,
    RunBits,
    bit_span,
    clamp,
    each_bit,
)
from orchestrator.kernels.common.ir import (
    Value,
    Variable,
    constant,
    divide,
    let,
    maximum,
    minimum,
    popcount,
    select,
    serial,
    unroll,
    when,
)


class PlanForm(ABC):
    """One job's view of the mask."""

    threads: int  # Of a GPU's thread block.

    def __init__(self, job: PlanJob) -> None:
        self.job, self.a = job, job.a
        self._origin = let(
            wide(job.sequence) * job.a.source_batch + wide(job.head) * job.a.source_head
        )

    def source(self, row: Value, item: Value) -> Value:
        a = self.a
        return a.source[self._origin + wide(row) * a.source_row + wide(item) * a.source_item]

    @abstractmethod
    def mark_runs(self) -> None: ...

    @abstractmethod
    def write_bits(self) -> None: ...


class _Intervals(PlanForm):
    """Each `block_rows` queries have a list of intervals, which may be empty or overlap."""

    @abstractmethod
    def unclamped(self, row: Value, item: Value) -> tuple[Value, Value]: ...

    def interval(self, row: Value, item: Value) -> tuple[Value, Value]:
        start, end = self.unclamped(row, item)
        kv_len = wide(self.a.kv_len)
        return let(clamp(start, kv_len).to("int32")), let(clamp(end, kv_len).to("int32"))

    def mark_runs(self) -> None:
        job, a = self.job, self.a
        first = divide(job.top, a.block_rows)[0]
        lists = let(divide(job.bottom - 1, a.block_rows)[0] - first + 1)
        for index in job.team.share(lists * a.items):
            row, item = divide(index, a.items)
            start, end = self.interval(first + row, item)
            with when(start < end):
                job.mark(SOME, start // RUN, (end + RUN - 1) // RUN)
        for item in job.team.share(a.items):
            low, high = Variable("int32", 0), Variable("int32", a.kv_len)
            for row in serial(lists):
                start, end = self.interval(first + row, item)
                low.set(maximum(low, start))
                high.set(minimum(high, end))
            job.mark(WHOLE, let((low + RUN - 1) // RUN), let(high // RUN))

    def write_bits(self) -> None:
        """Each interval adds its own, so the work doesn't grow with the lists' length squared."""
        job, a = self.job, self.a
        job.fill_bits()
        job.team.sync()
        for index in job.team.share(select(job.listed > job.whole, job.rows * a.items, 0)):
            item, row = divide(index, job.rows)
            start, end = self.interval(divide(job.query(row), a.block_rows)[0], item)
            low, high = let(start // RUN), let((end + RUN - 1) // RUN)
            with when(start < end):
                for word in serial(low // 32, (high + 31) // 32):
                    partial = let(job.partial_runs(word))
                    before = let(job.whole + a.runs[job.at(PARTIAL_BEFORE, word)])
                    for bit in each_bit(let(partial & bit_span(low - word * 32, high - word * 32))):
                        key = let((word * 32 + bit) * RUN)
                        place = let(before + popcount(partial & bit_span(let(0), bit)))
                        job.add_bits(row, place, bit_span(start - key, end - key) & WHOLE_RUN)


class _Ranges(_Intervals):
    threads = 256

    def unclamped(self, row: Value, item: Value) -> tuple[Value, Value]:
        a, job = self.a, self.job
        assert a.ends
        origin = wide(job.sequence) * a.ends_batch + wide(job.head) * a.ends_head
        end = a.ends[origin + wide(row) * a.ends_row + wide(item) * a.ends_item]
        return self.source(row, item), end


class _Blocks(_Intervals):
    threads = 64

    def unclamped(self, row: Value, item: Value) -> tuple[Value, Value]:
        side = wide(self.a.block_columns)
        block = let(maximum(-1, minimum(self.source(row, item), wide(self.a.kv_len))))
        return block * side, (block + 1) * side


class Predicate(PlanForm):
    """It is asked about each run of keys."""

    threads = 1024

    @abstractmethod
    def classify(self, key: Value) -> tuple[Value, Value]:
        """Whether any query may keep a key of the run, and whether all keep all of them."""

    @abstractmethod
    def bits_of(self, query: Value) -> RunBits: ...

    def in_run(self, key: Value, offset: Value) -> Value:
        return minimum(key + offset, self.a.kv_len - 1)

    def mark_runs(self) -> None:
        job, a = self.job, self.a
        for run in job.team.share((a.kv_len + RUN - 1) // RUN):
            is_used, is_whole = self.classify(let(run * RUN))
            with when(is_used):
                job.mark_run(SOME, run)
                with when(is_whole & (run * RUN + RUN <= a.kv_len)):
                    job.mark_run(WHOLE, run)

    def ask_each(self, key: Value, keeps: Callable[[Value], Value]) -> Value:
        """A run's bits. Past the last key, they may be anything."""
        bits = Variable("int32", 0)
        for offset in unroll(RUN):
            bits.set(bits | (keeps(self.in_run(key, offset)).to("int32") << offset))
        return let(bits)

    def write_bits(self) -> None:
        self.job.fill_bits(self.bits_of)


def first_bits(count: Value) -> Value:
    """Of a run."""
    return (constant(1, "int32") << clamp(count, RUN)) - 1


class _Documents(Predicate):
    def __init__(self, job: PlanJob) -> None:
        super().__init__(job)
        self._shift = let(self.a.kv_len - self.a.q_len)
        self._first, self._end = let(job.top + self._shift), let(job.bottom + self._shift)
        self._low, self._high = job.team.extremes(
            let(job.bottom - job.top), lambda row: self._id(self._first + row)
        )

    def _id(self, token: Value) -> Value:
        return self.source(constant(0, "int32"), token)

    def classify(self, key: Value) -> tuple[Value, Value]:
        low, high = Variable("int64", self._id(key)), Variable("int64", self._id(key))
        for offset in unroll(1, RUN):
            own = let(self._id(self.in_run(key, offset)))
            low.set(minimum(low, own))
            high.set(maximum(high, own))
        is_near = (low <= self._high) & (high >= self._low) & (key - self.a.ahead < self._end)
        is_used = Variable("int32", is_near.to("int32"))
        # Documents may come in any order, so ids between the queries' needn't be any query's.
        with when((is_used > 0) & (self._low < low) & (high < self._high)):
            is_used.set(0)
            for token in serial(self._first, self._end):
                is_used.set(
                    is_used | ((low <= self._id(token)) & (self._id(token) <= high)).to("int32")
                )
        with when((is_used > 0) & (low < high)):
            self.job.mark_run(MIXED, key // RUN)
        is_one = (low == high) & (self._low == self._high)
        return let(is_used > 0), let(is_one & (key + (RUN - 1) - self.a.ahead <= self._first))

    def bits_of(self, query: Value) -> RunBits:
        """Most runs are of one document, and take one comparison."""
        token = let(query + self._shift)
        own = let(self._id(token))
        end = let(token + 1 + minimum(self.a.ahead, self.a.kv_len - 1 - token))

        def run_bits(key: Value) -> Value:
            bits = Variable("int32", select(self._id(key) == own, WHOLE_RUN, 0))
            with when(self.job.is_marked(MIXED, key // RUN)):
                bits.set(self.ask_each(key, lambda each: self._id(each) == own))
            return let(bits & first_bits(end - key))

        return run_bits


class _Array(Predicate):
    def classify(self, key: Value) -> tuple[Value, Value]:
        job, count = self.job, Variable("int32", 0)
        rows = let(select(self.a.source_row == 0, 1, job.bottom - job.top))
        for row in serial(rows):
            for offset in unroll(RUN):
                count.set(count + self.keeps(job.top + row, self.in_run(key, offset)).to("int32"))
        return let(count > 0), let(count == rows * RUN)

    def keeps(self, query: Value, key: Value) -> Value:
        return self.source(query, key) != 0

    def bits_of(self, query: Value) -> RunBits:
        def run_bits(key: Value) -> Value:
            bits = self.ask_each(key, lambda each: self.keeps(query, each))
            return let(bits & first_bits(self.a.kv_len - key))

        return run_bits


FORMS: dict[str, type[PlanForm]] = {
    "ranges": _Ranges,
    "blocks": _Blocks,
    "documents": _Documents,
    "array": _Array,
}
