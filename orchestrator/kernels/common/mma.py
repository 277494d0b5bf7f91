"""A warp's products on tensor cores, and the moves of their fragments to and from shared memory."""

from collections.abc import Callable, Sequence

from orchestrator.kernels.common.cuda import PTX_TYPES, ptx, round_pair
from orchestrator.kernels.common.ir import Buffer, Int, Value, allocate, unroll

Fragment = tuple[Buffer, Int]  # Registers, and the place of the first.


def multiply(
    dtype: str,
    depth: int,
    acc: Fragment,
    a: Fragment,
    b: Fragment,
    a_order: Sequence[int] = (0, 1, 2, 3),
) -> None:
    """Add 16 x 16 times 16 x 8, in instructions of this depth. Before sm_80 that is 8.

    `a_order` says where the four words of `a` lie, in the order in which PTX takes them.
    """
    kind, halves = PTX_TYPES[dtype], depth // 8
    instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"
    (acc_words, acc_at), (a_words, a_at), (b_words, b_at) = acc, a, b
    for half in range(0, 2, halves):
        sums = acc_words.slice(acc_at, 4)
        left = [a_words[a_at + word] for word in a_order[2 * half : 2 * (half + halves)]]
        ptx(instruction, *sums, *left, *b_words.slice(b_at + half, halves), *sums)


def load_fragment(registers: Buffer, at: Int, address: Value) -> None:
    """Four words of a 16 x 16 square. Each lane gives the address of eight of its values."""
    ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *registers.slice(at, 4), address)


def store_fragment(
    dtype: str, address: Value, value: Callable[[Value], Value], at: Int, transposed: bool = False
) -> None:
    """Round a thread's eight sums of a 16 x 16 square, from `at` on, and store the square."""
    rounded = allocate("uint32", 4)
    for word in unroll(4):
        round_pair(dtype, rounded[word], value(at + word * 2), value(at + word * 2 + 1))
    instruction = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    ptx(instruction, address, *rounded.slice(0, 4))
