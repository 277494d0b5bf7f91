"""Time, speedup and the planner's figures, against what was swept."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from orchestrator.engine.result import Row
from orchestrator.report import drawing
from orchestrator.report.curves import (
    break_even,
    count_of,
    curves,
    grouped,
    label_of,
    over_dense,
    telling,
)
from orchestrator.report.drawing import Axis, Chart, Kind, Panel, Series, Sheet
from orchestrator.util.files import file_name

_MOST_NAMES = 24
_FIELDS = {"speedup": ("speedup", "speedup_ci"), "time": ("time_us", "time_ci_us")}
# Each panel shows the first of its fields that a row has.
_PLAN_PANELS = {
    "boxes or tiles": ("boxes", "tiles"),
    "builds": ("builds",),
    "padding's share": ("padding",),
    "time to split (ms)": ("split_ms",),
    "time to merge (ms)": ("merge_ms",),
    "time to build (ms)": ("build_ms",),
}
_CAPTION = "Bands and whiskers are 95% intervals, and a hollow mark is noisy."


def curve_charts(rows: Sequence[Row], axes: Sequence[str]) -> Iterator[Chart]:
    """`rows` have a time."""
    planned = any(a.startswith("plan") for a in axes) or any(row["boxes"] for row in rows)
    found = curves(rows, axes)
    for x, lines in found.items():
        for quantity, (field, _) in _FIELDS.items():
            if kept := [some for line in lines if (some := [row for row in line if row[field]])]:
                joined = any(len(line) > 1 for line in kept)
                panels = [_panel(s, quantity, x, joined) for s in drawing.sheets(kept, axes, x)]
                crosses = any(s.crossing is not None for panel in panels for s in panel.series)
                ring = " A ring is a break-even sparsity." * crosses
                yield _chart(quantity, x, panels, _CAPTION + ring)
        if planned:
            yield _chart("plan", x, list(_plan_panels(lines, axes, x)), "")
    for quantity, (field, _) in () if found else _FIELDS.items():
        if kept_rows := [row for row in rows if row[field]]:
            panels = [_ranking(*page, quantity) for page in _pages(kept_rows, axes)]
            yield _chart(quantity, "point", panels, _CAPTION)
    if planned and not found:
        yield _chart("plan", "point", list(_plan_rankings(rows, axes)), "")


def _chart(quantity: str, x: str, panels: list[Panel], caption: str) -> Chart:
    title = f"{quantity.capitalize()} {'by' if x == 'point' else 'against'} {x}"
    return Chart(f"{quantity}_vs_{file_name(x)}", title, caption, panels)


def _measured(rows: list[Row], quantity: str) -> dict[str, Any]:
    """What a series has, beside its places."""
    value, reach = _FIELDS[quantity]
    return {
        # A log axis has no place for zero.
        "low": [max(row[value] - (row[reach] or 0), row[value] / 1e3) for row in rows],
        "high": [row[value] + (row[reach] or 0) for row in rows],
        "points": [row["point"] for row in rows],
        "hollow": [bool(row["noisy"]) for row in rows],
    }


def _panel(sheet: Sheet, quantity: str, x: str, joined: bool) -> Panel:
    series, field = [], _FIELDS[quantity][0]
    for label, colour, line in sheet.lines:
        found = (
            break_even(over_dense(line))
            if joined and (quantity, x) == ("speedup", "sparsity")
            else None
        )
        crossing = found.sparsity if found and found.kind == "at" else None
        xs, ys = ([row[key] for row in line] for key in (x, field))
        own = _measured(line, quantity)
        kind: Kind = "line" if joined and len(line) > 1 else "marks"
        series.append(Series(label, xs, ys, kind, colour, crossing=crossing, **own))
        if quantity == "time" and (dense := [row for row in line if row["baseline_time_us"]]):
            xs, ys = ([row[key] for row in dense] for key in (x, "baseline_time_us"))
            kind = "dashed" if joined and len(dense) > 1 else "crosses"
            series.append(Series(f"{_kind(dense)} baseline", xs, ys, kind, colour))
    across = _across(x, sheet.rows)
    up = _up(quantity, sheet.rows, series, [y for one in series for y in one.y])
    if quantity == "speedup":
        xs = [row[x] for row in sheet.rows]
        series.append(Series("1×", [*(across.limits or (min(xs), max(xs)))], [1, 1], "guide"))
    if (quantity, x) == ("speedup", "sparsity"):
        assert across.limits
        assert up.limits
        densities = 1 - max(across.limits[0], 0), max(1 - across.limits[1], 1 / up.limits[1])
        steps = np.geomspace(*densities, 40).tolist()
        ideal = [1 - density for density in steps], [1 / density for density in steps]
        series.append(Series("ideal: 1 / density", *ideal, "guide"))
    return Panel(sheet.where, across, up, series)


def _across(x: str, rows: list[Row]) -> Axis:
    values = [row[x] for row in rows]
    if x != "sparsity":
        return drawing.number_axis(x, values)
    margin = max(0.04 * (max(values) - min(values)), 0.002 if max(values) > min(values) else 0.05)
    return Axis(x, "share", limits=(min(values) - margin, max(values) + margin))


def _up(quantity: str, rows: Sequence[Row], series: list[Series], values: list[float]) -> Axis:
    reach = [end for one in series for end in (*(one.low or ()), *(one.high or ()))]
    label = f"speedup over {_kind(rows)}" if quantity == "speedup" else "time (µs)"
    return drawing.log_axis(label, values + [1] * (quantity == "speedup"), reach)


def _kind(rows: Sequence[Row]) -> str:
    """Of their baselines."""
    kinds = {"sparse library" if row.get("sparse_baseline") else "dense" for row in rows}
    return " or ".join(sorted(kinds))


def _pages(
    rows: Sequence[Row], axes: Sequence[str]
) -> Iterator[tuple[dict[str, str], Axis, list[Row]]]:
    """Where nothing that was swept is a number, each point gets a name on the axis."""
    keys, named = telling(rows, axes), list[str]()
    for key in reversed(keys):
        if not named or count_of(rows, [key, *named]) <= _MOST_NAMES:
            named.insert(0, key)
    apart = [key for key in keys if key not in named]
    for group in grouped(rows, apart):
        for first in range(0, len(group), _MOST_NAMES):
            some = group[first : first + _MOST_NAMES]
            part = {"from point": str(some[0]["point"])} if len(group) > _MOST_NAMES else {}
            names = [label_of(row, named) or row["name"] for row in some]
            yield drawing.where_of(some[0], apart) | part, Axis("", names=names), some


def _ranking(where: dict[str, str], names: Axis, rows: list[Row], quantity: str) -> Panel:
    values, own = [row[_FIELDS[quantity][0]] for row in rows], _measured(rows, quantity)
    series = [Series("kernel", values, [*range(len(rows))], "marks", 0, **own)]
    dense = {at: row["baseline_time_us"] for at, row in enumerate(rows) if row["baseline_time_us"]}
    if quantity == "speedup":
        series.append(Series("1×", [1, 1], [-0.5, len(rows) - 0.5], "guide"))
    elif dense:
        series.append(Series(f"{_kind(rows)} baseline", [*dense.values()], [*dense], "crosses", 0))
    return Panel(
        where, _up(quantity, rows, series, [x for s in series for x in s.x]), names, series
    )


def _plan_value(row: Row, keys: Sequence[str]) -> float | None:
    return next((row[key] for key in keys if row[key] is not None), None)


def _plan_axis(title: str, values: list[float]) -> Axis:
    spread = min(values) > 0 and max(values) > 30 * min(values)
    return (
        drawing.log_axis(title, values)
        if spread
        else Axis(title, limits=(0, 1.08 * max(values) or 1))
    )


def _plan_panels(lines: list[list[Row]], axes: Sequence[str], x: str) -> Iterator[Panel]:
    joined = any(len(line) > 1 for line in lines)
    for sheet in drawing.sheets(lines, axes, x):
        for title, keys in _PLAN_PANELS.items():
            series = []
            for label, colour, line in sheet.lines:
                known = [(row[x], v) for row in line if (v := _plan_value(row, keys)) is not None]
                if known:
                    xs, ys = map(list, zip(*known, strict=True))
                    series.append(Series(label, xs, ys, "line" if joined else "marks", colour))
            if series:
                up = _plan_axis(title, [y for one in series for y in one.y])
                yield Panel(sheet.where, _across(x, sheet.rows), up, series)


def _plan_rankings(rows: Sequence[Row], axes: Sequence[str]) -> Iterator[Panel]:
    for where, names, some in _pages(rows, axes):
        for title, keys in _PLAN_PANELS.items():
            known = {at: v for at, r in enumerate(some) if (v := _plan_value(r, keys)) is not None}
            if values := list(known.values()):
                series = Series("plan", values, [*known], "marks", 0)
                yield Panel(where, _plan_axis(title, values), names, [series])
