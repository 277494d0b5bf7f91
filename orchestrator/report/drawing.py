"""A chart as plain data. `figures` draws it on paper, and the page in a browser."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.engine.result import Row
from orchestrator.report import curves
from orchestrator.report.curves import Lines, count_of, label_of, mark_of, telling, text_of

# Six of Okabe and Ito's colours, which most colour-blind readers tell apart, and two more.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6A3D9A", "#8C564B"
# What sets lines apart is shown by colour in this order, as far as the colours go.
_BY_COLOUR = "backend", "block", "mask", "plan", "tuning"
Kind = Literal["line", "marks", "steps", "dashed", "crosses", "guide", "bars", "cells"]


@dataclass(frozen=True)
class Axis:
    """The x or y axis of a panel."""

    label: str
    scale: Literal["linear", "log", "share"] = "linear"
    names: list[str] | None = None  # Its values then count these.
    limits: tuple[float, float] | None = None
    ticks: list[float] | None = None


@dataclass(frozen=True)
class Series:
    """Points that are drawn alike."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    kind: Kind
    colour: int | None = None  # Grey without one.
    low: list[float] | None = None  # The 95% interval, along the axis that has no names.
    high: list[float] | None = None
    points: list[int] | None = None  # The rows that it shows.
    hollow: list[bool] | None = None
    texts: list[str] | None = None
    crossing: float | None = None  # Its break-even sparsity.


@dataclass(frozen=True)
class Panel:
    """One plot, for the values in `where`."""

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


@dataclass(frozen=True)
class Sheet:
    """The lines of one panel, each with its label and colour."""

    where: dict[str, str]
    lines: list[tuple[str, int, list[Row]]]

    @property
    def rows(self) -> list[Row]:
        return [row for _, _, line in self.lines for row in line]


def sheets(lines: Lines, axes: Sequence[str], x: str = "") -> list[Sheet]:
    """No two lines of a sheet have one colour, unless all are single marks."""
    keys = [axis for axis in axes if axis != x]
    heads = curves.heads_of(lines, keys)
    loose = all(len(line) == 1 for line in lines)
    coloured: list[str] = []
    for key in telling(heads, sorted(keys, key=_rank)):
        if count_of(heads, [*coloured, key]) <= len(COLOURS) and (key != "op" or not coloured):
            coloured.append(key)
    # Marks that no line joins need a panel only where their kind differs.
    rest = [k for k in keys if not loose or count_of(heads, [k]) <= len(COLOURS)]
    apart = telling(heads, rest, coloured)
    colours: dict[object, int] = {}
    found: dict[object, Sheet] = {}
    for head, line in zip(heads, lines, strict=True):
        colour = colours.setdefault(mark_of(head, coloured), len(colours))
        sheet = found.setdefault(mark_of(head, apart), Sheet(where_of(head, apart), []))
        sheet.lines.append((label_of(head, coloured) or "kernel", colour, line))
    return [_merged(sheet) if loose else sheet for sheet in found.values()]


def where_of(row: Row, keys: Sequence[str]) -> dict[str, str]:
    return {key: text_of(row[key]) for key in keys if row.get(key) is not None}


def _rank(key: str) -> tuple[bool, int]:
    """Ops share no scale, so they are the last to share a panel."""
    return key == "op", _BY_COLOUR.index(key) if key in _BY_COLOUR else len(_BY_COLOUR)


def _merged(sheet: Sheet) -> Sheet:
    by_colour: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for label, colour, line in sheet.lines:
        by_colour[label, colour] += line
    return Sheet(sheet.where, [(*key, line) for key, line in by_colour.items()])


def log_axis(label: str, values: Sequence[float], reach: Sequence[float] = ()) -> Axis:
    """`reach` are the ends of intervals. A wild one leaves the panel, and doesn't flatten it."""
    low, high = min(values), max(values)
    low, high = max(min([low, *reach]), low / 2) / 1.15, min(max([high, *reach]), high * 2) * 1.15
    return Axis(label, "log", limits=(low, high), ticks=_log_ticks(low, high))


def number_axis(label: str, values: Sequence[float]) -> Axis:
    distinct = sorted(set(values))
    if distinct[0] <= 0 or distinct[-1] < 4 * distinct[0]:
        return Axis(label)
    axis = log_axis(label, distinct)
    gaps = (b / a for a, b in itertools.pairwise(distinct))
    legible = min(gaps) > (distinct[-1] / distinct[0]) ** (1 / 9)
    return Axis(label, "log", limits=axis.limits, ticks=distinct if legible else axis.ticks)


def _log_ticks(low: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks: list[float] = []
    fine = [n / 10 for n in (*range(10, 20), *range(20, 50, 2), *range(50, 100, 5))]
    for steps in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), fine):
        ticks = [t for d in decades for s in steps if low <= (t := float(f"{s}e{d}")) <= high]
        if len(ticks) >= (4 if steps == (1,) else 3):
            break
    return ticks[:: -(-len(ticks) // 8) or 1]
