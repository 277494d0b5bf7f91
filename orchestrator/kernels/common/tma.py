"""Hopper's tensor memory accelerator, which copies whole tiles between global and shared memory."""

from collections.abc import Sequence
from functools import partial

from orchestrator.kernels.common.cuda import ptx
from orchestrator.kernels.common.ir import Buffer, Int, T, Value, apply, constant, emit
from orchestrator.kernels.common.shared_memory import Region

_SWIZZLE_128, _PROMOTION_128 = 3, 2  # As the driver numbers them.
_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"


class TensorMap:
    """A stack of matrices of 16-bit values, in boxes that are `lines` of a `SwizzledTile`'s panel.

    It is made before `launch`, since the host encodes it. A row's length is a multiple of 8. What a
    box has outside its matrix loads as zeros, and isn't stored.
    """

    def __init__(
        self, operand: Buffer, sizes: Sequence[Int], strides: Sequence[Int], lines: int
    ) -> None:
        """The columns come last, and have no stride. A `Value` must be one of the parameters."""
        own = T.Var(f"{operand.tvm.name}_map", T.TensorMap().ty)
        self._map = T.bind(T.tvm_stack_alloca("tensormap", 1), var=own)
        rank, in_bytes = len(sizes), [stride * 2 for stride in strides]
        box = 64, lines, *[1] * (rank - 2)
        options = {"rank": rank, "swizzle": _SWIZZLE_128, "l2_promotion": _PROMOTION_128}
        encode = partial(T.tensormap_encode_tiled, descriptor_dtype=operand.dtype, **options)
        emit(encode, self._map, operand.tvm.data, *sizes[::-1], *in_bytes[::-1], *box, *[1] * rank)

    @staticmethod
    def of_contiguous(operand: Buffer, rows: int, columns: int, lines: int) -> "TensorMap":
        sizes = len(operand) // (rows * columns), rows, columns
        return TensorMap(operand, sizes, (rows * columns, columns), lines)

    def load(
        self,
        target: Region,
        at: Sequence[Int],
        full: Value,
        blocks: int = 1,
        l2_policy: Value | None = None,
    ) -> None:
        """The box at this matrix, row and column, into the first so many blocks of the cluster."""
        instruction = _LOAD.format(len(at))
        operands = [target.address(), self._address(), *at[::-1], full]
        if blocks > 1:
            instruction += ".multicast::cluster"
            operands.append(constant(2**blocks - 1, "uint16"))
        if l2_policy is not None:
            instruction += ".L2::cache_hint"
            operands.append(l2_policy.to("uint64"))
        ptx(instruction, *operands)

    def prefetch(self) -> None:
        """The map itself, which its first use would wait for."""
        ptx("prefetch.tensormap", self._address())

    def store(self, source: Region, at: tuple[Int, Int, Int]) -> None:
        instruction = "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group"
        ptx(instruction, self._address(), *at[::-1], source.address())
        ptx("cp.async.bulk.commit_group")

    def _address(self) -> Value:
        return apply(T.address_of, self._map)


def await_stores(pending: int) -> None:
    """Until only so many of this thread's stores may still read shared memory."""
    ptx("cp.async.bulk.wait_group.read", pending)
