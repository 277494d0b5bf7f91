"""All charts of a sweep."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.engine.result import Row
from orchestrator.report import curves, words
from orchestrator.report.curve_charts import curve_charts
from orchestrator.report.curves import count_of, grouped, mark_of, telling, unvaried
from orchestrator.report.drawing import Chart, Panel, Series
from orchestrator.report.scales import Axis, log_axis
from orchestrator.report.sheets import colours, places, sheets
from orchestrator.report.text import abridged, shortened
from orchestrator.util.errors import Status

# By point: each trial that was the best so far, and the last one, with the best time then.
Progress = Mapping[int, Sequence[tuple[int, float]]]

_MOST_CAUSES = 15
_LONGEST_CAUSE = 70
_DENSE, _SPARSE = "dense library", "sparse library"


def charts(rows: Sequence[Row], axes: Sequence[str], progress: Progress) -> list[Chart]:
    timed = [row for row in rows if row["time_us"]]
    found = list(curve_charts(timed, axes)) if timed else []
    others = _winners(timed, axes), _roofline(timed, axes), _tuning(rows, axes, progress)
    return found + [chart for chart in (*others, _failures(rows, axes)) if chart.panels]


def _winners(rows: Sequence[Row], axes: Sequence[str]) -> Chart:
    """Each back end is held to its best plan and tuning."""
    problem = [axis for axis in axes if not curves.is_of_kernel(axis)]
    keys = telling(rows, problem)
    by_size = sorted(keys, key=lambda key: (key.endswith("seed"), -count_of(rows, [key])))
    across, down = (*by_size, "", "")[:2]
    apart = [key for key in keys if key not in (across, down)]
    colour_of, panels = colours(rows, "backend"), []
    named = [*apart, *unvaried(rows, problem)]
    for group in grouped(rows, apart) if len(colour_of) > 1 else ():
        columns, lines = places(group, across), places(group, down)
        cells = defaultdict(list)
        for cell in grouped(group, keys):
            name, row, text = _winner(cell)
            place = columns[mark_of(row, [across])][0], lines[mark_of(row, [down])][0]
            colour = None if name in (_DENSE, _SPARSE) else colour_of[mark_of(row, ["backend"])]
            cells[name, colour].append((*place, row["point"], text))
        series = []
        for (name, colour), won in cells.items():
            x, y, points, texts = map(list, zip(*won, strict=True))
            series.append(Series(name, x, y, "cells", colour, points=points, texts=texts))
        x_axis, y_axis = (
            Axis(
                words.axis_label(key, group),
                names=abridged(
                    ["" if v is None else words.value_text(key, v) for _, v in at.values()]
                ),
            )
            for key, at in ((across, columns), (down, lines))
        )
        panels.append(Panel(words.phrases(group[0], named), x_axis, y_axis, series))
    caption = (
        "A cell has the winner's colour, and its lead over the runner-up, which it names. "
        "≈ means that their intervals overlap."
    )
    return Chart("winners", "Which back end wins where", caption, panels)


def _winner(cell: list[Row]) -> tuple[str, Row, str]:
    bests = (min(own, key=lambda row: row["time_us"]) for own in grouped(cell, ["backend"]))
    field = [
        (row["time_us"], row["time_ci_us"] or 0, words.phrase("backend", row["backend"]), row)
        for row in bests
    ]
    best = min(field, key=lambda entry: entry[0])[3]
    if best["baseline"] == "library" and best["baseline_time_us"]:
        library = _SPARSE if best.get("sparse_baseline") else _DENSE
        field.append((best["baseline_time_us"], best["baseline_ci_us"] or 0, library, best))
    (time, reach, name, row), *others = sorted(field, key=lambda entry: entry[0])
    if not others:
        return name, row, "alone"
    next_time, next_reach, runner_up, _ = others[0]
    runner_up = "dense" if runner_up == _DENSE else runner_up
    if time + reach < next_time - next_reach:
        return name, row, f"{next_time / time:.2f}×\nover {runner_up}"
    return name, row, f"≈ {runner_up}"


def _roofline(rows: Sequence[Row], axes: Sequence[str]) -> Chart:
    rows = [row for row in rows if row["tflops"] and row["gbps"]]
    apart = telling(rows, ["device_model", "dtype", "threads"])
    keys = [key for key in ("backend", "op") if key in axes]
    named = [*apart, *(key for key in unvaried(rows, axes) if key not in keys)]
    by_colour, by_dash = (*keys, "", "")[:2]
    panels = []
    for group in grouped(rows, apart):
        series = []
        for sheet in sheets(grouped(group, keys), keys, by_colour=by_colour, by_dash=by_dash):
            for look, own in sheet.lines:
                x, y = [1e3 * r["tflops"] / r["gbps"] for r in own], [r["tflops"] for r in own]
                series.append(look.series(x, y, "marks", points=[row["point"] for row in own]))
        xs, ys = [x for s in series for x in s.x], [y for s in series for y in s.y]
        known = ((row["peak_tflops"], row["peak_gbps"]) for row in group if row["peak_gbps"])
        if peaks := next(known, None):
            ridge = 1e3 * peaks[0] / peaks[1]
            xs = [min(*xs, ridge) / 2, ridge, max(*xs, ridge) * 2]
            roof = [xs[0] * peaks[1] / 1e3, peaks[0], peaks[0]]
            series.append(Series("measured peaks", xs, roof, "guide", dash=2))
            ys += roof
        x_axis = log_axis("Arithmetic intensity (useful FLOP/byte)", xs)
        y_axis = log_axis(words.axis_label("tflops"), ys)
        panels.append(Panel(words.phrases(group[0], named), x_axis, y_axis, series))
    caption = "A point can lie above the roof where its arrays stay in a cache."
    if not any(row["peak_gbps"] for row in rows):
        caption = "The device's peaks were not measured: roofline=true adds the roof."
    return Chart("roofline", "Roofline", caption, panels)


def _tuning(rows: Sequence[Row], axes: Sequence[str], progress: Progress) -> Chart:
    tuned = [[row, row] for row in rows if progress.get(row["point"])]  # Each is a line of its own.
    panels = []
    for sheet in sheets(tuned, axes) if tuned else ():
        series = []
        for look, (row, _) in sheet.lines:
            trials, times = map(list, zip(*progress[row["point"]], strict=True))
            series.append(look.series(trials, times, "steps"))
        most = max(trial for one in series for trial in one.x)
        step = max(1, 5 * math.ceil(most / 30)) if most > 8 else 1
        across = Axis("Trial", ticks=[*range(step, int(most) + 1, step)])
        up = log_axis("Best time so far (µs)", [time for one in series for time in one.y])
        panels.append(Panel(sheet.where, across, up, series))
    caption = "These are screenings. A point's time is that of its final."
    return Chart("tuning", "Tuning progress", caption, panels)


def _failures(rows: Sequence[Row], axes: Sequence[str]) -> Chart:
    """Messages that differ only in their numbers have one cause."""
    failed = [row for row in rows if not row["time_us"]]
    examples: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in failed:
        status, message = row["status"], (row["error"] or "").partition("\n")[0]
        if "backend" in axes:
            message = f"{words.phrase('backend', row['backend'])}: {message}"
        examples[status, re.sub(r"(?<![\w.])\d[\d.,]*(e-?\d+)?", "#", message)][message] += 1
    causes = sorted(examples, key=lambda cause: -examples[cause].total())[:_MOST_CAUSES]
    texts = [next(iter(examples[c])) if len(examples[c]) == 1 else c[1] for c in causes]
    series = []
    for colour, status in enumerate(Status):
        if bars := [at for at, cause in enumerate(causes) if cause[0] == status]:
            counts = [examples[causes[at]].total() for at in bars]
            own = [texts[at] for at in bars]
            label = "no time" if status is Status.OK else words.noun(status)
            series.append(Series(label, counts, bars, "bars", colour, texts=own))
    names = [shortened(text, _LONGEST_CAUSE) for text in texts]
    panels = [Panel({}, Axis("Points"), Axis("", names=names), series)] if series else []
    left = len(examples) - len(causes)
    caption = f"{len(failed):,} of {len(rows):,} points have no time."
    caption += f" {left} rarer causes are left out." * bool(left)
    return Chart("failures", "Failures by cause", caption, panels)
