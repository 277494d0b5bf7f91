"""Time, speedup and the planner's figures, against what was swept."""

from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.engine.result import Row
from orchestrator.report import scales, words
from orchestrator.report.curves import (
    Lines,
    break_even,
    count_of,
    curves,
    grouped,
    is_number,
    is_of_kernel,
    is_of_mask,
    mark_of,
    over_dense,
    telling,
    unvaried,
)
from orchestrator.report.drawing import Chart, Kind, Panel, Series
from orchestrator.report.scales import MOST_NAMES, Axis
from orchestrator.report.sheets import Look, Sheet, colours, places, sheets
from orchestrator.report.text import abridged
from orchestrator.util.files import file_name

_LONGEST_NAME = 64
_FIELDS = {"speedup": "speedup", "time": "time_us"}
_INTERVALS = {
    "speedup": "speedup_ci",
    "time_us": "time_ci_us",
    "baseline_time_us": "baseline_ci_us",
}
# Each panel shows the first of its fields that a row has.
_PLAN_PANELS = {
    "Boxes or tiles": ("boxes", "tiles"),
    "Builds": ("builds",),
    "Padding's share": ("padding",),
    "Time to split (ms)": ("split_ms",),
    "Time to merge (ms)": ("merge_ms",),
    "Time to build (ms)": ("build_ms",),
}
_CAPTION = "Bands and whiskers are 95% intervals, and a hollow mark is noisy."
_IDEAL_STEPS = 24


def curve_charts(rows: Sequence[Row], axes: Sequence[str]) -> Iterator[Chart]:
    """`rows` have a time."""
    planned = any(a.startswith("plan") for a in axes) or any(row["boxes"] for row in rows)
    found = curves(rows, axes)
    for x, lines in found.items():
        of_all = sheets(lines, axes, x)
        for quantity, y in _FIELDS.items():
            if kept := [some for line in lines if (some := [row for row in line if row[y]])]:
                is_whole = sum(map(len, kept)) == sum(map(len, lines))
                joined = _are_joined(kept)
                own = of_all if is_whole else sheets(kept, axes, x)
                panels = [curve_panel(sheet, x, y, joined) for sheet in own]
                crosses = any(s.crossing is not None for panel in panels for s in panel.series)
                ring = " A ring is a break-even sparsity." * crosses
                yield _chart(quantity, x, panels, _CAPTION + ring)
        if planned:
            yield _chart("plan", x, list(_plan_panels(of_all, x, _are_joined(lines))), "")
    for quantity, y in () if found else _FIELDS.items():
        if kept_rows := [row for row in rows if row[y]]:
            panels = [_ranking(*page, y) for page in _pages(kept_rows, axes)]
            yield _chart(quantity, "point", panels, _CAPTION)
    if planned and not found:
        yield _chart("plan", "point", list(_plan_rankings(rows, axes)), "")


def _are_joined(lines: Lines) -> bool:
    return any(len(line) > 1 for line in lines)


def _chart(quantity: str, x: str, panels: list[Panel], caption: str) -> Chart:
    title = f"{quantity.capitalize()} {'by' if x == 'point' else 'against'} {words.noun(x)}"
    return Chart(f"{quantity}_vs_{file_name(x)}", title, caption, panels)


def _measured(rows: list[Row], y: str) -> dict[str, Any]:
    """What a series has, beside its places."""
    found: dict[str, Any] = {"points": [row["point"] for row in rows]}
    if any(hollow := [bool(row.get("noisy")) for row in rows]):
        found["hollow"] = hollow
    if reach := _INTERVALS.get(y):  # A log axis has no place for zero.
        found["low"] = [max(row[y] - (row.get(reach) or 0), row[y] / 1e3) for row in rows]
        found["high"] = [row[y] + (row.get(reach) or 0) for row in rows]
    return found


def curve_panel(sheet: Sheet, x: str, y: str, joined: bool) -> Panel:
    """Any field against any other. Values of `x` that are no numbers get a place each."""
    rows, series = sheet.rows, []
    named = None if all(is_number(row[x]) for row in rows) else places(rows, x)
    is_break_even = (x, y) == ("sparsity", "speedup") and not named

    def xs(line: list[Row]) -> list[float]:
        return [named[mark_of(row, [x])][0] for row in line] if named else [r[x] for r in line]

    for look, line in sheet.lines:
        found = break_even(over_dense(line)) if joined and is_break_even else None
        crossing = found.sparsity if found and found.kind == "at" else None
        kind: Kind = "line" if joined and len(line) > 1 else "marks"
        ys = [row[y] for row in line]
        series.append(look.series(xs(line), ys, kind, crossing=crossing, **_measured(line, y)))
        if y == "time_us" and (dense := [row for row in line if row.get("baseline_time_us")]):
            kind = "baseline" if joined and len(dense) > 1 else "crosses"
            colour = look.colour if _moves_baseline(sheet.by_colour) else None
            dash = look.dash * _moves_baseline(sheet.by_dash)
            ys = [row["baseline_time_us"] for row in dense]
            series.append(Series(f"{_kind(dense)} baseline", xs(dense), ys, kind, colour, dash))
    if named:
        names = abridged([words.value_text(x, value) for _, value in named.values()])
        across = Axis(words.axis_label(x), names=names, limits=(-0.5, len(names) - 0.5))
    else:
        across = _across(x, rows)
    up = _up(y, rows, series, [value for one in series for value in one.y])
    if y == "speedup":
        ends = across.limits or (min(xs(rows)), max(xs(rows)))
        series.append(Series("1×", ends, [1, 1], "guide"))
    if is_break_even:
        series += _ideal(across, up)
    return Panel(sheet.where, across, up, series)


