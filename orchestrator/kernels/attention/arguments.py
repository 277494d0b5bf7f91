"""What attention's kernels get at each call. planning/attention.py describes their tables."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from orchestrator.kernels.common.ir import Buffer, Value, let, once
from orchestrator.kernels.common.tvm_recipe import Parameters, Pointer, Scalar
from orchestrator.planning.attention import HEAD, JOB_COLUMNS, SEQUENCE

TABLES = "jobs", "queries", "keys", "bits"
# Where the keys are split, each part leaves a row's unscaled outputs, and after them these.
ROW_MAX, ROW_SUM, STATISTICS = 0, 1, 4


@dataclass(frozen=True)
class Arguments:
    """Strides count elements, and O is contiguous."""

    Q: Buffer
    K: Buffer
    V: Buffer
    O: Buffer  # noqa: E741
    partial: Buffer  # (sequences, heads, queries, splits, head_dim + STATISTICS)
    jobs: Buffer
    queries: Buffer
    keys: Buffer
    bits: Buffer
    q_batch_stride: Value
    q_head_stride: Value
    q_stride: Value
    k_batch_stride: Value
    k_head_stride: Value
    k_stride: Value
    v_batch_stride: Value
    v_head_stride: Value
    v_stride: Value
    scale_log2: Value
    heads: Value
    group: Value  # So many heads of queries share one of keys and values.
    q_len: Value
    kv_len: Value
    blocks: Value  # job_count x repeats x splits
    job_count: Value
    repeats: Value  # Each job runs for so many sequences and heads.
    head_repeats: Value  # Of these, so many in a row are of one sequence.
    pack: Value  # A job's rows are of so many heads.
    pack_bits: Value
    grain_bits: Value  # 2^grain_bits rows share their bits of the mask.
    splits: Value  # So many thread blocks share a job's steps.
    long_jobs: Value  # These come first, for all repeats.
    together: Value  # The other jobs follow for so many repeats at a time.
    l2_policy: Value  # For keys and values.
    # Dividing by a number that isn't a constant takes a GPU 30 instructions. See `inverse`.
    group_inverse: Value
    repeats_inverse: Value
    head_repeats_inverse: Value
    together_inverse: Value
    short_jobs_inverse: Value
    job_count_inverse: Value
    splits_inverse: Value

    def field(self, job: Value, column: int) -> Value:
        return self.jobs[wide(job) * JOB_COLUMNS + column]

    def locate(self, job: Value, repeat: Value) -> "Origins":
        sequences, packs = divide_by(repeat, self.head_repeats, self.head_repeats_inverse)
        sequence = let(self.field(job, SEQUENCE) + sequences)
        head = let(self.field(job, HEAD) + packs * self.pack)
        kv_head = divide_by(head, self.group, self.group_inverse)[0]
        return Origins(
            let(wide(sequence) * self.q_batch_stride + wide(head) * self.q_head_stride),
            let(wide(sequence) * self.k_batch_stride + wide(kv_head) * self.k_head_stride),
            let(wide(sequence) * self.v_batch_stride + wide(kv_head) * self.v_head_stride),
            let((sequence * self.heads + head) * self.q_len),
        )

    def q_offset(self, entry: Value) -> Value:
        """Of an entry of `queries`, from its job's origin."""
        query, head = self._unpacked(entry)
        return wide(head) * self.q_head_stride + wide(query) * wide(self.q_stride)

    def o_offset(self, entry: Value) -> Value:
        query, head = self._unpacked(entry)
        return head * self.q_len + query

    def _unpacked(self, entry: Value) -> tuple[Value, Value]:
        return entry >> self.pack_bits, entry & ((1 << self.pack_bits) - 1)


class Origins(NamedTuple):
    """Where the first head of a job starts: elements of Q, K and V, and a row of O."""

    q: Value
    k: Value
    v: Value
    o: Value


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


def parameters(dtype: str) -> Parameters:
    """The types of the `Arguments`."""
    buffers = dict.fromkeys("QKVO", dtype) | {"partial": "float32"} | dict.fromkeys(TABLES, "int32")

    def scalar(name: str) -> Scalar:
        is_wide = name.endswith(("batch_stride", "head_stride", "inverse", "policy"))
        return Scalar("float32" if name == "scale_log2" else "int64" if is_wide else "int32")

    names = (field.name for field in fields(Arguments))
    return {name: Pointer(buffers[name]) if name in buffers else scalar(name) for name in names}
