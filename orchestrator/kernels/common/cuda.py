"""A GPU's threads, warps and instructions, for TVM's kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from orchestrator.kernels.common.ir import (
    Buffer,
    Int,
    Number,
    T,
    Value,
    Variable,
    apply,
    constant,
    emit,
    enter,
    let,
    once,
    unroll,
    when,
)
from orchestrator.kernels.common.space import ceil_div

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_C_TYPES = {"float32": ("float", "f"), "uint32": ("unsigned", "r"), "int32": ("int", "r")}
_C_TYPES["int64"] = "int64_t", "l"
_ALL_LANES = 0xFFFFFFFF


class ThreadBlock(NamedTuple):
    """Where a thread is in the grid."""

    block: Value
    thread: Value
    cluster: int  # So many thread blocks in a row run together, and reach each other's memory.


def launch(blocks: Int, threads: int, min_blocks: int = 0, cluster: int = 1) -> ThreadBlock:
    """The rest of the kernel runs on the GPU. A multiprocessor has room for `min_blocks`."""
    if cluster > 1:
        enter(T.launch_thread("clusterCtaIdx.x", cluster))
    extent = blocks.expr if isinstance(blocks, Value) else blocks
    block = Value(enter(T.launch_thread("blockIdx.x", extent), on_gpu=True))
    thread = Value(enter(T.launch_thread("threadIdx.x", threads)))
    if min_blocks:
        enter(T.attr({"tirx.launch_bounds_min_blocks_per_sm": min_blocks}))
    return ThreadBlock(block, thread, cluster)


def each_thread(count: int) -> Iterator[Value]:
    """Launch a thread for each index, which has 64 bits."""
    threads = 256
    block, thread, _ = launch(ceil_div(count, threads), threads)
    index = let(block.to("int64") * threads + thread)
    with when(index < count):
        yield index


def warpgroup(threads: ThreadBlock) -> Value:
    """Its number, in a way that lets the compiler see that a warp's threads agree on it."""
    return from_lane(threads.thread // 128, 0)


def ptx(instruction: str, *operands: Int) -> None:
    """Its results are its first operands, as in PTX."""
    emit(T.ptx[instruction], *operands)


def _call(code: str, name: str, dtype: str, *operands: object) -> Value:
    """The result of the device function `name`, which `code` defines."""
    function = partial(T.cuda.func_call, source_code=code, return_type=dtype)
    return once(apply(function, name, *operands))


def sync_block() -> None:
    emit(T.cuda.cta_sync)


def sync_warp() -> None:
    emit(T.cuda.warp_sync)


def sync_warpgroup(barrier: Value) -> None:
    """Barrier 0 is that of `sync_block`."""
    emit(T.cuda.warpgroup_sync, barrier)


def sync_some(barrier: Int, threads: int) -> None:
    """Until so many threads have come here. Unlike `sync_warpgroup`, its asm clobbers memory."""
    ptx("bar.sync", let(barrier).to("uint32"), constant(threads, "uint32"))


def is_elected() -> Value:
    """True in one lane of a warp. What that lane does can use the warp's uniform registers."""
    return once(apply(T.cuda.elect_sync)) != 0


def sync_cluster() -> None:
    """It orders no loads or stores, which would cost a fence over the whole GPU."""
    ptx("barrier.cluster.arrive.relaxed")
    ptx("barrier.cluster.wait")


def from_lane(value: Value, lane: Int) -> Value:
    return let(apply(T.cuda.__shfl_sync, constant(_ALL_LANES, "uint32"), value, lane, 32))


def from_partner(value: Value, distance: Int) -> Value:
    """From the lane whose number differs in these bits."""
    return let(apply(T.cuda.__shfl_xor_sync, constant(_ALL_LANES, "uint32"), value, distance, 32))


def running_sum(value: Value) -> Value:
    """Of a uint32, over the lanes up to this one."""
    code = """__forceinline__ __device__ unsigned add_from_below(unsigned x, int distance) {
  asm volatile("{ .reg .pred p; .reg .b32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1;"
               " @p add.u32 %0, %0, y; }" : "+r"(x) : "r"(distance));
  return x;
}
"""
    for bit in range(5):
        value = _call(code, "add_from_below", "uint32", value, 2**bit)
    return value


def across_lanes(value: Variable, combine: Callable[[Value, Value], Value], lanes: int) -> None:
    """Combine it over each so many neighbouring threads of a warp, into all of them."""
    for bit in range(lanes.bit_length() - 1):
        value.set(combine(value, from_partner(value, 2**bit)))


def in_any_lane(condition: Value) -> Value:
    return let(apply(T.cuda.any_sync, constant(_ALL_LANES, "uint32"), condition)) != 0


def fails_in_any_lane(condition: Value) -> Value:
    """Unlike a test of its opposite, this is true for a comparison with NaN."""
    return let(apply(T.cuda.ballot_sync, constant(_ALL_LANES, "uint32"), condition)) != _ALL_LANES


def exp2(x: Value) -> Value:
    return apply(T.exp2, x)


def log2(x: Value) -> Value:
    return apply(T.log2, x)


def tanh(x: Value) -> Value:
    """In one instruction, which is exact enough for 16-bit results."""
    code = """__forceinline__ __device__ float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
"""
    return _call(code, "quick_tanh", "float32", x)


def multiply_add_wide(a: Value, b: Value, c: Value) -> Value:
    """Of two int32 that aren't negative, and an int64. ptxas would split mad.wide in three."""
    code = """__forceinline__ __device__ int64_t mad_wide(int a, int b, int64_t c) {
  asm("{ .reg .b32 l, h; mov.b64 {l, h}, %0; mad.lo.cc.u32 l, %1, %2, l; madc.hi.u32 h, %1, %2, h;"
      " mov.b64 %0, {l, h}; }" : "+l"(c) : "r"(a), "r"(b));
  return c;
}
"""
    return _call(code, "mad_wide", "int64", a, b, c)


def dot_of_bytes(word: Value, factors: int, start: Value) -> Value:
    """An int32 plus the products of the four bytes of two words."""
    code = """__forceinline__ __device__ int dot_of_bytes(unsigned a, unsigned b, int c) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
"""
    return _call(code, "dot_of_bytes", "int32", word, constant(factors, "uint32"), start)


def permute(low: Number, high: Number, selector: Value) -> Value:
    """Four of the eight bytes of two words, by the selector's four lowest groups of four bits."""
    code = """__forceinline__ __device__ unsigned permute(unsigned a, unsigned b, unsigned s) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(s));
  return a;
}
"""
    return _call(code, "permute", "uint32", low, high, selector)


def load_shared_half(address: Value) -> Value:
    """The 16 bits at this byte of shared memory, as a uint32."""
    code = """__forceinline__ __device__ unsigned load_shared_half(int address) {
  unsigned half;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(half) : "r"(address));
  return half;
}
"""
    return _call(code, "load_shared_half", "uint32", address)


def atomic_or(words: Buffer, index: Value, bits: Value) -> None:
    code = "__forceinline__ __device__ void or_into(int* at, int bits) { atomicOr(at, bits); }\n"
    emit(partial(T.cuda.func_call, source_code=code), "or_into", words.address(index), bits)


def atomic_increment(word: Buffer) -> Value:
    """Its value before."""
    code = "__forceinline__ __device__ int increment(int* at) { return atomicAdd(at, 1); }\n"
    return _call(code, "increment", "int32", word.address(0))


def round_pair(dtype: str, word: Value, low: Value, high: Value) -> None:
    """Two floats into the halves of one register."""
    ptx(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", word, high, low)


def half_of(dtype: str, word: Value, half: Value) -> Value:
    """One of the two floats that `round_pair` has put into a register."""
    return (word >> (half * 16).to("uint32")).to("uint16").bits_as(dtype).to("float32")


def set_registers(count: int, more: bool) -> None:
    """Give a warpgroup's registers up, or take more. Each role must be one side of one branch."""
    ptx(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32", count)


def pin(*buffers: Buffer) -> None:
    """Keep the compiler from moving the uses of these registers past this point.

    TVM 0.27 fails to build its own noop_barrier.
    """
    for registers in buffers:
        kind, letter = _C_TYPES[registers.dtype]
        body = f'asm volatile("" : "+{letter}"(x) :: "memory");'
        code = f"__forceinline__ __device__ void pin_{kind}({kind}& x) {{ {body} }}\n"
        for register in unroll(len(registers)):
            emit(partial(T.cuda.func_call, source_code=code), f"pin_{kind}", registers[register])
