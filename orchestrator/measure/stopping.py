"""When there are enough samples."""

import math
import statistics
from collections.abc import Sequence

from orchestrator.measure.records import MeasureSettings

# However slow a call is, it is timed this often.
FEWEST_SAMPLES = 3
_CLEARLY_SLOWER = 1.2
# A device stays busy if fewer than one sample in so many is undisturbed, over such a stretch.
_ONE_IN = 3
_PATIENCE_S = 1.0
_PATIENCE_ROUNDS = 8
_SLOW_CALLS_S = 20  # After so long, the fewest rounds are enough to tell.


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median from order statistics, whatever the distribution.

    Below six samples there is none, and this gives their range.
    """
    ordered, n = sorted(samples), len(samples)
    # The count of samples below the median is binomial. The normal approximation to its
    # quantile, rounded down, errs on the wide side.
    skip = max(0, math.floor((n - 1 - 1.96 * math.sqrt(n)) / 2))
    return ordered[skip], ordered[-1 - skip]


def is_precise(samples: Sequence[float], settings: MeasureSettings) -> bool:
    if len(samples) < settings.min_samples:
        return False
    median = statistics.median(samples)
    reach = max(abs(end - median) for end in median_interval(samples))
    return reach <= settings.precision * median


def is_loser(samples: Sequence[float], best_us: float) -> bool:
    """Noise only ever adds time, so this goes by the fastest sample."""
    return len(samples) >= FEWEST_SAMPLES and min(samples) > _CLEARLY_SLOWER * best_us


def should_give_up(undisturbed: int, rounds: int, elapsed: float) -> bool:
    """Whether the device stays busy."""
    enough = FEWEST_SAMPLES if elapsed >= _SLOW_CALLS_S else _PATIENCE_ROUNDS
    return rounds >= enough and elapsed >= _PATIENCE_S and _ONE_IN * undisturbed < rounds


def longest_s(settings: MeasureSettings) -> float:
    """That sampling can take, unless single calls are slow."""
    return _ONE_IN * settings.max_time + _PATIENCE_S


def should_stop(
    series: Sequence[Sequence[float]], rounds: int, elapsed: float, settings: MeasureSettings
) -> bool:
    """`series` has each runnable's clean samples. Disturbed rounds and their time don't count."""
    if elapsed >= settings.max_time:
        return rounds >= FEWEST_SAMPLES
    return elapsed >= settings.min_time and all(is_precise(s, settings) for s in series)
