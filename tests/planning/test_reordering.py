import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.planning.reordering import reordered, unions
from orchestrator.planning.similarity import count, packed


def columns_of_groups(grid, height=64):
    bits = packed(grid)
    return count(unions(bits, reordered(bits, height), height))


@given(
    st.integers(0, 300),
    st.integers(1, 200),
    st.sampled_from([0, 0.01, 0.3, 1]),
    st.integers(1, 64),
    st.integers(0, 99),
)
def test_an_order_has_each_row_once_and_is_always_the_same(rows, columns, density, height, seed):
    bits = packed(np.random.default_rng(seed).random((rows, columns)) < density)
    order = reordered(bits, height)
    assert sorted(order) == list(range(rows))
    assert (order == reordered(bits.copy(), height)).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dilation", [1, 4])
def test_a_shuffled_band_is_found_again(dilation, seed):
    i, j = np.random.default_rng(seed).permuted([range(2048)] * 2, axis=1)
    offsets = i[:, None] - j
    grid = (abs(offsets) <= 100 * dilation) & (offsets % dilation == 0)
    assert columns_of_groups(grid).mean() < 1.1 * (200 + 64)


@pytest.mark.parametrize(("sides", "reach"), [((48, 48), 4), ((8, 16, 16), 2)])
def test_neighbourhoods_become_squares_and_cubes(sides, reach):
    places = np.indices(sides).reshape(len(sides), -1)
    grid = (abs(places[:, :, None] - places[:, None, :]) <= reach).all(axis=0)
    assert columns_of_groups(grid).mean() <= (64 ** (1 / len(sides)) + 2 * reach) ** len(sides)
