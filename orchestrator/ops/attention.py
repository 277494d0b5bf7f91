"""`op=attention`."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from orchestrator.masks.base import MaskSource
from orchestrator.masks.formula import shifted
from orchestrator.masks.mask import Mask, Pair, Stack
from orchestrator.masks.values import refuse_a_row_for_each_sequence
from orchestrator.ops.attention_reference import PlainAttention, Terms
from orchestrator.ops.base import Array, BlockSide, DType, Op, Operand, Problem, Role, Shape, Size
from orchestrator.ops.hard_inputs import Arrays, HardInputs
from orchestrator.ops.reference import Lines, Reference, Upload, as_matrix, whole_reference
from orchestrator.util.errors import UsageError

_FIELDS = {"batch": "batch", "heads": "heads", "m": "q_len", "n": "kv_len"}
_LARGE_SCORE = 160  # Past the range of exp in float32 either way, and well within it in float64.
_PRODUCTS = {"forward": 2, "backward": 5, "both": 7}  # As FlashAttention counts them.
SCORE_OPTIONS = "softcap", "alibi", "bias", "sinks"

Pass = Literal["forward", "backward", "both"]
Factor = Annotated[float, Field(ge=1e-6, le=1e6)]


class Attention(Op):
    """O = softmax(Q · Kᵀ · scale) · V over the keys that the mask keeps, or its gradients.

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
    pass_: Pass = Field(default="forward", alias="pass")
    lse: bool = False  # The forward pass gives each query's log-sum-exp too.
    scale: Factor | None = None
    softcap: Factor | None = None
    alibi: bool = False
    bias: bool = False
    sinks: bool = False

    @property
    def kind(self) -> str:
        return self.name if self.pass_ == "forward" else f"{self.name}_{self.pass_}"

    @property
    def has_forward(self) -> bool:
        return self.pass_ != "backward"

    @property
    def has_backward(self) -> bool:
        return self.pass_ != "forward"

    @property
    def score_scale(self) -> float:
        return self.scale or float(self.head_dim**-0.5)

    @property
    def score_options(self) -> list[str]:
        """Those that are on."""
        return [name for name in SCORE_OPTIONS if getattr(self, name)]

    @property
    def first_query(self) -> int:
        """Its position among the keys."""
        return self.kv_len - self.q_len if self.q_offset == "end" else self.q_offset or 0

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
        made = mask.from_row(self.first_query, (self.q_len, self.kv_len), block, stack)
        return self.problem_with(made, dtype, shifted(mask.formula(block), self.first_query))

    def problem_with(self, mask: Mask, dtype: DType, formula: str | None = None) -> Problem:
        sizes = {"m": self.q_len, "n": self.kv_len, "k": self.head_dim}
        block = {"m": self.block_m, "n": self.block_n, "k": self.head_dim}
        return Problem(self, dtype, sizes, block, {"output": mask}, formula)

    def input_shapes(self) -> dict[str, Shape]:
        keys = self.batch, self.heads // self.group, self.kv_len, self.head_dim
        return {"Q": (self.batch, self.heads, self.q_len, self.head_dim), "K": keys, "V": keys}

    def operands(self, dtype: DType) -> dict[str, Operand]:
        shapes, heads = self.input_shapes(), (self.heads,)
        inputs = {name: Operand(shape, dtype) for name, shape in shapes.items()}
        if self.alibi:
            inputs["slopes"] = Operand(heads, "float32", "static")
        if self.bias:
            inputs["bias"] = Operand((self.heads, self.q_len, self.kv_len), dtype, "static")
        if self.sinks:
            inputs["sinks"] = Operand(heads, "float32")
        role: Literal["input", "output"] = "output" if self.has_forward else "input"
        results = {"O": Operand(shapes["Q"], dtype, role)}
        if self.lse or not self.has_forward:
            results["LSE"] = Operand(shapes["Q"][:3], "float32", role)
        if not self.has_backward:
            return inputs | results
        gradients = {
            f"d{name}": Operand(inputs[name].shape, inputs[name].dtype, "output")
            for name in ("Q", "K", "V", "sinks")
            if name in inputs
        }
        return inputs | results | {"dO": Operand(shapes["Q"], dtype)} | gradients

    def make_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """The slopes are those of ALiBi's paper."""
        slopes = np.exp2(-8 * np.arange(1, self.heads + 1, dtype=np.float32) / self.heads)
        return {"slopes": slopes} if self.alibi else {}

    def derived_inputs(
        self, problem: Problem, inputs: dict[str, Array], upload: Upload
    ) -> dict[str, Array]:
        return {} if self.has_forward else PlainAttention(problem, inputs, upload).outputs()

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
            q[1::4, -1] = min(2**15, _LARGE_SCORE / self.score_scale / 16)
            q[2::4, -1] = -min(2**15, _LARGE_SCORE / self.score_scale / 16)
            q[3::4] = 0

        return [HardInputs("large, shifted and constant scores", make)]

    def reference(
        self, problem: Problem, inputs: dict[str, Array], upload: Upload
    ) -> dict[str, Reference | Array]:
        plain, references = PlainAttention(problem, inputs, upload), dict[str, Reference | Array]()

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            own = range(self.batch * self.heads)[matrices]
            return plain.output(own, int(rows[0]), int(rows[-1]) + 1)[0][:, :, upload(columns)]

        if self.has_forward:
            references["O"] = Reference(at, 1 / math.sqrt(self.kv_len), narrows_itself=True)
        if self.has_forward and self.lse:
            references["LSE"] = plain.outputs()["LSE"]
        if self.has_backward:
            references |= self._of_gradients(plain, Terms(inputs, self.score_scale), upload)
        return references

    def _of_gradients(
        self, plain: PlainAttention, terms: Terms, upload: Upload
    ) -> dict[str, Reference]:
        references = {}
        for name, whole in plain.gradients(terms).items():
            is_first = name == "dQ" and not self.has_forward
            shape = whole.shape if is_first else as_matrix(whole.shape)
            reference = whole_reference(whole.reshape(shape), upload)._replace(narrows_itself=True)
            if name in terms.squares:
                squares = terms.squares[name].reshape(*shape[:2], -1)
                reference = reference._replace(terms=squares)
            references[name] = reference
        return references

    def flops(self, problem: Problem) -> float:
        each = 2 * math.prod(self.output_shape()) * self.kv_len * problem.density
        return _PRODUCTS[self.pass_] * each


def attention_of(problem: Problem) -> Attention:
    assert isinstance(problem.op, Attention)
    return problem.op
