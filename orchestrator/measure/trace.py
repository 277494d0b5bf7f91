"""Reads the times of calls from a trace of a GPU's activity."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Activity(NamedTuple):
    """A kernel or a copy in the trace."""

    start_us: float
    end_us: float
    name: str


def spans_between_markers(activities: Iterable[Activity], marker: str) -> list[float]:
    """The time of the work between each pair of kernels that have `marker` in their name.

    An incomplete trace gives fewer spans.
    """
    spans = []
    inside: list[Activity] | None = None
    for activity in sorted(activities):
        if marker not in activity.name:
            if inside is not None:
                inside.append(activity)
        elif inside is None:
            inside = []
        else:
            if inside:
                spans.append(_span(inside))
            inside = None
    return spans


def _span(call: Sequence[Activity]) -> float:
    """From the first start to the last end, so the gaps between launches count.

    The gap after a memset doesn't. Tracing stretches it, which would make cuBLAS look slower.
    """
    latest, skipped = call[0], 0.0
    for activity in call[1:]:
        if latest.name.startswith("Memset"):
            skipped += max(0.0, activity.start_us - latest.end_us)
        latest = max(latest, activity, key=lambda a: a.end_us)
    return latest.end_us - call[0].start_us - skipped
