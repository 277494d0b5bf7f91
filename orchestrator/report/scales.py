"""An axis of a chart, with its limits and ticks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

MOST_NAMES = 24  # That one axis can show.
_MOST_TICKS = 8
_MARGIN = 1.06


@dataclass(frozen=True)
class Axis:
    """The x or y axis of a panel."""

    label: str
    scale: Literal["linear", "log", "share"] = "linear"
    names: list[str] | None = None  # Its values then count these.
    limits: tuple[float, float] | None = None
    ticks: list[float] | None = None  # Within those limits. Others get ticks of their own.


def log_axis(label: str, values: Sequence[float], reach: Sequence[float] = ()) -> Axis:
    """It ends on a tick, and has one at 1 if that is within it.

    `reach` are the ends of intervals. A wild one leaves the panel, and doesn't flatten it.
    """
    low, high = min(values), max(values)
    low = max(min([low, *reach]), low / 2) / _MARGIN**2
    high = min(max([high, *reach]), high * 2) * _MARGIN
    ticks = log_ticks(low, high)
    return Axis(label, "log", limits=(low, ticks[-1]), ticks=ticks)


def number_axis(label: str, values: Sequence[float]) -> Axis:
    """For a swept number. Its values are the ticks, where they are few and far enough apart."""
    distinct = sorted(set(values))
    if distinct[0] <= 0 or distinct[-1] < 4 * distinct[0]:
        return Axis(label, ticks=distinct if 1 < len(distinct) <= 3 else None)
    low, high = distinct[0] / _MARGIN**2, distinct[-1] * _MARGIN**2
    ticks = distinct if _are_apart(distinct, high / low) else log_ticks(low, high)[:-1]
    return Axis(label, "log", limits=(low, high), ticks=ticks)


def share_axis(label: str, values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    margin = 0.04 * (high - low) or 0.05
    return Axis(label, "share", limits=(low - margin, high + margin))


def log_ticks(low: float, high: float) -> list[float]:
    """The finest round numbers that stay apart, from `low` to the first that reaches `high`."""
    for numbers in _round_numbers(low, high):
        rounded = [float(f"{number:.12g}") for number in numbers]
        top = next(number for number in rounded if number >= high)
        ticks = [number for number in rounded if low <= number <= top]
        is_anchored = 1 in ticks or not low <= 1 <= high
        if len(ticks) <= _MOST_TICKS and is_anchored and _are_apart(ticks, top / low):
            break
    return ticks


def _round_numbers(low: float, high: float) -> Iterator[list[float]]:
    """Ever coarser series, each of which reaches past both ends."""
    if high < 4 * low:
        unit = 10.0 ** math.floor(math.log10((high - low) or high) - 1)
        for step in (unit * factor for factor in (2, 5, 10, 20)):
            yield [step * n for n in range(int(low / step), int(high / step) + 2)]
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    for factors in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3)):
        yield [factor * 10.0**power for power in range(first, last + 1) for factor in factors]
    for stride in itertools.count(1):
        yield [10.0**power for power in range(first - first % stride, last + stride, stride)]


def _are_apart(ticks: Sequence[float], span: float) -> bool:
    return all(b / a > span ** (1 / 12) for a, b in itertools.pairwise(ticks))
