"""What attention's kernels get at each call. planning/attention/tables.py describes the tables."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Value,
    let,
    load_if,
    minimum,
    once,
    otherwise,
    select,
    when,
)
from orchestrator.kernels.common.tvm_recipe import Parameters, Pointer, Scalar
from orchestrator.planning.attention.tables import HEAD, JOB_COLUMNS, SEQUENCE

TABLES = "jobs", "queries", "keys", "bits"
ROW_MAX, ROW_SUM = range(2)  # What the forward pass leaves for each row of `partial`.
_ABSENT: Any = None  # A build has no parameter that it doesn't need.


@dataclass(frozen=True)
class ScoreOptions:
    """What a build does with the scores, beside scaling them."""

    softcap: bool = False
    alibi: bool = False
    bias: str = ""  # Its dtype.
    sinks: bool = False

    @property
    def changes_scores(self) -> bool:
        return self.softcap or self.alibi or bool(self.bias)


class Place(NamedTuple):
    """The sequence of a job, and its first head."""

    sequence: Value
    head: Value
    kv_head: Value


class Matrix(NamedTuple):
    """The queries, keys or values of one head."""

    buffer: Buffer
    start: Value
    stride: Value

    def row(self, number: Value) -> Value:
        """Its first element."""
        return self.start + wide(number) * wide(self.stride)


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of both passes. Strides count elements. O and LSE have no gaps between their rows."""

    Q: Buffer
    K: Buffer
    V: Buffer
    O: Buffer = _ABSENT  # noqa: E741
    LSE: Buffer = _ABSENT
    jobs: Buffer
    queries: Buffer
    keys: Buffer
    bits: Buffer
    slots: Buffer
    partial: Buffer  # The results that are yet to be merged, as they would be if they were all.
    taken: Buffer  # It counts the blocks that were taken after the first `grid`.
    q_batch_stride: Value
    q_head_stride: Value
    q_stride: Value
    k_batch_stride: Value
    k_head_stride: Value
    k_stride: Value
    v_batch_stride: Value
    v_head_stride: Value
    v_stride: Value
    head_rows: Value  # So many rows of O lie between a query's for one head and for the next.
    query_rows: Value
    scale_log2: Value
    batch: Value
    heads: Value
    kv_heads: Value
    group: Value  # So many heads of queries share one of keys and values.
    q_len: Value
    kv_len: Value
    blocks: Value  # job_count x repeats x splits
    grid: Value  # So many thread blocks work through those.
    job_count: Value
    slot_count: Value  # Of one repeat. If there are none, `slots` isn't read.
    repeats: Value  # Each job runs for so many sequences and heads.
    head_repeats: Value  # Of these, so many in a row are of one sequence.
    pack: Value  # A job is for so many heads at once.
    grain_bits: Value  # 2^grain_bits rows share their bits of the mask.
    long_jobs: Value  # These come first, for all repeats.
    together: Value  # The other jobs follow for so many repeats at a time.
    # Dividing by a number that isn't a constant takes a GPU 30 instructions. See `inverse`.
    group_inverse: Value
    repeats_inverse: Value
    head_repeats_inverse: Value
    together_inverse: Value
    short_jobs_inverse: Value
    job_count_inverse: Value
    softcap_log2: Value = _ABSENT
    softcap_scale: Value = _ABSENT  # scale / softcap
    slopes: Buffer = _ABSENT
    slopes_batch_stride: Value = _ABSENT
    first_query: Value = _ABSENT  # Its position among the keys.
    bias: Buffer = _ABSENT
    bias_batch_stride: Value = _ABSENT
    bias_head_stride: Value = _ABSENT
    bias_query_stride: Value = _ABSENT
    bias_key_stride: Value = _ABSENT

    def field(self, job: Value, column: int) -> Value:
        return self.jobs[wide(job) * JOB_COLUMNS + column]

    def locate(self, job: Value, repeat: Value) -> Place:
        sequences, packs = divide_by(repeat, self.head_repeats, self.head_repeats_inverse)
        sequence = let(self.field(job, SEQUENCE) + sequences)
        head = let(self.field(job, HEAD) + packs * self.pack)
        return Place(sequence, head, divide_by(head, self.group, self.group_inverse)[0])

    def matrix(self, name: str, place: Place) -> Matrix:
        batch, head, row = (getattr(self, stride) for stride in strides_of(name))
        own = place.kv_head if name in ("K", "V") else place.head
        return Matrix(
            getattr(self, name), let(wide(place.sequence) * batch + wide(own) * head), row
        )

    @property
    def zero(self) -> Value:
        """One that the compiler can't see through."""
        return self.grain_bits >> 30

    @property
    def visited_len(self) -> Value:
        return self.kv_len

    def table_row(self, job: Value, member: Int) -> Value:
        """For one of the heads that share a key head."""
        return job

    def own_rows(self, place: Place, entry: Value) -> list[tuple[Buffer, Value]]:
        """The job's own operands, each with the first element of this entry's row."""
        raise NotImplementedError

    def slot(self, place: Value, repeat: Value) -> Value:
        """The row of `partial` for this place of the table `queries`, or -1."""
        slot = once(load_if(self.slot_count > 0, self.slots[place], -1))
        return once(select(slot < 0, -1, repeat * self.slot_count + slot))

    def output_row(self, sequence: Value, head: Value, query: Int) -> Value:
        return sequence * self.heads * self.q_len + head * self.head_rows + query * self.query_rows


