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
    beside = max(map(_beside, chart.panels))
    columns, width = _columns(chart, layout, beside)
    lines, each = math.ceil(count / columns), width / columns
    palette = panels.palette_of(chart.panels)
    handles, labels = panels.legend_of(chart.panels, palette)
    across = _legend_columns(labels, width)
    title = _title(setting, layout, width)
    above = [panels.title_of(panel.where.values(), each - beside) for panel in chart.panels]
    height = lines * (_height(chart, each) + 1.3 * size * max(len(t.splitlines()) for t in above))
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


def _columns(chart: Chart, layout: Layout, beside: float) -> tuple[int, float]:
    """And the figure's width. Names and the texts of cells widen a panel."""
    count, size = len(chart.panels), font_size("font.size")
    needed = beside + 0.75 * _NARROWEST_PANEL
    for panel in chart.panels:
        texts = {text for s in panel.series if s.kind == "cells" for text in s.texts or ()}
        cell = max((text_width(text, 0.75 * size) for text in texts), default=0)
        needed = max(needed, beside + cell * len(panel.x.names or ()))
    needed = min(needed, 3 * _USUAL_PANEL)
    room = layout.width * _INCH if layout.width else 3 * _USUAL_PANEL
    columns = max(1, min(2 if count == 4 else 3, count, int(room / needed)))
    usual = max(_USUAL_PANEL if columns > 1 else _LONE_PANEL, needed)
    return columns, room if layout.width else columns * usual


def _height(chart: Chart, width: float) -> float:
    """Of one panel of this width."""
    size = font_size("font.size")
    if names := max(len(panel.y.names or ()) for panel in chart.panels):
        has_cells = chart.panels[0].series[0].kind == "cells"
        return size * (6 + max(names, 2 + has_cells) * (2.6 if has_cells else 1.8))
    return max(0.6 * width, 18 * size)


def _title(setting: Sequence[str], layout: Layout, width: float) -> str:
    if layout.title is None:
        return panels.title_of(setting, width, most_lines=2)
    letters = max(1, int(width / text_width("x", font_size("axes.titlesize"))))
    return "\n".join(textwrap.fill(line, letters) for line in layout.title.splitlines())
