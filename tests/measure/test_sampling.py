import math

import pytest

from orchestrator.measure.sampling import is_precise, median_interval, should_stop
from tests import support

SETTINGS = support.QUICK.model_copy(
    update={"precision": 0.02, "min_samples": 10, "min_time": 1, "max_time": 5}
)
STEADY, SPREAD = [100, 101] * 10, [100, 150] * 10


@pytest.mark.parametrize("n", [*range(6, 80), 500, 2001])
def test_the_interval_covers_the_median_95_times_in_100_and_is_not_much_wider(n):
    def coverage(skip):
        return sum(math.comb(n, below) for below in range(skip + 1, n - skip)) / 2**n

    low, high = median_interval(range(n))
    assert low == n - 1 - high
    assert coverage(low) >= 0.95 > coverage(low + 2)


def test_outliers_do_not_widen_the_interval():
    assert is_precise([*STEADY, 9000, 1], SETTINGS)
    assert not is_precise(SPREAD, SETTINGS)
    assert not is_precise(STEADY[:9], SETTINGS)


def test_sampling_ends_on_evidence_from_every_runnable_or_when_time_is_up():
    assert should_stop([STEADY, STEADY], 20, 1.5, SETTINGS)
    assert not should_stop([STEADY, STEADY], 20, 0.5, SETTINGS)
    assert not should_stop([STEADY, SPREAD], 20, 1.5, SETTINGS)
    assert not should_stop([STEADY, []], 20, 1.5, SETTINGS)
    assert should_stop([STEADY, SPREAD], 20, 5, SETTINGS)
    assert not should_stop([[1, 1]], 2, 60, SETTINGS)
