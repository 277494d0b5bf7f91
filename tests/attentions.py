"""Attention problems of every kind, and a reference that shares no code with the harness's."""

import dataclasses
from typing import Any

import numpy as np
from hypothesis import strategies as st

from orchestrator.masks.base import MaskSource
from orchestrator.masks.build import from_strips
from orchestrator.masks.mask import ONE_MATRIX
from orchestrator.masks.patterns import Dense
from orchestrator.masks.token_patterns import Causal, Prefix
from orchestrator.measure.records import Timing
from orchestrator.ops.attention import Attention
from orchestrator.planning.planners import Tiles
from tests import support
from tests.products import EMPTY, EXACT, FEW, HEADS, SOME, Drawn


@dataclasses.dataclass
class Case:
    q_len: int
    kv_len: int
    head_dim: int
    block: tuple
    mask: object
    heads: int = 2
    kv_heads: int | None = None
    batch: int = 1
    keys: dict = dataclasses.field(default_factory=dict)  # Further ones of the op.

    def having(self, keys, **fields):
        return dataclasses.replace(self, keys=keys, **fields)

    def problem(self, dtype="float32"):
        fields = {k: v for k, v in vars(self).items() if k not in ("block", "mask", "keys")}
        op = Attention(**fields, **self.keys, block_m=self.block[0], block_n=self.block[1])
        return op.problem(self.mask, dtype)

    def kept(self):
        """As (batch, heads, queries, keys)."""
        shape = self.q_len, self.kv_len
        if isinstance(self.mask, Drawn):
            kept = self.mask.array(shape, self.block, self.heads)
        elif isinstance(self.mask, Causal):
            kept = np.tri(*shape, self.mask.offset, dtype=bool)
        else:
            kept = self.mask.mask(shape, self.block).stacked()
        return np.broadcast_to(kept, (self.batch, self.heads, *shape))

    def reference(self, q, k, v):
        k, v = (x.repeat(self.heads // x.shape[1], axis=1) for x in (k, v))
        scores = np.where(self.kept(), q @ k.mT / np.sqrt(self.head_dim), -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-1e9))
        out = weights @ v / weights.sum(axis=-1, keepdims=True).clip(min=1)
        return out.reshape(-1, self.q_len, self.head_dim)


class Rule(MaskSource):
    """A function of query and key, or another mask. With a seed, its tokens are shuffled."""

    given: Any
    seed: int | None = None

    def __init__(self, given, seed=None):
        super().__init__(given=given, seed=seed)

    def mask(self, shape, block, stack=ONE_MATRIX):
        if isinstance(self.given, MaskSource):
            kept = self.given.mask(shape, block).dense()[0]
        else:
            kept = self.given(np.arange(shape[0])[:, None], np.arange(shape[1]))
        if self.seed is not None:
            order = np.random.default_rng(self.seed).permutation(shape[0])
            kept = kept[order][:, order]
        return from_strips(shape, block, 1, lambda _, rows: kept[rows])


def band_and_stride(i, j):
    """Some queries keep nothing, some only the stride, and the first every key."""
    return ((abs(i - j) < 9) & (i < 270) | ((i - j) % 37 == 0) | (i == 0)) & (i % 50 != 7)


FORCED = Tiles(reorder="always", split="always"), Tiles(reorder="never", split="always")
TWO_PARTS = Case(300, 290, 40, (16, 16), Rule(band_and_stride), heads=4, kv_heads=2, batch=2)
BACKWARD = {"pass": "backward"}
EVERYTHING = {"pass": "both", "lse": True, "scale": 0.3, "softcap": 3.0}
EVERYTHING |= {"alibi": True, "bias": True, "sinks": True}
CASES = {
    "stride": Case(192, 192, 64, (16, 16), support.STRIDE),
    "causal, 1025": Case(1025, 1025, 32, (16, 16), Causal(offset=0), heads=1),
    "a layout for each head, grouped": Case(70, 90, 48, (16, 40), HEADS, 4, 2, batch=2),
    "one query": Case(1, 200, 128, (16, 16), Causal(offset=150), heads=4, kv_heads=1),
    "rows with no keys, and late keys": Case(80, 150, 32, (8, 32), FEW),
    "rows before the first key": Case(100, 60, 80, (64, 64), Causal(offset=-45)),
    "odd blocks": Case(50, 61, 96, (5, 7), EXACT),
    "large blocks": Case(200, 300, 32, (128, 128), SOME, heads=1),
    "no mask": Case(33, 47, 20, (16, 16), Dense()),
    "by sequence": Case(50, 70, 32, (16, 16), Prefix(length=[40, 0, 9]), heads=2, batch=3),
    "few queries on many keys": Case(2, 1500, 32, (16, 16), SOME, heads=6, kv_heads=2),
    "nothing": Case(20, 20, 32, (16, 16), EMPTY),
}
cases = st.builds(
    Case,
    q_len=st.integers(1, 90) | st.integers(1, 4),
    kv_len=st.integers(1, 140),
    head_dim=st.sampled_from([32, 40, 64]),
    block=st.sampled_from([(1, 1), (4, 16), (12, 12), (16, 16), (48, 80), (64, 32)]),
    mask=st.builds(Causal, offset=st.integers(-20, 60))
    | st.builds(
        Drawn,
        blocks=st.sampled_from([0.5, 0.1, 0.9, 1.0]),
        elements=st.sampled_from([1.0, 0.5]),
        per_head=st.booleans(),
        seed=st.integers(0, 99),
    ),
    kv_heads=st.sampled_from([1, 2]),
)


def agrees(case, device, backend, dtype="float32", planner=None, scale=1, **params):
    problem = case.problem(dtype)
    entry = support.runnable(problem, device, backend, planner or Tiles(), **params)
    *inputs, actual = support.arrays_after_a_call(problem, device, entry, scale)
    limit = {"float32": 2e-5 * scale**3, "float16": 3e-3, "bfloat16": 3e-2}[dtype]
    np.testing.assert_allclose(actual, case.reference(*inputs), rtol=0, atol=limit)
    without_keys = ~case.kept().any(axis=3).reshape(-1, case.q_len)
    assert not actual[without_keys].any()
    return entry


def passes(case, device, *entries, dtype="float32"):
    outcomes = support.outcomes(case.problem(dtype), device, *entries)
    assert all(isinstance(outcome, Timing) for outcome in outcomes), outcomes
