"""A chart as plain data. `panels` draws it with matplotlib, and the page in a browser."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.report.scales import Axis

# Six of Okabe and Ito's colours, which most colour-blind readers tell apart, and two more.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6A3D9A", "#8C564B"
GREY, PALE = "#777777", "#C4C4C4"
# The lengths of strokes and gaps, in widths of the line.
DASHES = (), (4, 2), (1, 1.5), (5, 1.5, 1, 1.5), (9, 2.5), (4, 1.5, 1, 1.5, 1, 1.5)
# "baseline" is a pale line and "crosses" its single marks. A "guide" is no measurement.
Kind = Literal["line", "marks", "steps", "baseline", "crosses", "guide", "bars", "cells"]
_ASIDE = "baseline", "crosses", "guide"


@dataclass(frozen=True)
class Series:
    """Points that are drawn alike. One without points is an entry of a legend."""

    label: str  # What its colour stands for.
    x: Sequence[float]
    y: Sequence[float]
    kind: Kind
    colour: int | None = None  # Grey without one.
    dash: int = 0
    marker: int | None = None
    detail: str = ""  # What its dashes and marker stand for, if that is something else.
    low: list[float] | None = None  # The 95% interval, along the axis that has no names.
    high: list[float] | None = None
    points: list[int] | None = None  # The rows that it shows.
    hollow: list[bool] | None = None
    texts: list[str] | None = None
    crossing: float | None = None  # Its break-even sparsity.


@dataclass(frozen=True)
class Panel:
    """One plot. `where` has the words for each key that is fixed in it."""

    where: dict[str, str]
    x: Axis
    y: Axis
    series: list[Series]


@dataclass(frozen=True)
class Chart:
    """Panels under one title."""

    name: str
    title: str
    caption: str
    panels: list[Panel]


def legend(panels: Iterable[Panel]) -> list[Series]:
    """An entry for each colour, then for each kind of dashes, then for baselines and guides."""
    colours: dict[str, Series] = {}
    dashes: dict[str, Series] = {}
    aside: dict[str, Series] = {}
    drawn = [series for panel in panels for series in panel.series]
    looks = {(s.label, s.kind, s.colour, s.dash, s.marker, s.detail): None for s in drawn}
    for label, kind, colour, dash, marker, detail in looks:
        entry = Series(label, (), (), kind, colour, dash, marker)
        if kind in _ASIDE:
            _enter(aside, Series(label, (), (), kind, dash=dash * (kind == "guide")))
        elif detail:
            _enter(colours, Series(label, (), (), "bars" if kind == "marks" else kind, colour))
            _enter(dashes, dataclasses.replace(entry, label=detail, colour=None))
        else:
            _enter(colours, entry)
    return [*colours.values(), *sorted(dashes.values(), key=lambda s: s.dash), *aside.values()]


def _enter(entries: dict[str, Series], entry: Series) -> None:
    """Where a label has both lines and single marks, its entry is a line."""
    if entry.label not in entries or entry.kind in ("line", "baseline"):
        entries[entry.label] = entry
