import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.masks import algebra
from orchestrator.masks.base import Pattern
from orchestrator.masks.compound import Intersection, Union
from orchestrator.masks.mask import Stack
from orchestrator.masks.patterns import Fixed, Longformer, Random, Window
from orchestrator.masks.token_patterns import Causal
from tests import support
from tests.products import Drawn

BLOCKS = st.tuples(st.integers(1, 9), st.integers(1, 9))
PLAIN = st.sampled_from(
    [
        support.STRIDE,
        Window(local=2),
        Causal(offset=-3),
        Fixed(**{"local": 3, "global": 1}),
        Longformer(**{"local": 2, "global": 1, "dilation": 2}),
    ]
)


@given(
    PLAIN | st.builds(Union, a=PLAIN, b=PLAIN) | st.builds(Intersection, a=PLAIN, b=PLAIN), BLOCKS
)
def test_a_formula_keeps_what_its_mask_does(source, block):
    i, j = np.indices((41, 57))
    assert (
        eval(source.formula(block), {"i": i, "j": j}) == source.mask(i.shape, block).dense()
    ).all()


@pytest.mark.parametrize(
    "rule",
    [
        np.equal,
        lambda i, j: np.where(i < j, True, False),
        lambda i, j: i < j.max(),
        lambda i, j: 0 < i < j,
    ],
)
def test_what_takes_more_than_arithmetic_has_no_formula(rule):
    class Own(Pattern):
        def keeps(self, i, j):
            return rule(i, j)

    assert Own().formula((4, 4)) is None
    assert Union(a=Window(local=1), b=Random(sparsity=0.5, seed=0)).formula((4, 4)) is None


@given(BLOCKS, BLOCKS, st.booleans())
def test_other_blocks_hold_the_same_elements(block, other, per_head):
    mask = Drawn(blocks=0.5, elements=0.9, per_head=per_head).mask((30, 23), block, Stack(heads=2))
    changed = algebra.reblocked(mask, other)
    assert changed.block == other
    assert (changed.dense() == mask.dense()).all()
