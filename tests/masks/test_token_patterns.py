"""Each pattern against its definition, asked one pair of tokens at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.masks.token_patterns import Dilated, Neighbourhood, Prefix, Sliding
from orchestrator.ops.attention import Attention
from orchestrator.util.errors import UsageError

blocks = st.tuples(st.integers(1, 9), st.integers(1, 9))
small = st.integers(1, 12)


def follows(source, rule, block, queries, keys=30):
    """With the queries as the first tokens, and as the last."""
    for offset, first in ((None, 0), ("end", keys - queries)):
        sizes = {"q_len": queries, "kv_len": keys, "block_m": block[0], "block_n": block[1]}
        op = Attention(batch=1, heads=1, head_dim=8, q_offset=offset, **sizes)
        problem = op.problem(source, "float32")
        expected = [[rule(first + i, j) for j in range(keys)] for i in range(queries)]
        assert problem.masks["output"].dense()[0].tolist() == expected
        if problem.formula:
            i, j = np.indices((queries, keys))
            assert eval(problem.formula, {"i": i, "j": j}).tolist() == expected


@given(small, st.integers(0, 9), st.booleans(), blocks, st.integers(1, 30))
def test_a_sliding_window_with_sinks(window, sinks, causal, block, queries):
    def rule(i, j):
        return (abs(i - j) < window or j < sinks) and (j <= i or not causal)

    follows(Sliding(window=window, sinks=sinks, causal=causal), rule, block, queries)


@given(small, small, st.booleans(), blocks, st.integers(1, 30))
def test_a_dilated_window(window, dilation, causal, block, queries):
    def rule(i, j):
        return abs(i - j) < window and (i - j) % dilation == 0 and (j <= i or not causal)

    follows(Dilated(window=window, dilation=dilation, causal=causal), rule, block, queries)


@given(st.integers(0, 40), blocks, st.integers(1, 30))
def test_a_prefix(length, block, queries):
    follows(Prefix(length=length), lambda i, j: j <= i or j < length, block, queries)


def test_a_prefix_for_each_sequence_sets_the_batch():
    source, (i, j) = Prefix(length=[0, 5, 9]), np.indices((12, 12))
    assert source.extent((4, 4)).batch == 3
    expected = [[(j <= i) | (j < length)] for length in (0, 5, 9)]
    assert np.array_equal(source.mask((12, 12), (4, 4)).stacked(), expected)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5)), min_size=2, max_size=3), blocks)
def test_a_neighbourhood_keeps_its_size_at_the_borders(axes, block):
    sides, window = map(list, zip(*axes, strict=True))
    places = list(np.ndindex(*sides))

    def nearest(place, side, width):
        """Of two that are equally far, the earlier."""
        return sorted(range(side), key=lambda other: (abs(other - place), other))[:width]

    def rule(i, j):
        return all(
            k in nearest(q, *axis) for q, k, axis in zip(places[i], places[j], axes, strict=True)
        )

    source = Neighbourhood(grid=[None, *sides[1:]], window=window)
    follows(source, rule, block, (len(places) + 1) // 2, len(places))
    cut_short = len(places) - len(places) // sides[0] // 2
    follows(source, rule, block, cut_short, cut_short)
    assert Neighbourhood(grid=sides, window=window).extent(block)[2:4] == (len(places),) * 2


def test_a_grid_that_does_not_fit_gets_its_cause():
    with pytest.raises(UsageError, match="100 tokens don't fill a grid"):
        Neighbourhood(grid=[6, 16], window=[3, 3]).mask((100, 100), (4, 4))
    with pytest.raises(ValueError, match="a side for each"):
        Neighbourhood(grid=[4, 16], window=[3])
    with pytest.raises(ValueError, match="only the first side"):
        Neighbourhood(grid=[4, None], window=[3, 3])
