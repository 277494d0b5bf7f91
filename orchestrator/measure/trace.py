"""Reads the times of calls from a trace of a GPU's activity."""

from collections.abc import Iterable
from typing import NamedTuple


class Activity(NamedTuple):
    start_us: float
    end_us: float
    is_marker: bool


def spans_between_markers(activities: Iterable[Activity]) -> list[float]:
    """For each pair of markers, the time from the first start to the last end between them.

    So the gaps between a call's launches count. An incomplete trace gives fewer spans.
    """
    spans = []
    inside: list[Activity] | None = None
    for activity in sorted(activities):
        if not activity.is_marker:
            if inside is not None:
                inside.append(activity)
        elif inside is None:
            inside = []
        else:
            if inside:
                spans.append(max(a.end_us for a in inside) - inside[0].start_us)
            inside = None
    return spans
