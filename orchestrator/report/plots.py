"""Plots of time, speedup and the planner's figures against what was swept."""

import io
import logging
from collections import defaultdict
from typing import Any

import numpy as np

from orchestrator.files import file_name
from orchestrator.result import Row

logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It announces its font cache.

from matplotlib import rc_context  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter  # noqa: E402

_MOST_LABELS = 12
_MOST_BARS = 40
_MOST_LINES = 100  # More would show nothing, and take minutes to draw.
_FIELDS = {
    "time": ("time_us", "time_ci_us"),
    "baseline": ("baseline_time_us", "baseline_ci_us"),
    "speedup": ("speedup", "speedup_ci"),
}
# Each panel shows the first of its fields that a row has.
_PLAN_PANELS = {
    "boxes or tiles": ("boxes", "tiles"),
    "builds": ("builds",),
    "padding's share": ("padding",),
    "time to split (ms)": ("split_ms",),
    "time to merge (ms)": ("merge_ms",),
    "time to build (ms)": ("build_ms",),
}
_LABELS = {"time": "time (µs)", "speedup": "speedup over the dense baseline"}


def plots(rows: list[Row], axes: list[str]) -> dict[str, bytes]:
    """PNG files by name, of the points that have a time."""
    rows = [row for row in rows if row["time_us"] is not None]
    if not rows:
        return {}
    planned = any(a.startswith("plan") for a in axes) or any(row.get("boxes") for row in rows)
    compared = any(row["speedup"] for row in rows)
    return {
        f"{figure}_vs_{file_name(x)}.png": _draw(figure, x, lines)
        for x, lines in curves(rows, axes).items()
        for figure, is_drawn in {"time": True, "speedup": compared, "plan": planned}.items()
        if is_drawn
    }


def curves(rows: list[Row], axes: list[str]) -> dict[str, dict[str, list[Row]]]:
    """For each x axis, its lines by label. The points of a line differ in one swept key only."""
    numeric = [a for a in axes if all(isinstance(row[a], int | float) for row in rows)]
    of_mask = [axis for axis in axes if axis.partition(".")[0] == "mask"]
    along: dict[str, str | None] = {axis: axis for axis in numeric if axis not in of_mask}
    if of_mask:
        # A seed or a pattern's name orders nothing, so those stay apart as separate marks.
        numbers = (
            a for a in of_mask if all(isinstance(row[a], int | float | None) for row in rows)
        )
        knobs = [axis for axis in numbers if axis != "mask.seed"]
        along["sparsity"] = "mask.sparsity" if "mask.sparsity" in knobs else next(iter(knobs), None)
    result = {}
    for x, key in (along or {"point": None}).items():
        lines = defaultdict(list)
        for row in sorted(rows, key=lambda row: row[x]):
            lines[
                " ".join(f"{a}={row[a]}" for a in axes if a != key and row[a] is not None)
            ].append(row)
        result[x] = dict(lines)
    # Of several grids, one may have a key that no line runs along.
    marks = {x for x, lines in result.items() if len(lines) == len(rows) and x != "sparsity"}
    return {x: lines for x, lines in result.items() if x not in marks} or result


@rc_context({"text.parse_math": False})  # A $ in a label is the user's text.
def _draw(quantity: str, x: str, lines: dict[str, list[Row]]) -> bytes:
    figure = Figure(
        figsize=(13, 7) if quantity == "plan" else (9, 4.8), dpi=110, layout="constrained"
    )
    rows = [row for line in lines.values() for row in line]
    crowded = len(lines) > _MOST_LINES
    if quantity == "plan":
        _plans(figure, x, {"": rows} if crowded else lines, crowded)
    elif crowded:
        _lines(figure.subplots(), quantity, x, {"": rows}, crowded)
    elif x == "point":
        _bars(figure.subplots(), quantity, lines)
    else:
        _lines(figure.subplots(), quantity, x, lines, crowded)
    shared = ("op", "mask", "seq_len", "block", "dtype", "device_model")
    title = [f"{key}={rows[0][key]}" for key in shared if _constant(rows, key)]
    figure.suptitle("  ".join(title).replace("device_model=", "\n"), fontsize=10)
    if figure.axes[0].get_legend_handles_labels()[0]:
        figure.legend(loc="outside right center", fontsize=8)
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def _constant(rows: list[Row], key: str) -> bool:
    return rows[0][key] is not None and len({row[key] for row in rows}) == 1