def _moves_baseline(key: str) -> bool:
    return key not in ("", "block") and not is_of_kernel(key) and not is_of_mask(key)


def _ideal(across: Axis, up: Axis) -> list[Series]:
    """Unless it lies above the panel."""
    assert across.limits
    assert up.limits
    first, last = 1 - max(across.limits[0], 0), max(1 - across.limits[1], 1 / up.limits[1])
    if last >= first:
        return []
    densities = [first * (last / first) ** (n / _IDEAL_STEPS) for n in range(_IDEAL_STEPS + 1)]
    xs, ys = [1 - density for density in densities], [1 / density for density in densities]
    return [Series("ideal: 1 / density", xs, ys, "guide", dash=2)]


def _across(x: str, rows: list[Row]) -> Axis:
    make = scales.share_axis if words.is_share(x) else scales.number_axis
    return make(words.axis_label(x, rows), [row[x] for row in rows])


def _up(y: str, rows: Sequence[Row], series: list[Series], values: list[float]) -> Axis:
    label = words.axis_label(y)
    if y not in _INTERVALS:
        return scales.share_axis(label, values) if words.is_share(y) else _amounts(label, values)
    reach = [end for one in series for end in (*(one.low or ()), *(one.high or ()))]
    if y == "speedup":
        label, values = f"Speedup over {_kind(rows)} (×)", [*values, 1]
    if any(one.crossing is not None for one in series):  # Its label needs room under the curves.
        values = [*values, min(values) * (min(values) / max(values)) ** 0.12]
    return scales.log_axis(label, values, reach)


def _amounts(label: str, values: list[float]) -> Axis:
    if min(values) > 0 and max(values) > 30 * min(values):
        return scales.log_axis(label, values)
    return Axis(label, limits=(0, 1.08 * max(values) or 1) if min(values) >= 0 else None)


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
        if not named or count_of(rows, [key, *named]) <= MOST_NAMES:
            named.insert(0, key)
    apart, fixed = [key for key in keys if key not in named], unvaried(rows, axes)
    if not named:
        named, fixed = fixed or ["op"], []
    for group in grouped(rows, apart):
        for first in range(0, len(group), MOST_NAMES):
            some = group[first : first + MOST_NAMES]
            where = words.phrases(some[0], [*apart, *fixed])
            if len(group) > MOST_NAMES:
                where["point"] = f"from point {some[0]['point']}"
            yield where, Axis("", names=_names(some, named)), some


def _names(rows: list[Row], keys: list[str]) -> list[str]:
    """Each key's words are cut first, so that a long path leaves room for the back end."""
    columns = [abridged([words.phrases(row, [key]).get(key, "") for row in rows]) for key in keys]
    joined = (", ".join(filter(None, parts)) for parts in zip(*columns, strict=True))
    names = [name or row["name"] for name, row in zip(joined, rows, strict=True)]
    return abridged(names, _LONGEST_NAME)


def _ranking(where: dict[str, str], names: Axis, rows: list[Row], y: str) -> Panel:
    series, colour_of = [], colours(rows, "backend")
    place_of = {id(row): at for at, row in enumerate(rows)}
    for own in grouped(rows, ["backend"]):
        colour = colour_of[mark_of(own[0], ["backend"])]
        look = Look(words.phrase("backend", own[0]["backend"]), colour, marker=colour)
        at = [place_of[id(row)] for row in own]
        series.append(look.series([row[y] for row in own], at, "marks", **_measured(own, y)))
    dense = {at: row["baseline_time_us"] for at, row in enumerate(rows) if row["baseline_time_us"]}
    if y == "speedup":
        series.append(Series("1×", [1, 1], [-0.5, len(rows) - 0.5], "guide"))
    elif dense:
        series.append(Series(f"{_kind(rows)} baseline", [*dense.values()], [*dense], "crosses"))
    return Panel(where, _up(y, rows, series, [x for s in series for x in s.x]), names, series)


def _plan_value(row: Row, keys: Sequence[str]) -> float | None:
    return next((row[key] for key in keys if row[key] is not None), None)


def _plan_panels(found: list[Sheet], x: str, joined: bool) -> Iterator[Panel]:
    for sheet in found:
        across = _across(x, sheet.rows)
        for title, keys in _PLAN_PANELS.items():
            series = []
            for look, line in sheet.lines:
                known = [(row[x], v) for row in line if (v := _plan_value(row, keys)) is not None]
                if known:
                    xs, ys = map(list, zip(*known, strict=True))
                    series.append(look.series(xs, ys, "line" if joined else "marks"))
            if series:
                up = _amounts(title, [y for one in series for y in one.y])
                yield Panel(sheet.where, across, up, series)


def _plan_rankings(rows: Sequence[Row], axes: Sequence[str]) -> Iterator[Panel]:
    for where, names, some in _pages(rows, axes):
        for title, keys in _PLAN_PANELS.items():
            known = {at: v for at, r in enumerate(some) if (v := _plan_value(r, keys)) is not None}
            if values := list(known.values()):
                series = Series("plan", values, [*known], "marks", 0, marker=0)
                yield Panel(where, _amounts(title, values), names, [series])
