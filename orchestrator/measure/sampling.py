"""Times calls in turns until there are enough samples, and replaces the disturbed ones."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.measure.bench import Bench, Sample
from orchestrator.measure.records import MeasureSettings, Timing, Untimed
from orchestrator.runtime.launcher import Call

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


@dataclass
class _Series:
    """The samples of one call."""

    clean: list[float] = field(default_factory=list)
    exposed: list[float] = field(default_factory=list)  # The host's launches show in these.
    disturbances: Counter[str] = field(default_factory=Counter)

    def add(self, sample: Sample) -> None:
        if sample.disturbance:
            self.disturbances[sample.disturbance] += 1
        else:
            (self.exposed if sample.exposed else self.clean).append(sample.time_us)

    def timing(self, rounds: int, timer: str, settings: MeasureSettings, cut_short: bool) -> Timing:
        """A call that waits for its GPU has only exposed samples. Its time is then noisy."""
        kept, noisy = tuple(self.clean or self.exposed), not is_precise(self.clean, settings)
        dropped = rounds - len(self.clean)
        return Timing(kept, median_interval(kept), timer, noisy, dropped, cut_short=cut_short)

    @property
    def undisturbed(self) -> int:
        return len(self.clean) + len(self.exposed)


def time_in_turns(
    bench: Bench, calls: Sequence[Call], settings: MeasureSettings, best_us: float = math.inf
) -> Sequence[Timing | Untimed]:
    """All get a time, or none does. This ends early where all are clearly slower than `best_us`."""
    bench.warm_up(calls)
    series = [_Series() for _ in calls]
    started, rounds = time.monotonic(), 0
    while True:
        for samples in bench.rounds(calls):
            for own, sample in zip(series, samples, strict=True):
                own.add(sample)
            rounds += 1
        elapsed, worst = time.monotonic() - started, min(series, key=lambda own: own.undisturbed)
        clean, good = [own.clean for own in series], worst.undisturbed
        lost = all(is_loser(samples, best_us) for samples in clean)
        if should_give_up(good, rounds, elapsed):
            if good < settings.min_samples:
                ((cause, _),) = worst.disturbances.most_common(1)
                return [Untimed(f"{cause} in {rounds - good} of {rounds} samples")] * len(calls)
        elif not (lost or should_stop(clean, good, elapsed * good / rounds, settings)):
            continue
        return [own.timing(rounds, bench.timer, settings, lost) for own in series]
