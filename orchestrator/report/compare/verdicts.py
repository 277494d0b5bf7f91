"""Says whether a time has changed. docs/comparing.md gives the method.

All sums are of logarithms, in which twice and half the time are equally far.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.engine.result import Row
from orchestrator.report.compare.matching import Pair
from orchestrator.util.errors import Status

Word = Literal[
    "slower", "broken", "ambiguous", "faster", "fixed", "same", "failed", "only in A", "only in B"
]

# The least that two runs are taken to differ by, as a standard deviation.
_LEAST_NOISE = {"cpu": 0.03, "cuda": 0.007}
# And of each gap between a call's launches on a GPU. A run's gaps all err the same way.
_GAP_NOISE_US = 0.2
_SIGMAS = 2.58  # 99%, because a sweep has many points.
_FEWEST_SAMPLES = 6  # Fewer give a median no interval.
_ENOUGH_POINTS = 6  # To tell their scatter from a change in some of them.
_MAD = 1.4826
_OF_BASELINE = "baseline", "device_model", "threads", "dtype", "op", "seq_len", "heads", "batch"


@dataclass(frozen=True)
class Verdict:
    """Whether a pair's time has changed, and by how much."""

    pair: Pair
    word: Word
    change: float | None = None  # B's time over A's, less 1.
    interval: tuple[float, float] | None = None
    note: str = ""


def noise_of(pairs: Sequence[Pair]) -> float:
    """How far a kernel's time strays from run to run, as a standard deviation."""
    timed = [(p.a, p.b) for p in pairs if p.a and p.b and p.a["time_us"] and p.b["time_us"]]
    devices = {row.get("device") for pair in timed for row in pair}
    least = max((_LEAST_NOISE.get(str(kind), _LEAST_NOISE["cpu"]) for kind in devices), default=0)
    timed = [(a, b) for a, b in timed if not _is_one_measurement(a, b)]
    controls = [found for a, b in timed if (found := _control(a, b)) is not None]
    estimates = [_scatter(controls)] if controls else []
    if len(timed) >= _ENOUGH_POINTS:
        # Either errs upwards: a library's times vary too, and kernels may really have changed.
        estimates.append(_scatter([math.log(b["time_us"] / a["time_us"]) for a, b in timed]))
    return max(least, min(estimates, default=0))


def judged(pair: Pair, noise: float, threshold: float) -> Verdict:
    a, b = pair.a, pair.b
    if not (a and b):
        return Verdict(pair, "only in A" if a else "only in B")
    if cause := _disturbance(a, b):
        return Verdict(pair, "ambiguous", note=cause)
    if not (a["time_us"] and b["time_us"]):
        works = [bool(row["time_us"]) or row["status"] == Status.OK for row in (a, b)]
        failed = a if works[1] else b
        word: Word = "broken" if works[0] else "fixed" if works[1] else "failed"
        cause = "" if failed["status"] == Status.OK else f"{failed['status']}: {failed['error']}"
        return Verdict(pair, word, note=cause)
    if _is_one_measurement(a, b):
        return Verdict(pair, "same", 0.0, note="one measurement: cache=refresh takes another")
    change = math.log(b["time_us"] / a["time_us"])
    reach = _SIGMAS * math.hypot(noise, _own_error(a), _own_error(b))
    # What the baseline shows too may be the machine's doing.
    drift = _control(a, b) or 0.0
    drift = min(max(drift, min(change, 0)), max(change, 0))
    low = math.expm1(change - max(drift, 0) - reach)
    high = math.expm1(change - min(drift, 0) + reach)
    note = ""
    if min(a["samples"] or 0, b["samples"] or 0) < _FEWEST_SAMPLES:
        word, note = "ambiguous", f"under {_FEWEST_SAMPLES} samples"
    elif low > 0 or high < 0:
        word = "slower" if low > 0 else "faster"
    elif high <= threshold and low >= 1 / (1 + threshold) - 1:
        word = "same"
    else:
        word, moved = "ambiguous", math.expm1(_control(a, b) or 0)
        note = f"the baseline moved by {moved:+.1%}" if abs(change) > reach else ""
    return Verdict(pair, word, math.expm1(change), (low, high), note)


def is_regression(verdict: Verdict, threshold: float) -> bool:
    slower = verdict.word == "slower" and (verdict.change or 0) > threshold
    return slower or verdict.word == "broken"


def _disturbance(a: Row, b: Row) -> str | None:
    """Why two working points have no times to compare, where a busy device is the cause."""
    if not (a["status"] == b["status"] == Status.OK and (a.get("disturbed") or b.get("disturbed"))):
        return None
    if not (a["time_us"] and b["time_us"]):
        return "a busy device left it no time"
    return "a busy CPU left it fewer threads" if a["threads"] != b["threads"] else None


def _own_error(row: Row) -> float:
    """What is doubtful about this time, and not about all of its sweep."""
    gaps = max((row["launches"] or 0) - 1, 0) if row.get("device") == "cuda" else 0
    samples = math.log1p((row["time_ci_us"] or 0) / row["time_us"]) / 1.96
    return math.hypot(samples, gaps * _GAP_NOISE_US / row["time_us"])


def _is_one_measurement(a: Row, b: Row) -> bool:
    return all(a[key] == b[key] for key in ("time_us", "time_ci_us", "baseline_time_us"))


def _control(a: Row, b: Row) -> float | None:
    """The change of the library's time, where it did the same work on the same kind of device."""
    same = all(a.get(key) == b.get(key) for key in _OF_BASELINE)
    same &= len({a.get("baseline_name"), b.get("baseline_name")} - {None}) < 2
    if same and a["baseline"] == "library" and a["baseline_time_us"] and b["baseline_time_us"]:
        return math.log(b["baseline_time_us"] / a["baseline_time_us"])
    return None


def _scatter(changes: Sequence[float]) -> float:
    """About their median, where there are enough to have one.

    Few changes often look steadier than they are, so it is widened about as Student's t would.
    """
    middle = statistics.median(changes) if len(changes) >= _ENOUGH_POINTS else 0
    doubt = 1 + 4 / max(len(changes), 3)
    return doubt * _MAD * statistics.median(abs(change - middle) for change in changes)
