"""What the products with a compressed matrix share. Their kernels are built for any size and mask.

Each format has a module with `plan`, which looks at the mask and never at the number of tokens, and
`add_call`, which adds the launches of one call. Sweeps and `nn.SparseLinear` both use these.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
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

    @property
    def of_output(self) -> dict[str, float]:
        """The scalars of `tvm_entries_kernel.Output`."""
        row_stride, token_stride = (1, self.m) if self.is_linear else (self.n, 1)
        return {
            "rows": self.rows,
            "n": self.n,
            "row_stride": row_stride,
            "token_stride": token_stride,
        }


class Planned(NamedTuple):
    """A mask's tables, and the numbers that `add_call` needs to know of them."""

    tables: Tables
    numbers: Choice


def add_launch(
    program: Program,
    function: Callable[..., None],
    sizes: Sizes,
    blocks: int,
    scalars: Mapping[str, float],
    buffers: dict[str, str] | None = None,
    once: bool = False,
    **constants: object,
) -> None:
    """A CPU's kernel has one block. A buffer that this call lacks is never touched."""
    name = function.__name__
    program.kernels[name] = _kernel(function, sizes.dtype, **constants)
    absent = ["bias"] * (not sizes.is_linear) + ["partials"] * ("partials" not in program.spans)
    args = dict.fromkeys(absent, "W" if once else "O") | (buffers or {})
    program.steps.append(Step(name, args, once, blocks, {**scalars, "blocks": blocks}))


def reserve_values(program: Program, sizes: Sizes, count: int) -> dict[str, float]:
    """Room for W's values in the order of a plan, and the scalar that tells their copies apart."""
    program.reserve("values", max(1, count * sizes.copies), ITEM_BYTES[sizes.dtype], [])
    return {"values_stride": count * (sizes.copies > 1)}


def reserve_partials(program: Program, sizes: Sizes, pieces: int) -> None:
    if pieces:
        program.reserve("partials", sizes.repeats * pieces * sizes.n, 4, [])


def add_sums(program: Program, sizes: Sizes, device: Device, cut_rows: int, pieces: int) -> None:
    """The launch that adds up the pieces of the rows that were cut, if there are any."""
    if cut_rows:
        count = sizes.repeats * cut_rows * sizes.n
        scalars = sizes.of_output | {"count": count, "cut_rows": cut_rows, "pieces": pieces}
        constants = {"on_gpu": device.kind == "cuda", "is_linear": sizes.is_linear}
        add_launch(program, add_pieces, sizes, blocks_for(count), scalars, None, False, **constants)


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
