import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.search.portfolio import TimeTable

SIZES = np.array([[1.0], [4], [16], [64]])


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.05, 0.3]))
def test_the_cover_is_the_smallest_and_each_swept_size_gets_one_within_the_share(seed, within):
    rng = np.random.default_rng(seed)
    times = rng.uniform(1, 1.6, (4, 6))
    times[:, 1:] += rng.choice([0, 0, 0, np.inf, np.nan], (4, 5))
    table = TimeTable(SIZES, times)
    chosen, good = table.cover(within), times <= (1 + within) * np.nanmin(times, 1, keepdims=True)
    assert all(good[at, table.order_at(size, chosen)[0]] for at, size in enumerate(SIZES))
    smaller = itertools.combinations(range(6), len(chosen) - 1)
    assert not any(good[:, list(some)].any(1).all() for some in smaller)


def test_a_size_in_between_goes_by_its_ratio_to_the_swept_ones():
    table = TimeTable(SIZES, np.array([[1, 2, 3], [1, 2, 3], [2, 1, 3], [2, 1, np.inf]]))
    chosen = table.cover(0.05)
    assert sorted(chosen) == [0, 1]
    found = [table.order_at(np.array([size]), chosen) for size in (0, 7.9, 8.1, 1e6)]
    assert found == [[0, 1, 2], [0, 1, 2], [1, 0, 2], [1, 0]]


def test_a_held_out_size_has_no_say_in_its_own_choice():
    times = np.array([[1, 2, 9], [1, 2, 9], [np.inf, 1.5, 1], [np.nan, 1, 9]])
    sizes = np.array([[1.0], [2], [5], [64]])
    # At 5 the first choice fails, and the next one is taken.
    np.testing.assert_array_equal(TimeTable(sizes, times).held_out_losses(0), [0, 0, 0.5, 8])
    times[1, 0] = np.nan  # A budget has left it untried.
    assert np.isnan(TimeTable(sizes, times).held_out_losses(0)[1])
