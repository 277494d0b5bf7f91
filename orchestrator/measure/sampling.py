"""Times calls in turns, drops the disturbed samples, and takes others in their place."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.measure.bench import Bench, Sample
from orchestrator.measure.records import MeasureSettings, Timing, Untimed
from orchestrator.measure.stopping import (
    is_loser,
    is_precise,
    median_interval,
    should_give_up,
    should_stop,
)
from orchestrator.runtime.calls import Call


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

    @property
    def kept(self) -> list[float]:
        """A call that waits for its GPU has only exposed samples. Its time is then noisy."""
        return self.clean or self.exposed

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
        return [_timing(own, rounds, bench.timer, settings, lost) for own in series]


def _timing(
    series: _Series, rounds: int, timer: str, settings: MeasureSettings, cut_short: bool
) -> Timing:
    return Timing(
        samples_us=tuple(series.kept),
        interval_us=median_interval(series.kept),
        timer=timer,
        noisy=not is_precise(series.clean, settings),
        dropped=rounds - len(series.clean),
        cut_short=cut_short,
    )
