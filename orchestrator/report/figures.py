"""Lays a chart's panels out as figures for paper, and saves them."""

import dataclasses
import io
import logging
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.report.drawing import Chart, Panel
from orchestrator.report.scales import MOST_NAMES
from orchestrator.util.errors import UsageError

logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It announces its font cache.

import matplotlib.style  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.layout_engine import ConstrainedLayoutEngine  # noqa: E402

from orchestrator.report import panels  # noqa: E402
from orchestrator.report.panels import HANDLE, font_size, text_width  # noqa: E402

_MOST_PANELS, _MOST_CELLS = 6, 150  # Of a figure, unless one panel has more cells.
# Lengths are in points.
_INCH = 72
_LONE_PANEL, _USUAL_PANEL, _NARROWEST_PANEL = 4.6 * _INCH, 3.3 * _INCH, 2.1 * _INCH
_NAMES_SHARE = 0.45  # Of a figure's width, for the names to the left of a panel.
_UNDER_STYLES: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.hashsalt": "kernelsweep",
}
_OVER_STYLES: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "savefig.bbox": "standard",  # The width is the one that was asked for.
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}
_SAVING: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 3}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}


@dataclass(frozen=True)
class Layout:
    """What an author may choose for a report's figures."""

    width: float | None = None  # In inches. Without one, a panel is as wide as a paper's column.
    title: str | None = None  # In place of the sweep's setting.
    styles: Sequence[str] = ()  # matplotlib's, by name or path.


@contextmanager
def styled(styles: Sequence[str]) -> Iterator[None]:
    with matplotlib.rc_context(_UNDER_STYLES):
        for style in styles:
            try:
                matplotlib.style.use(style)
            except (OSError, ValueError) as error:
                known = ", ".join(name for name in matplotlib.style.available if name[0] != "_")
                raise UsageError(
                    f"the style {style} is no file that matplotlib can read, and none of {known}"
                ) from error
        matplotlib.rcParams.update(_OVER_STYLES)
        yield


