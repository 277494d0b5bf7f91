"""`op=attention`."""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from orchestrator.masks.base import MaskSource
from orchestrator.masks.formula import shifted
from orchestrator.masks.mask import Pair
from orchestrator.masks.values import refuse_key_padding
from orchestrator.ops.base import Array, BlockSide, DType, Op, Problem, Role, Shape, Size
from orchestrator.ops.hard_inputs import Arrays, HardInputs
from orchestrator.ops.reference import Lines, Reference, Upload
from orchestrator.util.errors import UsageError

_FIELDS = {"heads": "heads", "m": "q_len", "n": "kv_len"}
_SCORES_AT_ONCE = 2**23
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
        sizes = {_FIELDS[axis]: size for axis, size in self.fixed_sizes(sources).items()}
        if (heads := sizes.get("heads", self.heads)) % (self.kv_heads or 1):
            raise UsageError(f"op.kv_heads={self.kv_heads}: should divide the {heads} query heads")
        queries, keys = sizes.get("q_len", self.q_len), sizes.get("kv_len", self.kv_len)
        refuse_key_padding((queries, keys), self.q_len, "op.q_len", self.batch)
        if self.q_offset == "end" and queries > keys:
            raise UsageError("op.q_offset=end: there are more queries than keys")
        return sizes

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        block = self.block_m, self.block_n
        first = self.kv_len - self.q_len if self.q_offset == "end" else self.q_offset or 0
        return Problem(
            self,
            dtype,
            {"m": self.q_len, "n": self.kv_len, "k": self.head_dim},
            {"m": self.block_m, "n": self.block_n, "k": self.head_dim},
            {"output": mask.from_row(first, (self.q_len, self.kv_len), block, self.heads)},
            shifted(mask.formula(block), first),
        )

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

        @functools.lru_cache(maxsize=1)
        def reach(layout: int, top: int, bottom: int) -> tuple[Array, Array]:
            """The keys that some of these rows keep, and which rows do."""
            kept = mask.rows(layout, slice(top, bottom))
            keys = np.flatnonzero(kept.any(axis=0))
            return upload(keys), upload(kept.take(keys, axis=1))

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            heads, top, bottom = np.arange(len(q))[matrices], int(rows[0]), int(rows[-1]) + 1
            keys, kept = reach(int(heads[0]) % mask.heads, top, bottom)
            out = q[upload(heads), top:bottom] / math.sqrt(self.head_dim)
            step = max(1, _SCORES_AT_ONCE // ((len(rows) + self.head_dim) * max(1, len(keys))))
            for first in range(0, len(heads), step):
                some = slice(first, first + step)
                shared = upload(heads[some, None] // self.group)
                # Scores of such inputs are far from what would overflow a float64.
                weights = math.e ** (out[some] @ k[shared, keys].swapaxes(1, 2)) * kept
                out[some] = weights @ v[shared, keys] / weights.sum(2)[..., None].clip(min=1e-300)
            return out[:, :, upload(columns)]

        return Reference(at, 1 / math.sqrt(self.kv_len))

    def flops(self, problem: Problem) -> float:
        return 4 * math.prod(self.output_shape()) * self.kv_len * problem.density