def _plans(figure: Figure, x: str, lines: dict[str, list[Row]], crowded: bool) -> None:
    plots = figure.subplots(2, 3, sharex=True).flat
    for panel, (plot, (title, keys)) in enumerate(zip(plots, _PLAN_PANELS.items(), strict=True)):
        for number, (label, rows) in enumerate(lines.items()):
            values = [
                next((row[k] for k in keys if row.get(k) is not None), np.nan) for row in rows
            ]
            name = (label or "plan") if panel == 0 and len(lines) <= _MOST_LABELS else None
            style: dict[str, Any] = {"color": f"C{number}", "label": name}
            if crowded:
                plot.plot([row[x] for row in rows], values, ".", alpha=0.4, **style)
            elif x == "point":
                plot.bar([row[x] for row in rows], values, **style)
            else:
                marker = "osD^v"[number % 5]
                plot.plot([row[x] for row in rows], values, marker=marker, mfc="none", **style)
        top = plot.get_ylim()[1]
        if panel == 0:  # From one box to thousands of tiles.
            plot.set_yscale("symlog", linthresh=1)
            plot.yaxis.set_major_formatter("{x:,g}")
        plot.set_ylim(0, top * (2 if panel == 0 else 1))
        plot.set(title=title, xlabel=x if panel > 2 else "")
        plot.grid(alpha=0.3)


def _values(quantity: str, rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
    """Values and the reach of their intervals, with NaN where there is no baseline."""
    value, reach = (np.array([row[key] for row in rows], dtype=float) for key in _FIELDS[quantity])
    return value, reach


def _lines(plot: Axes, quantity: str, x: str, lines: dict[str, list[Row]], crowded: bool) -> None:
    """`crowded` points get a dot each, and no line."""
    for number, (label, rows) in enumerate(lines.items()):
        xs, color = [row[x] for row in rows], f"C{number}"
        name = (label or "kernel") if len(lines) <= _MOST_LABELS else None
        values, reach = _values(quantity, rows)
        if crowded:
            plot.plot(xs, values, ".", color=color, alpha=0.4, label=name)
        else:
            plot.errorbar(xs, values, reach, fmt="o-", color=color, capsize=2, label=name)
        if quantity == "time":
            name = "dense baseline" if number == 0 else None
            marks, color = ("x", "gray") if crowded else ("x--", color)
            plot.plot(xs, _values("baseline", rows)[0], marks, color=color, alpha=0.6, label=name)
    xs = sorted({row[x] for rows in lines.values() for row in rows})
    if quantity == "speedup":
        plot.axhline(1, color="black", linewidth=0.8, label="1x")
        if x == "sparsity":
            ideal = np.linspace(0, max((s for s in xs if s < 1), default=0), 400)
            plot.plot(ideal, 1 / (1 - ideal), ":", color="gray", label="ideal: 1 / density")
    if x != "sparsity" and xs[0] > 0 and xs[-1] >= 4 * xs[0]:
        plot.set_xscale("log", base=2)
        plot.xaxis.set_major_formatter("{x:g}")
    plot.set_yscale("log")
    low, high = plot.get_ylim()
    plot.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 8 * low else range(1, 10)))
    plot.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    plot.yaxis.set_minor_formatter(NullFormatter())
    plot.set(xlabel=x, ylabel=_LABELS[quantity])
    plot.grid(alpha=0.3)


def _bars(plot: Axes, quantity: str, lines: dict[str, list[Row]]) -> None:
    labels = [label or row["name"] for label, rows in lines.items() for row in rows]
    rows = [row for line in lines.values() for row in line]
    values, reach = _values(quantity, rows)
    places = np.arange(len(rows))
    plot.barh(places, values, 0.6, xerr=reach, capsize=2, label="kernel")
    if quantity == "time":
        plot.plot(_values("baseline", rows)[0], places, "kx", label="dense baseline")
    else:
        plot.axvline(1, color="black", linewidth=0.8, label="1x")
    if len(rows) <= _MOST_BARS:
        plot.set_yticks(places, labels)
    plot.invert_yaxis()
    plot.set_xlabel(_LABELS[quantity])
