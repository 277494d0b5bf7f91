"""Which queries a mask's rows stand for, and what `tuned` refuses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.masks.compound import Intersection, PerHead
from orchestrator.masks.function import Function
from orchestrator.masks.mask import Stack
from orchestrator.masks.patterns import BigBird, Dense, Window
from orchestrator.masks.token_patterns import Causal, Document
from orchestrator.ops.attention import Attention
from orchestrator.ops.masked_matmul import Spmm
from orchestrator.ops.strict import check_masks
from orchestrator.util.errors import UsageError
from tests.masks.saving import npy

KEEP = np.tri(12, dtype=bool)
NOISE = np.random.default_rng(0).standard_normal(KEEP.shape)
PRODUCT = {"batch": 2, "heads": 2, "m": 12, "n": 12, "k": 12}
NAMES = "causal", "window", "bigbird", "document", "both", "per_head", "rule", "blocks"


def attention(**keys):
    sizes = {"batch": 2, "heads": 2, "q_len": 12, "kv_len": 12, "head_dim": 8}
    return Attention(**sizes | {"block_m": 4, "block_n": 4} | keys)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "rules.py"
    path.write_text("def near(head, i, j):\n    return abs(i - j) <= head\n")
    made = (
        Causal(offset=0),
        Window(local=2),
        BigBird(**{"local": 1, "global": 1, "random": 1, "seed": 0}),
        Document(lengths=None, count=3, seed=0, causal=True),
        Intersection(a=Window(local=2), b=Causal(offset=1)),
        PerHead(a=Window(local=1), b=Dense()),
        Function(function=f"{path}:near", unit="element", args={}),
        Function(function=f"{path}:near", unit="block", args={}),
    )
    return dict(zip(NAMES, made, strict=True))


@settings(max_examples=6)
@given(st.integers(1, 23))
@pytest.mark.parametrize("name", NAMES)
def test_queries_at_an_offset_get_their_rows_of_the_whole_mask(sources, name, queries):
    whole = sources[name].mask((23, 23), (4, 4), Stack(heads=2)).dense()
    for offset, first in (("end", 23 - queries), ((23 - queries) // 2,) * 2):
        op = attention(q_len=queries, kv_len=23, q_offset=offset)
        problem = op.problem(sources[name], "float32")
        expected = whole[:, first : first + queries]
        assert (problem.masks["output"].dense() == expected).all()
        if problem.formula:
            i, j = np.indices((queries, 23))
            assert (eval(problem.formula, {"i": i, "j": j}) == expected).all()


def check(op, mask):
    fitted = op.model_copy(update=op.fitted({"mask": mask}))
    check_masks(fitted, op.model_dump(), {"mask": mask}, 4)
    return fitted.problem(mask, "float32").density


@pytest.mark.parametrize("name", NAMES)
def test_tuned_needs_an_offset_for_fewer_queries_than_keys(sources, name):
    with pytest.raises(UsageError, match=r"fewer queries than keys \(1 and 12\).*op.q_offset=end"):
        check(attention(q_len=1), sources[name])
    assert check(attention(q_len=1, q_offset=0), sources[name]) > 0
    assert check(attention(), sources[name]) > 0


def test_tuned_needs_none_where_the_rows_are_settled(file_of):
    last = file_of(npy(KEEP[-1:]))
    for mask in (Dense(), Causal(offset=11), last, Intersection(a=last, b=Causal(offset=11))):
        assert check(attention(q_len=1), mask) == 1
    with pytest.raises(UsageError, match="more queries than keys"):
        check(attention(kv_len=4, q_offset="end"), Dense())


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.where(KEEP, NOISE, -np.inf), "holds a bias"),
        (NOISE, "additive=true"),
        (np.zeros((12, 12)), "additive=true"),
        (KEEP[:5], "for 5 queries, and the arrays have 12"),
        (np.stack([KEEP] * 3), "for 3 heads, and the arrays have 2"),
        (np.stack([KEEP] * 3)[:, None], "for 3 sequences, and the arrays have 2"),
    ],
)
def test_tuned_refuses_what_attention_would_get_wrong(file_of, array, cause):
    for mask in (file := file_of(npy(array)), Intersection(a=file, b=Dense())):
        with pytest.raises(UsageError, match=cause):
            check(attention(), mask)


def test_tuned_takes_weights_and_plain_additive_masks(file_of):
    assert check(Spmm(**PRODUCT), file_of(npy(NOISE * KEEP))) == KEEP.mean()
    assert check(attention(), file_of(npy(NOISE * KEEP), additive=False)) == KEEP.mean()
    for array in (KEEP * 1.0, np.where(KEEP, 0, -1e4)):
        assert check(attention(), file_of(npy(array))) == KEEP.mean()
