"""Draws charts for paper, with matplotlib."""

import dataclasses
import io
import logging
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from orchestrator.report.drawing import COLOURS, Axis, Chart, Panel, Series

logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It announces its font cache.

from matplotlib import rc_context  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.lines import Line2D  # noqa: E402
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator  # noqa: E402

PANELS_A_FIGURE = 6
_MARKERS = "osD^vPX*"
_GREY = "#777777"
_CROWD = 300  # With more marks than this, they are small and pale, and have no whiskers.
_MOST_TICKS, _MOST_TEXTS = 24, 12
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a label is the user's text.
    "text.usetex": False,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "kernelsweep",
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def pages(chart: Chart) -> list[Chart]:
    """One for each figure."""
    firsts = range(0, len(chart.panels), PANELS_A_FIGURE)
    return [
        dataclasses.replace(
            chart,
            name=f"{chart.name}-{number}" if number > 1 else chart.name,
            title=chart.title + f" ({number} of {len(firsts)})" * (len(firsts) > 1),
            panels=chart.panels[first : first + PANELS_A_FIGURE],
        )
        for number, first in enumerate(firsts, start=1)
    ]


@rc_context(_STYLE)
def draw(chart: Chart, setting: str, formats: Sequence[str], dpi: int) -> dict[str, bytes]:
    """Files by name. A panel is as wide as a column of a paper."""
    columns = min(len(chart.panels), 2 if len(chart.panels) == 4 else 3)
    lines = math.ceil(len(chart.panels) / columns)
    names = max((panel.y.names or [] for panel in chart.panels), key=len)
    width = columns * ((3.3 if columns > 1 else 4.6) + 0.06 * max(map(len, names), default=0))
    height = max(1.2, 0.7 + 0.2 * len(names)) if names else 2.5
    wrapped = (textwrap.wrap(line, int(width * 16)) for line in setting.splitlines())
    heading = [chart.title, *(line for some in wrapped for line in some)]
    drawn = [series for panel in chart.panels for series in panel.series]
    marks = _marks(drawn)
    labels = {*(series.label for series in drawn), *marks}
    across = max(1, int(width / (0.55 + 0.058 * max(map(len, labels)))))
    around = 0.2 + 0.13 * len(heading) + 0.17 * math.ceil(len(labels) / across)
    figure = Figure((width, lines * height + around), layout="constrained")
    handles: dict[str, Any] = {}
    for number, panel in enumerate(chart.panels, start=1):
        handles |= _panel(figure.add_subplot(lines, columns, number), panel)
    handles |= marks
    figure.suptitle("\n".join(heading), fontsize=7.5)
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=across, frameon=False
    )
    files = {}
    with warnings.catch_warnings(action="ignore"):  # Of glyphs that the font lacks, and long names.
        for kind in formats:
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=dpi, metadata=_UNDATED.get(kind))
            files[f"{chart.name}.{kind}"] = content.getvalue()
    return files


def _marks(drawn: list[Series]) -> dict[str, Line2D]:
    """Further handles, because a figure doesn't have the page's caption."""
    sizes = {
        "noisy": 4 * any(any(series.hollow or ()) for series in drawn),
        "break-even": 8 * any(series.crossing is not None for series in drawn),
    }
    style: dict[str, Any] = {"ls": "", "marker": "o", "color": _GREY, "markerfacecolor": "white"}
    return {name: Line2D([], [], markersize=size, **style) for name, size in sizes.items() if size}


def _panel(plot: Axes, panel: Panel) -> dict[str, Any]:
    """The legend's handles."""
    ordered = sorted(panel.series, key=lambda series: series.kind in ("guide", "dashed", "crosses"))
    handles = {series.label: _series(plot, series, panel) for series in ordered}
    _break_evens(plot, [series for series in panel.series if series.crossing is not None])
    _axis(plot, "x", panel.x)
    _axis(plot, "y", panel.y)
    where = " ".join(f"{key}={value}" for key, value in panel.where.items())
    plot.set_title("\n".join(textwrap.wrap(where, 48)))
    if not panel.x.names:
        plot.grid(alpha=0.25, linewidth=0.5)
        plot.set_axisbelow(True)
    elif len(panel.x.names) * max(map(len, panel.x.names)) > 48:
        plot.tick_params("x", labelrotation=60)
    return handles


