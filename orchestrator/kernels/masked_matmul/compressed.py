"""What the products with a compressed matrix share. Their kernels are built for any size and mask.

Each format has a module with `plan`, which looks at the mask and never at the number of tokens, and
`add_call`, which adds the launches of one call. Sweeps and `nn.SparseLinear` both use these.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.kernels.common.program import Kernel, Program, Step, for_any_size
from orchestrator.kernels.common.space import Choice, ceil_div
from orchestrator.kernels.common.tvm_recipe import Pointer, Scalar
from orchestrator.kernels.masked_matmul.tvm_entries_kernel import THREADS, add_pieces
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.ops.masked_matmul import MaskedMatmul, has_transposed_i
from orchestrator.planning.planners import Tables
from orchestrator.util.devices import Device

_OPERANDS = "W", "I", "O", "bias", "values", "panels"
_POINTERS = dict.fromkeys(("jobs", "segments", "shares", "columns", "entry_rows", "sums"), "int32")
_POINTERS |= {"offsets": "int32", "bitmaps": "int32", "sources": "int64", "partials": "float32"}


class Sizes(NamedTuple):
    """O has `repeats` x `layouts` matrices of m x n. That of a linear layer is n x m."""

    dtype: str
    m: int
    n: int
    k: int
    layouts: int = 1
    repeats: int = 1
    shared_w: bool = False
    shared_i: bool = False
    static_w: bool = True
    by_entry: bool = False  # W holds only its kept elements.
    is_linear: bool = False
    transposed_i: bool = False

    @staticmethod
    def of(problem: Problem) -> "Sizes":
        op = problem.op
        assert isinstance(op, MaskedMatmul)
        flags = op.shared_w, op.shared_i, op.static_w, problem.by_entry, op.family == "linear"
        return Sizes(
            problem.dtype,
            op.m,
            op.n,
            op.k,
            problem.layouts,
            problem.repeats,
            *flags,
            has_transposed_i(problem),
        )

    @property
    def rows(self) -> int:
        """Of all layouts."""
        return self.layouts * self.m

    @property
    def copies(self) -> int:
        """Of the sparse matrix's values."""
        return 1 if self.shared_w else self.repeats


class Planned(NamedTuple):
    """A mask's tables, and the numbers that `add_call` needs to know of them."""

    tables: Tables
    numbers: Choice


class Launches:
    """Adds those of one call to a program. They share their scalars, and their buffers' names."""

    def __init__(self, program: Program, sizes: Sizes, device: Device) -> None:
        self.program, self.sizes, self.device = program, sizes, device
        self.on_gpu = device.kind == "cuda"
        row_stride, token_stride = (1, sizes.m) if sizes.is_linear else (sizes.n, 1)
        self.scalars = {"m": sizes.m, "n": sizes.n, "k": sizes.k, "rows": sizes.rows}
        self.scalars |= {"layouts": sizes.layouts, "repeats": sizes.repeats, "copies": sizes.copies}
        self.scalars |= {"row_stride": row_stride, "token_stride": token_stride}
        # Where the call lacks one of these, its kernels never touch it, and any address will do.
        self.buffers = {"partials": "O"} | ({} if sizes.is_linear else {"bias": "O"})

    def add(
        self, kernel: Callable[..., None], blocks: int, *, once: bool = False, **constants: object
    ) -> None:
        """On a CPU, `blocks` are the turns of the kernel's parallel loop."""
        self.program.kernels[name := kernel.__name__] = _kernel(
            kernel, self.sizes.dtype, **constants
        )
        scalars: dict[str, float] = {**self.scalars, "blocks": blocks}
        self.program.steps.append(
            Step(name, {} if once else dict(self.buffers), once, blocks, scalars)
        )

    def reserve(self, name: str, size: int, dtype: str = "") -> None:
        self.program.reserve(name, max(1, size), ITEM_BYTES[dtype or self.sizes.dtype], [])
        self.buffers.pop(name, None)

    def reserve_partials(self, pieces: int) -> None:
        """For the pieces of the rows that are cut."""
        self.scalars["pieces"] = pieces
        if pieces:
            self.reserve("partials", self.sizes.repeats * pieces * self.sizes.n, "float32")

    def add_sums(self, cut_rows: int) -> None:
        if count := self.sizes.repeats * cut_rows * self.sizes.n:
            self.scalars |= {"count": count, "cut_rows": cut_rows}
            is_linear = self.sizes.is_linear
            self.add(add_pieces, blocks_for(count), on_gpu=self.on_gpu, is_linear=is_linear)


def blocks_for(threads: int) -> int:
    return max(1, ceil_div(threads, THREADS))


@functools.cache
def _kernel(function: Callable[..., None], dtype: str, **constants: object) -> Kernel:
    """Its parameters' types follow from their names."""
    pointers = _POINTERS | dict.fromkeys(_OPERANDS, dtype)
    parameters = inspect.signature(function).parameters.values()
    types = {
        name: Pointer(pointers[name])
        if name in pointers
        else Scalar("int64" if name.endswith(("_stride", "count")) else "int32")
        for name in (one.name for one in parameters if one.kind is not one.KEYWORD_ONLY)
    }
    return for_any_size(function, function.__name__, types, None, **constants)
