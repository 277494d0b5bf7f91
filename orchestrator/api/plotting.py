"""`orchestrator.plot`."""

import difflib
import math
import warnings
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes

from orchestrator.engine.result import Row
from orchestrator.report import curves, panels, words
from orchestrator.report.curve_charts import curve_panel
from orchestrator.report.curves import Lines, count_of, grouped, is_number
from orchestrator.report.drawing import DASHES
from orchestrator.report.sheets import Sheet, sheets

_ON_A_LOG_SCALE = "speedup", "time_us", "baseline_time_us"


def plot(
    frame: pd.DataFrame,
    x: str | None = None,
    y: str = "speedup",
    color: str | None = None,
    style: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw one column of a sweep's frame against another, as the report does, and return the Axes.

    `color` and `style` name the columns that the lines' colours and dashes follow. By default they
    are the back end and the block, and `x` is the sparsity or else the first swept number. Without
    `ax`, it makes a new figure of pyplot's. Raises ValueError for a column that can't be drawn.
    """
    rows = _rows(frame, {"x": x, "y": y, "color": color, "style": style})
    swept = [*curves.axes_of(rows), *frame.attrs.get("axes", ()), color, style]
    axes = [key for key in dict.fromkeys(swept) if key and count_of(rows, [key]) > 1]
    shown = _with_values(rows, y)
    x = x or next(iter([*curves.curves(shown, axes), *axes]), "name")
    if not (shown := [row for row in shown if row.get(x) is not None]):
        raise ValueError(f"x={x!r}: no row has both {x} and {y}")
    if style and (count := count_of(shown, [style])) > len(DASHES):
        raise ValueError(f"style={style!r} has {count} values, and there are {len(DASHES)} styles")

    lines = _lines(shown, axes, x, [color, style])
    sheet = _as_one(sheets(lines, axes, x, color or "", style or ""))
    panel = curve_panel(sheet, x, y, joined=any(len(line) > 1 for line in lines))
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    width, palette = 72 * ax.bbox.width / ax.figure.dpi, panels.palette_of([panel])
    panels.draw_panel(ax, panel, palette, width)
    ax.legend(*panels.legend_of([panel], palette), handlelength=panels.HANDLE, fontsize="small")
    if not ax.get_title():
        clauses = dict.fromkeys([*panel.where.values(), *words.setting(rows)])
        ax.set_title(panels.title_of(clauses, width, most_lines=2))
    return ax


def _rows(frame: pd.DataFrame, columns: dict[str, str | None]) -> list[Row]:
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"expected the DataFrame of `sweep` or `results`, not {type(frame).__name__}"
        )
    if frame.empty:
        raise ValueError("the frame has no rows")
    known = [name for name in frame.columns if isinstance(name, str)]
    for argument, name in columns.items():
        if (name is not None or argument == "y") and name not in known:
            close = difflib.get_close_matches(str(name), known)
            hint = f"Did you mean {' or '.join(close)}?" if close else f"It has {', '.join(known)}"
            raise ValueError(f"{argument}={name!r}: the frame has no such column. {hint}")
    rows = frame[known].astype(object).where(frame[known].notna(), None).to_dict("records")
    return [row | {"point": at, "name": str(row.get("name") or "")} for at, row in enumerate(rows)]


def _with_values(rows: list[Row], y: str) -> list[Row]:
    rows = [row for row in rows if row[y] is not None]
    least = 0 if y in _ON_A_LOG_SCALE else -math.inf
    for row in rows:
        if not is_number(row[y]) or not least < row[y] < math.inf:
            kind = "positive" if least == 0 else "finite"
            raise ValueError(f"y={y!r} should have {kind} numbers, and has {row[y]!r}")
    if not rows:
        raise ValueError(f"y={y!r}: no row has a value. The columns status and error may say why")
    return rows


def _lines(rows: list[Row], axes: list[str], x: str, taken: Sequence[str | None]) -> Lines:
    """Points that differ in one swept key, which is `x` or else the one that moves it the most."""
    marks = [[row] for row in rows]
    if x in taken or not all(is_number(row[x]) for row in rows):
        return marks
    found = curves.curves(rows, axes).get(x)
    if found and all(count_of(line, [key or ""]) == 1 for line in found for key in taken):
        return found
    knobs = [x] if x in axes else [k for k in axes if k not in taken and curves.orders(k, rows)]
    options = [grouped(rows, [key for key in axes if key != knob]) for knob in knobs]
    if count_of(rows, [x, *axes]) == len(rows):  # The frame may have lost the swept column.
        options.append(grouped(rows, axes))

    def steps(lines: Lines) -> int:
        return sum(count_of(line, [x]) - 1 for line in lines)

    best = max([marks, *options], key=steps)
    return [sorted(line, key=lambda row: row[x]) for line in best]


def _as_one(found: list[Sheet]) -> Sheet:
    """What would be panels in a report."""
    common = curves.shared([sheet.where for sheet in found], found[0].where)
    if left := dict.fromkeys(key for sheet in found for key in sheet.where if key not in common):
        warnings.warn(
            f"lines that differ in {', '.join(left)} look the same: pick rows with one value",
            stacklevel=3,
        )
    lines = [line for sheet in found for line in sheet.lines]
    return Sheet(common, lines, found[0].by_colour, found[0].by_dash)