@dataclass(frozen=True, kw_only=True)
class ForwardArguments(Arguments):
    """Those of the forward pass."""

    partial_statistics: Buffer
    sinks: Buffer = _ABSENT
    has_lse: Value  # Otherwise LSE isn't written.
    pack_bits: Value
    splits: Value  # So many thread blocks share a job's steps.
    splits_inverse: Value
    l2_policy: Value  # For keys and values.

    def unpacked(self, entry: Value) -> tuple[Value, Value]:
        """The query of an entry of `queries`, and its head among those of its job."""
        return entry >> self.pack_bits, entry & ((1 << self.pack_bits) - 1)

    def q_start(self, q: Matrix, entry: Value) -> Value:
        query, head = self.unpacked(entry)
        return q.row(query) + wide(head) * self.q_head_stride

    def own_rows(self, place: Place, entry: Value) -> list[tuple[Buffer, Value]]:
        return [(self.Q, self.q_start(self.matrix("Q", place), entry))]

    def sink(self, head: Value, slot: Value) -> Value:
        """A row that has a slot gets its sink when it is merged."""
        return select(slot < 0, self.sinks[head], -math.inf)

    def store_statistics(
        self, row: Value, slot: Value, row_max: Value, row_sum: Value, lse: Callable[[], Value]
    ) -> None:
        row_max = let(row_max)
        with when(slot >= 0):
            self.partial_statistics[wide(slot) * 2 + ROW_MAX] = row_max
            self.partial_statistics[wide(slot) * 2 + ROW_SUM] = row_sum
        with otherwise(), when(self.has_lse != 0):
            self.LSE[wide(row)] = lse()

    def o_row(self, place: Place, entry: Value) -> Value:
        query, head = self.unpacked(entry)
        return self.output_row(place.sequence, place.head + head, query)


@dataclass(frozen=True, kw_only=True)
class GradientArguments(Arguments):
    """Those of the backward pass, which runs its kernel by query for dQ, and then by key.

    By key, the tables are those of the transposed mask: `queries` has keys, and `keys` has queries.
    """

    dO: Buffer
    do_batch_stride: Value
    do_head_stride: Value
    do_stride: Value
    # For each row of O, the log-sum-exp to base 2, and delta = dO · O - dLSE. The run by query
    # writes them.
    statistics: Buffer
    scale: Value
    dQ: Buffer = _ABSENT  # It lies as O does.
    dLSE: Buffer = _ABSENT
    has_dlse: Value = _ABSENT
    dK: Buffer = _ABSENT
    dV: Buffer = _ABSENT
    partial_dv: Buffer = _ABSENT  # `partial` then has dK's.
    kv_head_rows: Value = _ABSENT  # Of dK and dV, as `head_rows` is of O.
    key_rows: Value = _ABSENT
    members: Value = _ABSENT  # A job has so many rows of the tables: 1, or one for each head.

    @property
    def by_key(self) -> bool:
        return self.dK is not None

    @property
    def visited_len(self) -> Value:
        return self.q_len if self.by_key else self.kv_len

    @property
    def results(self) -> list[tuple[Buffer, Buffer]]:
        """Each gradient, and where its rows go that have slots."""
        by_key = [(self.dK, self.partial), (self.dV, self.partial_dv)]
        return by_key if self.by_key else [(self.dQ, self.partial)]

    def own(self, place: Place) -> list[Matrix]:
        """A job's rows of these, times the `visited` ones, give the scores and dP."""
        return [self.matrix(name, place) for name in (("K", "V") if self.by_key else ("Q", "dO"))]

    def own_rows(self, place: Place, entry: Value) -> list[tuple[Buffer, Value]]:
        return [(matrix.buffer, matrix.row(entry)) for matrix in self.own(place)]

    def visited(self, place: Place) -> list[Matrix]:
        return [self.matrix(name, place) for name in (("Q", "dO") if self.by_key else ("K", "V"))]

    def table_row(self, job: Value, member: Int) -> Value:
        return let(job * self.members + minimum(member, self.members - 1)) if self.by_key else job

    def gradient_row(self, place: Place, entry: Value) -> Value:
        if not self.by_key:
            return self.output_row(place.sequence, place.head, entry)
        first = place.sequence * self.kv_heads * self.kv_len
        return first + place.kv_head * self.kv_head_rows + entry * self.key_rows


