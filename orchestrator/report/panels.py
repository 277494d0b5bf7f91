"""Draws a panel on matplotlib's Axes, in the style that is set. It changes no setting."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import colormaps, rcParams, rcParamsDefault
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, Locator, MaxNLocator, NullLocator

from orchestrator.report.drawing import COLOURS, DASHES, GREY, PALE, Panel, Series, legend
from orchestrator.report.scales import MOST_NAMES, Axis, log_ticks
from orchestrator.report.text import abridged, percent

Palette = dict[int | None, Any]

HANDLE = 2.8  # A legend's line, in font sizes. A shorter one hides its dashes.
_MARKERS = "osD^vPX*"
_CROWD = 300  # With more marks than this, they are small and pale, and have no whiskers.
_LETTER = 0.58  # About the width of a letter, as a share of the font's size.
_SMALLEST_FONT = 4.5


def as_text(text: str) -> str:
    """Users' text must not be read as mathtext or TeX."""
    if rcParams["text.usetex"]:
        return re.sub(r"([#$%&_{}])", r"\\\1", text)
    return text.replace("$", r"\$") if rcParams["text.parse_math"] else text


def font_size(setting: Any) -> float:
    """In points. A setting may be relative, such as "small"."""
    return FontProperties(size=rcParams[setting]).get_size_in_points()


def text_width(text: str, size: float) -> float:
    """In points, and estimated, since measuring costs as much as drawing."""
    return _LETTER * size * max(map(len, text.split("\n")))


def title_of(clauses: Iterable[str], width: float, most_lines: int | None = None) -> str:
    """As many clauses on each line as fit `width` points. Those past the last line are left out."""
    size, lines = font_size("axes.titlesize"), list[str]()
    for clause in abridged(list(clauses), max(12, int(width / text_width("x", size)))):
        if lines and text_width(f"{lines[-1]}, {clause}", size) <= width:
            lines[-1] += f", {clause}"
        else:
            lines.append(clause)
    return as_text(",\n".join(lines[:most_lines]))


def palette_of(panels: Iterable[Panel]) -> Palette:
    """The style's colours, unless those are matplotlib's default or too few."""
    used = sorted({s.colour for panel in panels for s in panel.series if s.colour is not None})
    cycle = rcParams["axes.prop_cycle"]
    own = [] if cycle == rcParamsDefault["axes.prop_cycle"] else cycle.by_key().get("color", [])
    for colours in (own, COLOURS):
        if len(used) <= len(colours):
            fits = max(used, default=0) < len(colours)
            return {None: GREY} | dict(
                enumerate(colours) if fits else zip(used, colours, strict=False)
            )
    shades = colormaps["viridis"]
    return {None: GREY} | {colour: shades(0.9 * at / len(used)) for at, colour in enumerate(used)}


def legend_of(panels: Sequence[Panel], palette: Palette) -> tuple[list[Artist], list[str]]:
    """Handles and labels. It also explains the marks, since a figure has no caption."""
    entries = [entry for entry in legend(panels) if entry.label != "1×"]  # That has its tick.
    handles: list[Artist] = [
        Patch(color=palette[entry.colour])
        if entry.kind in ("bars", "cells")
        else Line2D([], [], **_style(entry, palette))
        for entry in entries
    ]
    labels = abridged([entry.label for entry in entries])
    drawn = [series for panel in panels for series in panel.series]
    for label, scale, is_used in (
        ("noisy", 1, any(series.hollow for series in drawn)),
        ("break-even", 2, any(series.crossing is not None for series in drawn)),
    ):
        if is_used:
            handles.append(Line2D([], [], **_ring(GREY, scale)))
            labels.append(label)
    return handles, [as_text(label) for label in labels]


def draw_panel(plot: Axes, panel: Panel, palette: Palette, width: float) -> None:
    """`width` is about that of the Axes in the end, in points. It decides how much text fits."""
    for series in panel.series:
        _series(plot, series, panel, palette)
    _axis(plot, "x", panel.x)
    _axis(plot, "y", panel.y)
    if cells := [series for series in panel.series if series.kind == "cells"]:
        plot.grid(visible=False)
        _cell_texts(plot, cells, width / len(panel.x.names or [""]))
    else:
        plot.set_axisbelow(True)
    if rotated_height(panel.x, width):
        plot.tick_params("x", labelrotation=90)
    _break_even_labels(plot, panel, palette, width)


