"""What a parent run gets when its sweep ends."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.result import Row, succeeded
from orchestrator.report.charts import Progress, charts
from orchestrator.report.curves import (
    BreakEven,
    Lines,
    axes_of,
    break_evens,
    curves,
    label_of,
    line_names,
    over_dense,
)
from orchestrator.report.page import page
from orchestrator.report.words import setting
from orchestrator.tracking import records
from orchestrator.tracking.records import RunRecord
from orchestrator.util.errors import Status, cause_of

# Each becomes a metric of its own, with a chart in MLflow. The report has them all.
_MOST_CURVES = 12
_MOST_BREAK_EVENS = 50
# A larger sweep's page would take the driver long, and much memory. `kernelsweep report` makes it.
_MOST_REPORTED = 20_000
_SPARSITY_UNITS = {"_percent": 100, "_permille": 10**3, "_ppm": 10**6, "_ppb": 10**9}


@dataclass(frozen=True)
class SweepSummary:
    """How a sweep has ended."""

    name: str
    axes: list[str]
    shared: dict[str, Any]
    unfinished: int  # Points that the time didn't suffice for.
    best: Row | None  # Of a search.


def closing_record(
    summary: SweepSummary,
    rows: list[Row],
    progress: Progress | None,
    profile: dict[str, Any],
    files: dict[str, bytes],
    warn: Callable[[str], None],
) -> RunRecord:
    """Without the searches' `progress`, it has no report."""
    files = dict(files)
    counts, axes = Counter(row["status"] for row in rows), axes_of(rows)
    metrics: dict[str, float] = {
        "points": len(rows),
        "points_ok": counts[Status.OK],
        "points_failed": len(rows) - counts[Status.OK] - counts[Status.UNSUPPORTED],
    }
    if speedups := [row["speedup"] for row in over_dense(rows)]:
        metrics["speedup_geomean"] = statistics.geometric_mean(speedups)
    crossings = break_evens(rows, axes)
    metrics |= _break_even_metrics(crossings)
    metrics |= {f"time.{k}": v for k, v in profile.items() if k.endswith("_s") and v is not None}
    try:
        if 0 < len(rows) <= _MOST_REPORTED and progress is not None:
            files.update(_report(summary.name, rows, axes, progress, crossings))
    except Exception as error:  # No picture is worth a sweep's figures.
        cause = cause_of(error)
        warn(f"cannot draw all of the report ({cause}). `kernelsweep report` tries again.")
    best = summary.best
    tags = {"best_point": best["point"], "best": best["name"]} if best else {}
    return records.record(
        "",
        "KILLED" if summary.unfinished else "FINISHED" if succeeded(rows) else "FAILED",
        params=summary.shared,
        tags=tags | {records.DESCRIPTION: _description(rows, crossings, "report.html" in files)},
        metrics=metrics,
        series=dict(_curve_metrics(rows, axes)),
        files=files,
    )


def _report(
    name: str, rows: list[Row], axes: list[str], progress: Progress, crossings: Sequence[BreakEven]
) -> Iterator[tuple[str, bytes]]:
    found, common = charts(rows, axes, progress), setting(rows)
    yield "report.html", page(name, rows, axes, found, crossings)

    from orchestrator.report import figures  # matplotlib is slow to import.

    for chart in (chart for chart in found if "_vs_" in chart.name):
        drawn = figures.draw(figures.pages(chart)[0], common, ["png"], 150, figures.Layout())
        yield from ((f"plots/{file}", content) for file, content in drawn.items())


def _named(stem: str, label: str) -> str:
    """MLflow groups charts by what stands before a slash, and takes no equals sign."""
    return stem + "/" * bool(label) + re.sub(r"[^\w .:-]", "_", label.replace("=", ":"))


def _break_even_metrics(crossings: Sequence[BreakEven]) -> dict[str, float]:
    """Each curve's under its label, and the best one's under none."""
    named = [(one, one.label) for one in crossings if len(crossings) <= _MOST_BREAK_EVENS]
    if crossings:
        named.append((min(crossings, key=lambda one: (one.kind == "above", one.sparsity)), ""))
    metrics = {
        _named("break_even_sparsity" + f"_{one.kind}" * (one.kind != "at"), label): one.sparsity
        for one, label in named
    }
    missed = (label for one, label in named if one.kind == "above")
    return metrics | {_named("break_even_not_reached", label): 1 for label in missed}


def _curve_metrics(
    rows: list[Row], axes: list[str]
) -> Iterator[tuple[str, list[tuple[int, float]]]]:
    """The swept value is the step, which is a whole number."""
    for x, lines in curves([row for row in rows if row["time_us"]], axes).items():
        if len(lines) > _MOST_CURVES:
            continue
        unit, factor = _sparsity_unit(lines) if x == "sparsity" else ("", 1)
        for name, line in zip(line_names(lines, axes), lines, strict=True):
            steps = [round(row[x] * factor) for row in line]
            is_exact = x == "sparsity" or steps == [row[x] for row in line]
            if is_exact and 1 < len(line) == len(set(steps)) and max(map(abs, steps)) < 2**63:
                for y in ("speedup", "time_us"):
                    if values := [(s, r[y]) for s, r in zip(steps, line, strict=True) if r[y]]:
                        yield _named(f"{y}_vs_{x}{unit}", label_of(name)), values


def _sparsity_unit(lines: Lines) -> tuple[str, int]:
    """The coarsest that moves no point by over 0.05%, or by over a twentieth of its density."""
    values = [{row["sparsity"] for row in line} for line in lines]

    def fits(factor: int, own: set[float]) -> bool:
        is_near = (abs(round(s * factor) / factor - s) <= min(5.01e-4, (1 - s) / 20) for s in own)
        return all(is_near) and len({round(s * factor) for s in own}) == len(own)

    *coarser, finest = _SPARSITY_UNITS.items()
    return next((unit for unit in coarser if all(fits(unit[1], own) for own in values)), finest)


def _description(rows: list[Row], crossings: Sequence[BreakEven], has_report: bool) -> str:
    """Markdown, at the top of the run's page."""
    lines = [f"`{', '.join(setting(rows))}`"] if rows else []
    if compared := over_dense(rows):
        best = max(compared, key=lambda row: row["speedup"])
        lines.append(f"Highest speedup: **{best['speedup']:.2f}×** at `{best['name']}`")
    lines += [
        f"Break-even sparsity{f' of `{one.label}`' * bool(one.label)}: **{one}**"
        for one in crossings[:_MOST_CURVES]
    ]
    lines += ["All curves: `report.html`, under Artifacts"] * has_report
    lines += ["All curves: run `kernelsweep report`"] * (len(rows) > _MOST_REPORTED)
    return "\n".join(f"- {line}" for line in lines)