@dataclass(frozen=True, kw_only=True)
class CombineArguments:
    """Those of the kernel that merges results. The others describe the target as they do O."""

    target: Buffer
    partial: Buffer
    partial_statistics: Buffer = _ABSENT  # Gradients have none.
    LSE: Buffer = _ABSENT
    sinks: Buffer = _ABSENT
    merges: Buffer = _ABSENT  # Without it, each row of the target has `splits` of `partial`.
    blocks: Value
    merged_rows: Value
    merge_count: Value = _ABSENT
    slot_count: Value
    splits: Value
    has_lse: Value
    scale_log2: Value
    heads: Value
    length: Value
    head_rows: Value
    query_rows: Value
    head_repeats: Value
    pack: Value
    pack_bits: Value
    group: Value  # So many of the tables' heads have one of the target.


def strides_of(name: str) -> list[str]:
    """The scalars that have the strides of Q, K, V or dO."""
    return [f"{name.lower()}{axis}_stride" for axis in ("_batch", "_head", "")]


def wide(value: Value) -> Value:
    """An int32 that isn't negative, as an int64. A product of two then takes one instruction."""
    return value.to("uint32").to("int64")


def inverse(divisor: int) -> int:
    """A shift above a factor of 32 bits, which together divide any number under 2^31 exactly."""
    shift = (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << 31 + shift) // divisor)


def divide_by(number: Value, divisor: Value, inverse: Value) -> tuple[Value, Value]:
    """The quotient and the rest."""
    product = (number.to("uint32") * 2).to("uint64") * inverse.to("uint32").to("uint64")
    quotient = once(((product >> 32).to("uint32") >> (inverse >> 32).to("uint32")).to("int32"))
    return quotient, once(number - quotient * divisor)


def forward_parameters(dtype: str, options: ScoreOptions) -> Parameters:
    return _parameters(ForwardArguments, dtype, options, ())


def gradient_parameters(dtype: str, options: ScoreOptions, by_key: bool) -> Parameters:
    of_queries = "O", "LSE", "dQ", "dLSE", "has_dlse"
    of_keys = "dK", "dV", "partial_dv", "kv_head_rows", "key_rows", "members"
    return _parameters(GradientArguments, dtype, options, of_queries if by_key else of_keys)


def combine_parameters(
    dtype: str, options: ScoreOptions, is_forward: bool, by_table: bool
) -> Parameters:
    of_forward = () if is_forward else ("partial_statistics", "LSE", "sinks")
    of_table = () if by_table else ("merge_", "merges")
    return _parameters(CombineArguments, dtype, options, of_forward + of_table)


def sink_parameters() -> Parameters:
    """Of the kernel that sums up the sinks' gradient."""
    scalars = "blocks", "batch", "q_len", "head_rows", "query_rows"
    buffers = dict.fromkeys(("sinks", "statistics", "dsinks"), Pointer("float32"))
    return {**buffers, **dict.fromkeys(scalars, Scalar("int32"))}


def _parameters(
    kind: type, dtype: str, options: ScoreOptions, absent: tuple[str, ...]
) -> Parameters:
    """`absent` has the beginnings of the names that are left out."""
    of_options = {"softcap": options.softcap, "bias": options.bias, "sinks": options.sinks}
    of_options |= {"slopes": options.alibi, "first_query": options.alibi}
    absent += tuple(name for name, is_on in of_options.items() if not is_on)
    elements = dict.fromkeys(("Q", "K", "V", "O", "dO", "dQ", "dK", "dV"), dtype)
    elements |= dict.fromkeys(("target", "partial", "partial_dv"), dtype)
    elements |= dict.fromkeys((*TABLES, "slots", "merges", "taken"), "int32")
    elements["bias"] = options.bias

    def scalar(name: str) -> Scalar:
        if name.startswith(("scale", "softcap")):
            return Scalar("float32")
        is_wide = name.endswith(("batch_stride", "head_stride", "inverse", "policy"))
        return Scalar("int64" if is_wide or name.startswith("bias") else "int32")

    return {
        f.name: Pointer(elements.get(f.name, "float32")) if f.type is Buffer else scalar(f.name)
        for f in fields(kind)
        if not f.name.startswith(absent)
    }