def rotated_height(across: Axis, width: float) -> float:
    """That of its names if they are too long to stand side by side, and otherwise 0."""
    names = across.names or [""]
    longest = max(text_width(name, font_size("xtick.labelsize")) for name in names)
    return longest if longest * min(len(names), MOST_NAMES) > width else 0


def _style(series: Series, palette: Palette) -> dict[str, Any]:
    dashes, width = DASHES[series.dash % len(DASHES)], rcParams["lines.linewidth"]
    line = {"color": palette[series.colour], "linestyle": (0, dashes) if dashes else "-"}
    marker = "" if series.marker is None else _MARKERS[series.marker % len(_MARKERS)]
    pale: dict[str, Any] = {"color": PALE} if series.colour is None else {"alpha": 0.4}
    by_kind: dict[str, dict[str, Any]] = {
        "line": {"marker": marker},
        "marks": {"marker": marker, "linestyle": ""},
        "steps": {"drawstyle": "steps-post"},
        "baseline": {"linewidth": 1.8 * width, "zorder": 1.9} | pale,
        "crosses": {"alpha": 0.7, "marker": "x", "linestyle": ""},
        "guide": {"color": rcParams["text.color"], "linewidth": 0.6 * width, "zorder": 1.8},
    }
    return {"marker": ""} | line | by_kind[series.kind]


def _ring(colour: Any, scale: float) -> dict[str, Any]:
    size = scale * rcParams["lines.markersize"]
    return {"color": colour, "ls": "", "marker": "o", "ms": size, "mfc": "none", "mew": 1}


def _series(plot: Axes, series: Series, panel: Panel, palette: Palette) -> None:
    x, y, colour = series.x, series.y, palette[series.colour]
    label = as_text(", ".join(filter(None, (series.label, series.detail))))
    if series.kind == "bars":
        plot.barh(y, x, 0.7, color=colour, label=label)
    elif series.kind == "cells":
        corners = (-0.48, -0.47), (0.48, -0.47), (0.48, 0.47), (-0.48, 0.47)
        boxes = [[(a + da, b + db) for da, db in corners] for a, b in zip(x, y, strict=True)]
        plot.add_collection(PolyCollection(boxes, facecolors=colour, label=label), autolim=False)
    elif series.kind in ("line", "marks"):
        _measurements(plot, series, _style(series, palette), label, sideways=bool(panel.y.names))
    else:  # A later `legend()` should list it once.
        is_listed = any(line.get_label() == label for line in plot.lines)
        plot.plot(x, y, label="_" * is_listed + label, **_style(series, palette))