def _break_evens(plot: Axes, crossing: list[Series]) -> None:
    """In the lower right corner, which rising curves leave free."""
    words = [("break-even", "black")] * bool(crossing)
    for series in sorted(crossing, key=lambda series: series.crossing or 0):
        words.append((f"{series.crossing:.0%}", COLOURS[series.colour or 0]))
    beside: Any = plot.transAxes
    for at, (text, colour) in enumerate(reversed(words)):
        place = (0, 0) if at else (1, 0.02)
        beside = plot.annotate(
            f"{text} ", place, xycoords=beside, color=colour, ha="right", va="bottom", size=7
        )


def _series(plot: Axes, series: Series, panel: Panel) -> Any:
    x, y, kind = series.x, series.y, series.kind
    colour = _GREY if series.colour is None else COLOURS[series.colour]
    if kind == "guide":
        form, width = ("-", 0.6) if series.label == "1×" else (":", 1)
        return plot.plot(x, y, form, color="black", lw=width)[0]
    if kind in ("dashed", "crosses"):
        style: Any = {"ls": "--", "lw": 0.9} if kind == "dashed" else {"ls": "", "marker": "x"}
        plot.plot(x, y, color=colour, alpha=0.6, **style)
        return Line2D([], [], color=_GREY, **style)
    if kind == "steps":
        return plot.step(x, y, where="post", color=colour)[0]
    if kind == "bars":
        return plot.barh(y, x, 0.7, color=colour)
    if kind == "cells":
        legible = len(panel.x.names or ()) <= _MOST_TEXTS
        for at, down, text in zip(x, y, series.texts or (), strict=True) if legible else ():
            plot.text(at, down, text, color="white", ha="center", va="center", fontsize=6.5)
        return plot.bar(x, 0.94, 0.94, [down - 0.47 for down in y], color=colour)
    return _measurements(plot, series, colour, sideways=bool(panel.y.names))


def _measurements(plot: Axes, series: Series, colour: str, sideways: bool) -> Any:
    x, y, is_line = series.x, series.y, series.kind == "line"
    crowded = len(x) > (_CROWD // 10 if is_line else _CROWD)
    style: dict[str, Any] = {"color": colour, "marker": _MARKERS[series.colour or 0]}
    if crowded:
        style |= {"marker": ""} if is_line else {"ms": 1.5, "alpha": 0.4, "rasterized": True}
    if series.low and series.high and is_line:
        plot.fill_between(x, series.low, series.high, color=colour, alpha=0.18, linewidth=0)
    elif series.low and series.high and not crowded:
        whiskers = plot.hlines if sideways else plot.vlines
        whiskers(y if sideways else x, series.low, series.high, color=colour, linewidth=0.9)
    (handle,) = plot.plot(x, y, linestyle="-" if is_line else "", **style)
    if noisy := [(a, b) for a, b, hollow in zip(x, y, series.hollow or (), strict=False) if hollow]:
        plot.plot(*zip(*noisy, strict=True), linestyle="", markerfacecolor="white", **style)
    if series.crossing is not None:
        plot.plot(series.crossing, 1, "o", markersize=8, markerfacecolor="none", color=colour)
    return handle


def _axis(plot: Axes, which: str, axis: Axis) -> None:
    own = getattr(plot, f"{which}axis")
    scale = "log" if axis.scale == "log" else "linear"
    plot.set(**{f"{which}label": axis.label, f"{which}scale": scale})
    if axis.names:
        step = math.ceil(len(axis.names) / _MOST_TICKS)
        own.set_ticks(range(0, len(axis.names), step), axis.names[::step])
        ends = -0.5, len(axis.names) - 0.5
        plot.set(**{f"{which}lim": ends if which == "x" else ends[::-1]})
        return
    if axis.ticks:
        own.set_ticks(axis.ticks)
    elif axis.scale == "linear":
        own.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    own.set_minor_locator(NullLocator())
    form = "{:.4g}%" if axis.scale == "share" else "{:,.10g}"
    factor = 100 if axis.scale == "share" else 1
    own.set_major_formatter(FuncFormatter(lambda value, _: form.format(round(value * factor, 10))))
    if axis.limits:
        plot.set(**{f"{which}lim": axis.limits})
