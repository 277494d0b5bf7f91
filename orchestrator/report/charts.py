"""All charts of a sweep."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.engine.result import Row
from orchestrator.report import curves, drawing
from orchestrator.report.curve_charts import curve_charts
from orchestrator.report.curves import count_of, grouped, label_of, mark_of, telling
from orchestrator.report.drawing import Axis, Chart, Panel, Series, log_axis, where_of
from orchestrator.report.text import counted, shortened
from orchestrator.util.errors import Status

# By point: each trial that was the best so far, and the last one, with the best time then.
Progress = Mapping[int, Sequence[tuple[int, float]]]

_MOST_CAUSES = 15
_LONGEST_CAUSE = 70
_DENSE = "dense library"
_USUAL_SIZES = "op.seq_len", "op.batch", "op.heads", "op.head_dim"


def charts(rows: Sequence[Row], axes: Sequence[str], progress: Progress) -> list[Chart]:
    timed = [row for row in rows if row["time_us"]]
    found = list(curve_charts(timed, axes)) if timed else []
    others = _winners(timed, axes), _roofline(timed, axes), _tuning(rows, axes, progress)
    return found + [chart for chart in (*others, _failures(rows)) if chart.panels]


def setting(rows: Sequence[Row]) -> str:
    """What all rows have in common, of that which their op heeds."""
    first = {key: value for key, value in rows[0].items() if count_of(rows, [key]) == 1}
    masked = first.get("mask") != "none"
    own = first.get("op") in ("custom", "expr")  # Its code need not use the usual sizes.
    sizes = [
        key
        for key, value in first.items()
        if key.startswith("op.") and not key.startswith("op.block")
        if (curves.is_number(value) or key in ("op.shape", "op.path", "op.layout"))
        if not (own and key in _USUAL_SIZES)
    ]
    problem = label_of(first, ["op", *["mask", "block"] * masked, *sizes]).replace(" op.", " ")
    device = first.get("device_model") or ""
    if threads := first.get("threads"):
        device += f", {counted(threads, 'thread')}"
    kernel = f"{label_of(first, ['backend', 'dtype'])} {device}".strip()
    return "\n".join(filter(None, (problem, kernel)))


def _winners(rows: Sequence[Row], axes: Sequence[str]) -> Chart:
    """Each back end is held to its best plan and tuning."""
    places = telling(rows, [axis for axis in axes if not curves.is_of_kernel(axis)])
    by_size = sorted(places, key=lambda key: (key.endswith("seed"), -count_of(rows, [key])))
    across, down = by_size[:1], by_size[1:2]
    apart = [key for key in places if key not in (*across, *down)]
    backends = list(dict.fromkeys(row["backend"] for row in rows))
    panels = []
    for group in grouped(rows, apart) if len(backends) > 1 else ():
        columns, lines = _categories(group, across), _categories(group, down)
        cells = defaultdict(list)
        for cell in grouped(group, places):
            name, row, text = _winner(cell)
            place = columns[mark_of(row, across)][0], lines[mark_of(row, down)][0]
            cells[name].append((*place, row["point"], text))
        series = []
        for name, won in cells.items():
            x, y, points, texts = map(list, zip(*won, strict=True))
            colour = backends.index(name) % len(drawing.COLOURS) if name in backends else None
            series.append(Series(name, x, y, "cells", colour, points=points, texts=texts))
        x_axis, y_axis = (
            Axis("".join(keys), names=[name for _, name in found.values()])
            for keys, found in ((across, columns), (down, lines))
        )
        panels.append(Panel(where_of(group[0], apart), x_axis, y_axis, series))
    caption = "A cell has the lead over the runner-up, or ≈ where their intervals overlap."
    return Chart("winners", "Which back end wins where", caption, panels)


def _categories(rows: list[Row], keys: list[str]) -> dict[tuple[object, ...], tuple[int, str]]:
    heads = [group[0] for group in grouped(rows, keys)]
    if keys and all(curves.is_number(row.get(keys[0])) for row in heads):
        heads.sort(key=lambda row: row[keys[0]])
    return {
        mark_of(row, keys): (at, "".join(where_of(row, keys).values()))
        for at, row in enumerate(heads)
    }


def _winner(cell: list[Row]) -> tuple[str, Row, str]:
    bests = (min(own, key=lambda row: row["time_us"]) for own in grouped(cell, ["backend"]))
    field = [(r["time_us"], r["time_ci_us"] or 0, r["backend"], r) for r in bests]
    best = min(field, key=lambda entry: entry[0])[3]
    if best["baseline"] == "library" and best["baseline_time_us"]:
        field.append((best["baseline_time_us"], best["baseline_ci_us"] or 0, _DENSE, best))
    (time, reach, name, row), *others = sorted(field, key=lambda entry: entry[0])
    if not others:
        return name, row, "alone"
    is_clear = time + reach < others[0][0] - others[0][1]
    return name, row, f"{others[0][0] / time:.2f}×" if is_clear else "≈"


def _roofline(rows: Sequence[Row], axes: Sequence[str]) -> Chart:
    rows = [row for row in rows if row["tflops"] and row["gbps"]]
    apart = telling(rows, ["device_model", "dtype", "threads"])
    keys = [key for key in telling(rows, ["op", "backend"]) if key in axes]
    labels = list(dict.fromkeys(label_of(row, keys) for row in rows))
    panels = []
    for group in grouped(rows, apart):
        series = []
        for own in grouped(group, keys):
            label = label_of(own[0], keys)
            x, y = [1e3 * r["tflops"] / r["gbps"] for r in own], [r["tflops"] for r in own]
            points = [row["point"] for row in own]
            colour = labels.index(label) % len(drawing.COLOURS)
            series.append(Series(label or "kernel", x, y, "marks", colour, points=points))
        xs, ys = [x for s in series for x in s.x], [y for s in series for y in s.y]
        known = ((row["peak_tflops"], row["peak_gbps"]) for row in group if row["peak_gbps"])
        if peaks := next(known, None):
            ridge = 1e3 * peaks[0] / peaks[1]
            xs = [min(*xs, ridge) / 2, ridge, max(*xs, ridge) * 2]
            roof = [xs[0] * peaks[1] / 1e3, peaks[0], peaks[0]]
            series.append(Series("measured peaks", xs, roof, "guide"))
            ys += roof
        x_axis, y_axis = log_axis("useful FLOP for each byte", xs), log_axis("TFLOP/s", ys)
        panels.append(Panel(where_of(group[0], apart), x_axis, y_axis, series))
    caption = "A point can lie above the roof where its arrays stay in a cache."
    if not any(row["peak_gbps"] for row in rows):
        caption = "The device's peaks were not measured: roofline=true adds the roof."
    return Chart("roofline", "Roofline", caption, panels)


def _tuning(rows: Sequence[Row], axes: Sequence[str], progress: Progress) -> Chart:
    tuned = [[row, row] for row in rows if progress.get(row["point"])]  # Each is a line of its own.
    panels = []
    for sheet in drawing.sheets(tuned, axes) if tuned else ():
        series = []
        for label, colour, (row, _) in sheet.lines:
            trials, times = map(list, zip(*progress[row["point"]], strict=True))
            series.append(Series(label, trials, times, "steps", colour))
        most = max(trial for one in series for trial in one.x)
        step = max(1, 5 * math.ceil(most / 30)) if most > 8 else 1
        across = Axis("trial", ticks=[*range(step, int(most) + 1, step)])
        up = log_axis("best time so far (µs)", [time for one in series for time in one.y])
        panels.append(Panel(sheet.where, across, up, series))
    caption = "These are screenings. A point's time is that of its final."
    return Chart("tuning", "Tuning progress", caption, panels)


def _failures(rows: Sequence[Row]) -> Chart:
    """Messages that differ only in their numbers have one cause."""
    failed = [row for row in rows if not row["time_us"]]
    messages = ((r["status"], curves.text_of(r["error"] or "").partition("\n")[0]) for r in failed)
    examples: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for status, message in messages:
        examples[status, re.sub(r"(?<![\w.])\d[\d.,]*(e-?\d+)?", "#", message)][message] += 1
    causes = sorted(examples, key=lambda cause: -examples[cause].total())[:_MOST_CAUSES]
    texts = [next(iter(examples[c])) if len(examples[c]) == 1 else c[1] for c in causes]
    series = []
    for colour, status in enumerate(Status):
        if places := [at for at, cause in enumerate(causes) if cause[0] == status]:
            counts = [examples[causes[at]].total() for at in places]
            own = [texts[at] for at in places]
            series.append(Series(status, counts, places, "bars", colour, texts=own))
    names = [shortened(text, _LONGEST_CAUSE) for text in texts]
    panels = [Panel({}, Axis("points"), Axis("", names=names), series)] if series else []
    left = len(examples) - len(causes)
    caption = f"{len(failed):,} of {len(rows):,} points have no time."
    caption += f" {left} rarer causes are left out." * bool(left)
    return Chart("failures", "Failures by cause", caption, panels)