def _measurements(
    plot: Axes, series: Series, style: dict[str, Any], label: str, sideways: bool
) -> None:
    x, y, is_line, colour = series.x, series.y, series.kind == "line", style["color"]
    crowded = len(x) > (_CROWD // 10 if is_line else _CROWD)
    if crowded:
        style |= {"marker": ""} if is_line else {"ms": 1.5, "alpha": 0.4, "rasterized": True}
    if series.low and series.high and is_line:
        edge = [*zip(x, series.low, strict=True), *zip(x[::-1], series.high[::-1], strict=True)]
        band = PolyCollection([edge], facecolors=colour, alpha=0.15, linewidths=0)
        plot.add_collection(band, autolim=False)
    elif series.low and series.high and not crowded:
        whiskers = plot.hlines if sideways else plot.vlines
        whiskers(y if sideways else x, series.low, series.high, color=colour, linewidth=0.9)
    plot.plot(x, y, label=label, **style)
    if noisy := [(a, b) for a, b, hollow in zip(x, y, series.hollow or (), strict=False) if hollow]:
        hollow: dict[str, Any] = {"linestyle": "", "mfc": plot.get_facecolor(), "mew": 1}
        plot.plot(*zip(*noisy, strict=True), **style | hollow)
    if series.crossing is not None:
        plot.plot(series.crossing, 1, **_ring(colour, 2))


def _cell_texts(plot: Axes, cells: list[Series], room: float) -> None:
    """All or none, since one size must fit every cell."""
    found = [place for s in cells for place in zip(s.x, s.y, s.texts or (), strict=True)]
    longest = max(text_width(text, 1) for _, _, text in found)
    size = min(0.85 * font_size("font.size"), 0.9 * room / longest)
    for x, y, text in found if size >= _SMALLEST_FONT else ():
        style: dict[str, Any] = {"color": "white", "ha": "center", "va": "center", "size": size}
        plot.text(x, y, as_text(text), in_layout=False, **style)


@dataclass(frozen=True)
class _Crossings:
    """Break-even sparsities that share a label."""

    first: float
    last: float
    colours: frozenset[int | None]

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2

    def __str__(self) -> str:
        first, last = percent(self.first, 0), percent(self.last, 0)
        return last if first == last else f"{first[:-1]}\N{EN DASH}{last}"


def _break_even_labels(plot: Axes, panel: Panel, palette: Palette, width: float) -> None:
    """They stand under all curves, each on a line from its ring. Near ones become one."""
    found = [(s.crossing, s.colour) for s in panel.series if s.crossing is not None]
    if not found or not panel.x.limits or not panel.y.limits:
        return
    size, groups = 0.9 * font_size("font.size"), list[_Crossings]()
    per_point = (panel.x.limits[1] - panel.x.limits[0]) / width

    def collide(left: _Crossings, right: _Crossings) -> bool:
        room = per_point * text_width(f"{left}    {right}", size) / 2
        return right.middle - left.middle < room or percent(left.last, 0) == percent(right.first, 0)

    for at, colour in sorted(found, key=lambda crossing: crossing[0]):
        group = _Crossings(at, at, frozenset([colour]))
        while groups and collide(groups[-1], group):
            before = groups.pop()
            group = _Crossings(before.first, at, before.colours | group.colours)
        groups.append(group)
    places, colours = [at for at, _ in found], [palette[colour] for _, colour in found]
    plot.vlines(places, panel.y.limits[0], 1, colours, linewidth=0.5, alpha=0.6, zorder=1.7)
    for group in groups:
        colour, *others = group.colours
        plot.annotate(
            as_text(str(group)),
            (group.middle, 0),
            (0, 2),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="center",
            va="bottom",
            size=size,
            color=rcParams["text.color"] if others else palette[colour],
            bbox={"facecolor": plot.get_facecolor(), "linewidth": 0, "pad": 0.5},
        )


class _Ticks(Locator):
    """An axis's own ticks within its own limits, and round numbers once a caller sets others."""

    def __init__(self, own: Axis, is_across: bool) -> None:
        self._own, self._is_across = own, is_across
        self._linear = MaxNLocator(8, integer=own.scale == "linear", steps=[1, 2, 5, 10])

    def __call__(self) -> Sequence[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        if self._own.ticks and self._own.limits in (None, (low, high)):
            ticks = self._own.ticks
        elif axis.get_scale() == "log" and low > 0:
            ticks = log_ticks(low, high)
        else:
            ticks = list(self._linear.tick_values(low, high))
        if not self._is_across:
            return ticks
        longest = max(text_width(f"{tick:,.6g} ", font_size("xtick.labelsize")) for tick in ticks)
        room = 72 * axis.axes.bbox.width / axis.figure.dpi
        stride = math.ceil(longest * (len(ticks) - 1) / room) or 1
        return ticks[ticks.index(1) % stride if 1 in ticks else 0 :: stride]


def _axis(plot: Axes, which: str, axis: Axis) -> None:
    own = getattr(plot, f"{which}axis")
    own.set_label_text(as_text(axis.label))
    if axis.scale == "log":
        getattr(plot, f"set_{which}scale")("log")
    set_limits = getattr(plot, f"set_{which}lim")
    own.set_minor_locator(NullLocator())
    if axis.names:
        step = math.ceil(len(axis.names) / MOST_NAMES)
        own.set_ticks(range(0, len(axis.names), step), [*map(as_text, axis.names[::step])])
        ends = -0.5, len(axis.names) - 0.5
        set_limits(ends if which == "x" else ends[::-1])
        return
    own.set_major_locator(_Ticks(axis, which == "x"))
    factor, unit = (100, as_text("%")) if axis.scale == "share" else (1, "")
    own.set_major_formatter(
        FuncFormatter(lambda at, _: f"{round(at * factor, 14) + 0:,.10g}{unit}")
    )
    if axis.limits:
        set_limits(axis.limits)
