"""`op=attention`."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from orchestrator.masks.base import MaskSource
from orchestrator.masks.formula import shifted
from orchestrator.masks.mask import WHOLE, Mask, Pair, Stack, as_matrix
from orchestrator.masks.values import refuse_a_row_for_each_sequence
from orchestrator.ops.base import Array, BlockSide, DType, Op, Problem, Role, Shape, Size
from orchestrator.ops.hard_inputs import Arrays, HardInputs
from orchestrator.ops.reference import Lines, Reference, Upload
from orchestrator.util.errors import UsageError

_FIELDS = {"batch": "batch", "heads": "heads", "m": "q_len", "n": "kv_len"}
_SCORES_AT_ONCE, _ROWS_AT_ONCE = 2**23, 256
_LARGE_SCORE = 160  # Past the range of exp in float32 either way, and well within it in float64.


class Attention(Op):
    """O = softmax(Q · Kᵀ / √head_dim) · V, over the keys that the mask gives each query.

    To a planner its scores are a product, so the mask has the role of an output mask.
    """

    name = "attention"
    family = "attention"
    roles: ClassVar[dict[str, Role]] = {"mask": "output"}

    batch: Size
    heads: Size
    kv_heads: Size | None = None
    q_len: Size
    kv_len: Size
    # The first query's position among the keys. "end" puts the last query at the last key.
    q_offset: Annotated[int, Field(ge=0, le=2**30)] | Literal["end"] | None = None
    head_dim: Size
    block_m: BlockSide = 16
    block_n: BlockSide = 16

    @property
    def group(self) -> int:
        """So many query heads in a row share their keys and values."""
        return self.heads // (self.kv_heads or self.heads)

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        fixed = self.fixed_sizes(sources, of_scores=True)
        sizes = {_FIELDS[axis]: size for axis, size in fixed.items()}
        if (heads := sizes.get("heads", self.heads)) % (self.kv_heads or 1):
            raise UsageError(f"op.kv_heads={self.kv_heads}: should divide the {heads} query heads")
        queries, keys = sizes.get("q_len", self.q_len), sizes.get("kv_len", self.kv_len)
        refuse_a_row_for_each_sequence((queries, keys), self.q_len, self.batch)
        if self.q_offset == "end" and queries > keys:
            raise UsageError("op.q_offset=end: there are more queries than keys")
        return sizes

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        block, stack = (self.block_m, self.block_n), Stack(self.batch, self.heads)
        first = self.kv_len - self.q_len if self.q_offset == "end" else self.q_offset or 0
        made = mask.from_row(first, (self.q_len, self.kv_len), block, stack)
        return self.problem_with(made, dtype, shifted(mask.formula(block), first))

    def problem_with(self, mask: Mask, dtype: DType, formula: str | None = None) -> Problem:
        sizes = {"m": self.q_len, "n": self.kv_len, "k": self.head_dim}
        block = {"m": self.block_m, "n": self.block_n, "k": self.head_dim}
        return Problem(self, dtype, sizes, block, {"output": mask}, formula)

    def input_shapes(self) -> dict[str, Shape]:
        keys = self.batch, self.heads // self.group, self.kv_len, self.head_dim
        return {"Q": (self.batch, self.heads, self.q_len, self.head_dim), "K": keys, "V": keys}

    def output_shape(self) -> tuple[int, int, int]:
        return self.batch * self.heads, self.q_len, self.head_dim

    def result_shape(self) -> Shape:
        return self.input_shapes()["Q"]

    def output_block(self, problem: Problem) -> Pair:
        return min(16, self.q_len), 16

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        def make(arrays: Arrays) -> None:
            """All keys agree in their last element, so a query's last one shifts all its scores."""
            q, k = arrays["Q"].reshape(-1, self.head_dim), arrays["K"]
            k[..., -1], q[:, -1] = 16, 0
            q[::4] *= min(32, 2 * self.head_dim)
            q[1::4, -1] = _LARGE_SCORE * math.sqrt(self.head_dim) / 16
            q[2::4, -1] = -_LARGE_SCORE * math.sqrt(self.head_dim) / 16
            q[3::4] = 0

        return [HardInputs("large, shifted and constant scores", make)]

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        q, k, v = (inputs[name].reshape(-1, *inputs[name].shape[-2:]) for name in "QKV")
        mask = problem.masks["output"]

        palette = functools.cache(lambda: upload(mask.palette))

        def attend(out: Array, shared: np.ndarray, strip: _Strip) -> None:
            """Turns these scaled queries into their outputs. `shared` has their key heads."""
            kept, rows = None, out.shape[1]
            if strip.entries is not None:
                lines = as_matrix(palette()[strip.entries])[strip.top % mask.block[0] :]
                kept = lines[:rows, : strip.width]
            step = max(1, _SCORES_AT_ONCE // ((rows + self.head_dim) * max(1, strip.width)))
            for first in range(0, len(shared), step):
                some, own = slice(first, first + step), shared[first : first + step]
                heads: Array = upload(own) if len(own) > 1 else slice(int(own[0]), int(own[0]) + 1)
                is_gather = len(own) > 1 and not isinstance(strip.keys, slice)
                at = heads[:, None] if is_gather else heads, strip.keys
                # Scores of such inputs are far from what would overflow a float64.
                weights = _exp_in_place(out[some] @ k[at].swapaxes(1, 2))
                if kept is not None:
                    weights *= kept
                out[some] = weights @ v[at] / weights.sum(2)[..., None].clip(min=1e-300)

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            heads, top, bottom = np.arange(len(q))[matrices], int(rows[0]), int(rows[-1]) + 1
            out = q[matrices, top:bottom] / math.sqrt(self.head_dim)
            layout = mask.layout(*divmod(int(heads[0]), self.heads))
            for strip in _strips(mask, layout, top, bottom, upload):
                attend(out[:, strip.top - top :][:, :_ROWS_AT_ONCE], heads // self.group, strip)
            return out[:, :, upload(columns)]

        return Reference(at, 1 / math.sqrt(self.kv_len), narrows_itself=True)

    def flops(self, problem: Problem) -> float:
        return 4 * math.prod(self.output_shape()) * self.kv_len * problem.density


class _Strip(NamedTuple):
    """The keys of the blocks that some rows keep."""

    top: int
    width: int
    keys: Array | slice
    entries: Array | None  # Of the mask's palette, unless all of the blocks are whole.


def _strips(mask: Mask, layout: int, top: int, bottom: int, upload: Upload) -> Iterator[_Strip]:
    """All are uploaded at once, because each upload waits for a GPU."""
    tops = range(top, bottom, _ROWS_AT_ONCE)
    found = [mask.reach(layout, slice(at, min(bottom, at + _ROWS_AT_ONCE))) for at in tops]
    whole, start = upload(np.concatenate([part.ravel() for parts in found for part in parts])), 0
    for at, (used, entries) in zip(tops, found, strict=True):
        middle, end = start + len(used), start + len(used) + entries.size
        is_one_range = len(used) > 0 and used[-1] - used[0] < len(used)
        keys = slice(int(used[0]), int(used[-1]) + 1) if is_one_range else whole[start:middle]
        own = None if (entries == WHOLE).all() else whole[middle:end].reshape(entries.shape)
        yield _Strip(at, len(used), keys, own)
        start = end


def _exp_in_place(array: Array) -> Array:
    return np.exp(array, out=array) if isinstance(array, np.ndarray) else array.exp_()
