"""Masks by sequence, arrays that broadcast, and patterns that are kept once."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.masks import algebra, normal
from orchestrator.masks.compound import Intersection, PerHead, Union
from orchestrator.masks.mask import Stack
from orchestrator.masks.patterns import Random, Window
from orchestrator.masks.token_patterns import Causal
from orchestrator.ops.attention import Attention
from orchestrator.ops.masked_matmul import MaskedMatmul, Sddmm, Spmm
from orchestrator.util.errors import UsageError
from tests.masks.saving import npy

FULL = 2, 3, 11, 14
shapes = st.tuples(*(st.sampled_from([size, 1]) for size in FULL))
arrays = st.builds(
    lambda shape, share, seed: np.random.default_rng(seed).random(shape) < share,
    shapes,
    st.sampled_from([0.1, 0.5, 0.97]),
    st.integers(0, 99),
)
blocks = st.tuples(st.integers(1, 12), st.integers(1, 12))


def fitted_problem(op, **masks):
    return op.model_copy(update=op.fitted(masks)).problem(dtype="float32", **masks)


def attention(block=(4, 4)):
    sizes = dict(zip(("batch", "heads", "q_len", "kv_len"), FULL, strict=True))
    return Attention(**sizes, head_dim=8, block_m=block[0], block_n=block[1])


def holds(mask, array):
    array = np.broadcast_to(array, FULL)
    assert (mask.stacked() == array).all()
    assert mask.density == pytest.approx(array.mean())
    assert mask.batch == (1 if (array == array[:1]).all() else FULL[0])
    assert mask.heads == (1 if (array == array[:, :1]).all() else FULL[1])
    assert algebra.is_within_causal(mask) == (not np.triu(array, 1).any())


@given(arrays, st.integers(1, 4), blocks)
def test_an_array_broadcasts_as_for_sdpa(file_of, array, axes, block):
    array = array[(0,) * (4 - axes)]
    problem = fitted_problem(attention(block), mask=file_of(npy(array)))
    holds(mask := problem.masks["output"], array)
    assert mask.key == file_of(npy(np.broadcast_to(array, FULL))).mask(FULL[2:], block).key
    assert pickle.loads(pickle.dumps(mask)).stacked().tolist() == mask.stacked().tolist()
    for layout in range(problem.layouts):
        own = np.broadcast_to(array, FULL).reshape(-1, *FULL[2:])[problem.matrices_of(layout)]
        assert (own == mask.dense()[layout]).all()


@given(arrays, arrays, blocks)
def test_masks_of_any_axes_combine(file_of, x, y, block):
    parts = {"a": file_of(npy(x)), "b": file_of(npy(y))}
    turns = np.where((np.arange(3) % 2 == 0)[:, None, None], x, y)
    for source, array in (
        (Union(**parts), x | y),
        (PerHead(**parts), turns),
        (Intersection(**parts, c=Causal(offset=0)), np.tril(np.broadcast_to(x & y, FULL))),
    ):
        holds(fitted_problem(attention(block), mask=source).masks["output"], array)


@given(arrays, st.integers(0, 9))
def test_a_product_has_a_layout_for_each_matrix(file_of, array, seed):
    array = np.broadcast_to(array, (*array.shape[:2], *FULL[2:]))
    op = MaskedMatmul(batch=2, heads=3, m=1, n=1, k=9, block_m=4, block_n=4, block_k=4)
    weights = Random(sparsity=0.5, seed=seed, per_head=True)
    problem = fitted_problem(op, mask=file_of(npy(array)), weight_mask=weights)
    expected = {"output": array, "weight": weights.mask((11, 9), (4, 4), Stack(heads=3)).dense()}
    for role, mask in problem.masks.items():
        each = mask.dense()[np.arange(6) % mask.heads].reshape(2, 3, *mask.shape)
        assert (each == expected[role]).all()


def test_only_scores_broadcast_and_rows_that_could_be_sequences_are_refused(file_of):
    row, rows = ({"mask": file_of(npy(np.ones((count, 14), bool)))} for count in (1, 2))
    product = {"batch": 2, "heads": 2, "m": 12, "n": 12, "k": 12}
    assert Sddmm(**product).fitted(row) == {"n": 14}
    assert Spmm(**product).fitted(row) == {"m": 1, "k": 14}
    with pytest.raises(UsageError, match=r"one for each sequence.*\(batch, 1, 1, keys\).*q_len=2"):
        attention().fitted(rows)
    assert attention().model_copy(update={"q_len": 2}).fitted(rows) == {"q_len": 2, "kv_len": 14}


def test_equal_partly_filled_blocks_are_kept_once():
    mask = Union(a=Causal(offset=0), b=Causal(offset=-3)).mask((4001, 4001), (16, 16))
    assert (len(mask.partial), len(mask.patterns)) == (250, 1)


def test_patterns_stay_apart_when_their_hashes_collide(monkeypatch):
    monkeypatch.setattr(normal, "_factors", lambda count: np.zeros(count, np.uint64))
    patterns = np.random.default_rng(0).random((5, 6, 7))[[0, 1, 0, 2, 3, 4, 4]] < 0.5
    firsts, own = normal.distinct(patterns)
    assert len(firsts) == 5
    assert (patterns[firsts[own]] == patterns).all()


def test_attention_takes_more_blocks_than_a_product():
    sizes, source = {"batch": 1, "heads": 2}, PerHead(a=Window(local=1), b=Window(local=2))
    with pytest.raises(UsageError, match=r"2 layouts of 6250 x 6250 blocks.* 67,108,864"):
        Sddmm(**sizes, m=10**5, n=10**5, k=8).problem(source, "float32")
    with pytest.raises(UsageError, match=r"60 layouts of 6250 x 6250 blocks.* 2,147,483,648"):
        source.mask((10**5, 10**5), (16, 16), Stack(heads=60))
