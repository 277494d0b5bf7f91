"""Plans the backward pass by key from the tables of the plan by query, whatever the mask's form."""

from collections.abc import Iterator

from orchestrator.kernels.attention.arguments import wide
from orchestrator.kernels.attention.tvm_plan_forms import Predicate, first_bits
from orchestrator.kernels.attention.tvm_plan_job import (
    BITMAPS,
    PARTIAL_BEFORE,
    RUN,
    SOME,
    WHOLE,
    WHOLE_BEFORE,
    WHOLE_RUN,
    PlanJob,
    RunBits,
    bit_span,
)
from orchestrator.kernels.common.ir import (
    Int,
    Value,
    Variable,
    let,
    load_if,
    otherwise,
    popcount,
    select,
    serial,
    unroll,
    when,
)


class TransposedPlan(Predicate):
    """The job's rows are keys, whose runs lie in one word of a bitmap. It visits queries."""

    threads = 256

    def __init__(self, job: PlanJob) -> None:
        super().__init__(job)
        assert job.source
        self._shape, self._height = job.source, min(RUN, job.source.rows)

    def classify(self, key: Value) -> tuple[Value, Value]:
        """Exactly, since a mask of whole blocks has no room for more than one masked step."""
        job, is_used, is_whole = self.job, Variable("int32", 0), Variable("int32", 1)
        low, high = let(job.top // RUN), let((job.bottom + (RUN - 1)) // RUN)
        runs = let(bit_span(low % 32, high - low // 32 * 32))
        for source, top in self._sources(key):
            some = let(self._word(source, SOME, low // 32) & runs)
            with when(some == 0):
                is_whole.set(0)
            with otherwise():
                are_whole = let((self._word(source, WHOLE, low // 32) & runs) == runs)
                is_used.set(is_used | are_whole.to("int32"))
                for run in serial(low, select(are_whole, low, high)):
                    wanted = let(bit_span(job.top - run * RUN, job.bottom - run * RUN) & WHOLE_RUN)
                    for _, bits in self._rows(source, top, run):
                        is_used.set(is_used | (bits & wanted))
                        is_whole.set(select((bits & wanted) == wanted, is_whole, 0))
        return let(is_used != 0), let(is_whole != 0)

    def bits_of(self, query: Value) -> RunBits:
        run, bit = let(query // RUN), let(query % RUN)

        def run_bits(key: Value) -> Value:
            found = Variable("int32", 0)
            for source, top in self._sources(key):
                for y, bits in self._rows(source, top, run):
                    found.set(found | ((bits >> bit & 1) << (top + y - key)))
            return let(found & first_bits(self.a.kv_len - key))

        return run_bits

    def _sources(self, first: Value) -> Iterator[tuple[Value, Value]]:
        """The jobs that have this run of queries, each with its first query of the run."""
        for part in unroll(RUN // self._height):
            top = let(first + part * self._height)
            with when(top < self.a.kv_len):
                yield self.job.source_job(top // self._shape.rows), top

    def _word(self, source: Value, bitmap: int, word: Int) -> Value:
        a = self.a
        return a.source[
            (wide(source) * BITMAPS + bitmap) * wide(a.source_words + 1) + wide(let(word))
        ]

    def _rows(self, source: Value, top: Value, run: Value) -> Iterator[tuple[Value, Value]]:
        """For each query from `top` on, the keys that it keeps of this run."""
        a, shape, word, bit = self.a, self._shape, let(run // 32), let(run % 32)
        assert a.ends
        whole = let(self._word(source, WHOLE, word))
        partial = let(self._word(source, SOME, word) ^ whole)
        # Its place among the runs of the masked steps.
        runs_a_step = shape.step // RUN
        first = self._word(source, WHOLE_BEFORE, a.source_words) % runs_a_step
        before = self._word(source, PARTIAL_BEFORE, word) + popcount(
            partial & bit_span(let(0), bit)
        )
        place = let(first + before)
        step = wide(source) * wide(a.source_masked_steps) + wide(place // runs_a_step)
        line = (step * shape.words + wide(place % runs_a_step // 2)) * shape.rows
        start, shift = let(line + wide(top % shape.rows)), let(place % runs_a_step % 2 * RUN)
        for y in unroll(self._height):
            bits = load_if((partial >> bit & 1) != 0, a.ends[start + wide(y)]) >> shift
            yield y, let(select((whole >> bit & 1) != 0, WHOLE_RUN, bits & WHOLE_RUN))