def pages(chart: Chart) -> list[Chart]:
    """One for each figure."""
    cells = (sum(len(s.x) for s in panel.series if s.kind == "cells") for panel in chart.panels)
    each = max(1, min(_MOST_PANELS, _MOST_CELLS // max(1, *cells)))
    return [
        dataclasses.replace(
            chart,
            name=f"{chart.name}-{number}" if number > 1 else chart.name,
            panels=chart.panels[first : first + each],
        )
        for number, first in enumerate(range(0, len(chart.panels), each), start=1)
    ]


def draw(
    chart: Chart, setting: Sequence[str], formats: Sequence[str], dpi: int, layout: Layout
) -> dict[str, bytes]:
    """Files by name."""
    files = {}
    # It would warn of glyphs that the font lacks, and of long names.
    with styled(layout.styles), warnings.catch_warnings(action="ignore"):
        figure = figure_of(chart, setting, layout)
        for kind in formats:
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=dpi, **_SAVING[kind])
            files[f"{chart.name}.{kind}"] = content.getvalue()
    return files


def figure_of(chart: Chart, setting: Sequence[str], layout: Layout) -> Figure:
    """Its layout is settled here, once, which halves the time of saving it in each format."""
    size, count = font_size("font.size"), len(chart.panels)
    room = layout.width * _INCH if layout.width else 3 * _USUAL_PANEL
    chart = _fitted(chart, room)
    beside = max(map(_beside, chart.panels))
    columns, usual = _columns(chart, room, beside)
    width = room if layout.width else usual
    lines, each = math.ceil(count / columns), width / columns
    palette = panels.palette_of(chart.panels)
    handles, labels = panels.legend_of(chart.panels, palette)
    across = _legend_columns(labels, width)
    title = _title(setting, layout, width)
    above = [panels.title_of(panel.where.values(), each - beside) for panel in chart.panels]
    below = max(panels.rotated_height(panel.x, each - beside) for panel in chart.panels)
    titles = 1.3 * size * max(len(words.splitlines()) for words in above)
    height = lines * (titles + _height(chart, each) + below)
    height += size * (1 + 1.3 * len(title.splitlines()) + 1.6 * math.ceil(len(labels) / across))

    figure = Figure((width / _INCH, height / _INCH))
    grid = figure.add_gridspec(lines, columns)
    for number, (panel, words) in enumerate(zip(chart.panels, above, strict=True)):
        plot = figure.add_subplot(grid[number])
        panels.draw_panel(plot, panel, palette, each - beside)
        plot.set_title(words, y=1)  # With a place given, matplotlib doesn't search for one.
    if title:
        figure.suptitle(title, fontsize=font_size("axes.titlesize"))
    place: dict[str, Any] = {
        "loc": "outside lower center",
        "handlelength": HANDLE,
        "columnspacing": 1,
    }
    figure.set_layout_engine(engine := ConstrainedLayoutEngine())
    figure.legend(handles, labels, ncols=across, **place)
    engine.execute(figure)
    figure.set_layout_engine(None)
    return figure


def _fitted(chart: Chart, room: float) -> Chart:
    """Cells that need more than `room` run downwards, and long names take several lines."""
    fitted = chart.panels
    if any(
        _beside(panel) + _cells_width(panel) > room
        and len(panel.y.names or ()) < len(panel.x.names or ()) <= MOST_NAMES
        for panel in fitted
    ):
        fitted = [_transposed(panel) for panel in fitted]
    letters = max(1, int(_NAMES_SHARE * room / text_width("x", font_size("ytick.labelsize"))))
    return dataclasses.replace(chart, panels=[_wrapped(panel, letters) for panel in fitted])


def _transposed(panel: Panel) -> Panel:
    series = [dataclasses.replace(one, x=one.y, y=one.x) for one in panel.series]
    return Panel(panel.where, panel.y, panel.x, series)


def _wrapped(panel: Panel, letters: int) -> Panel:
    names = panel.y.names and [textwrap.fill(name, letters) for name in panel.y.names]
    return dataclasses.replace(panel, y=dataclasses.replace(panel.y, names=names))


def _legend_columns(labels: list[str], width: float) -> int:
    """Enough for the fewest lines that fit."""
    size = font_size("legend.fontsize")
    widths = np.array([text_width(label, size) + (HANDLE + 1.8) * size for label in labels])
    counts = (math.ceil(len(labels) / lines) for lines in range(1, len(labels) + 1))
    return next((n for n in counts if sum(map(max, np.array_split(widths, n))) <= width), 1)


def _beside(panel: Panel) -> float:
    """The width of what stands to the left of the Axes."""
    size = font_size("ytick.labelsize")
    return 3 * size + max(text_width(name, size) for name in panel.y.names or ["1,000"])


def _cells_width(panel: Panel) -> float:
    """With which their texts and the names under them are easy to read. Other panels have 0."""
    texts = {text for s in panel.series if s.kind == "cells" for text in s.texts or ()}
    names = panel.x.names or ()
    widths = [text_width(text, 0.75 * font_size("font.size")) for text in texts]
    widths += [text_width(name, font_size("xtick.labelsize")) for name in names]
    return max(widths, default=0) * len(names)


def _columns(chart: Chart, room: float, beside: float) -> tuple[int, float]:
    """And the figure's usual width. Names and the texts of cells widen a panel."""
    count = len(chart.panels)
    needed = beside + max(0.75 * _NARROWEST_PANEL, *map(_cells_width, chart.panels))
    needed = min(needed, 3 * _USUAL_PANEL)
    columns = max(1, min(2 if count == 4 else 3, count, int(room / needed)))
    return columns, columns * max(_USUAL_PANEL if columns > 1 else _LONE_PANEL, needed)


def _height(chart: Chart, width: float) -> float:
    """Of one panel of this width."""
    size, up = font_size("font.size"), [panel.y for panel in chart.panels]
    if names := [name for axis in up for name in axis.names or ()]:
        least = 2.6 if chart.panels[0].series[0].kind == "cells" else 1.8
        each = size * max(least, 0.5 + 1.2 * max(len(name.splitlines()) for name in names))
        count = max(2, *(len(axis.names or ()) for axis in up))
        return 6 * size + max(count * each, text_width(up[0].label, size))
    return max(0.6 * width, 18 * size)


def _title(setting: Sequence[str], layout: Layout, width: float) -> str:
    if layout.title is None:
        return panels.title_of(setting, width, most_lines=2)
    letters = max(1, int(width / text_width("x", font_size("axes.titlesize"))))
    return "\n".join(textwrap.fill(line, letters) for line in layout.title.splitlines())
