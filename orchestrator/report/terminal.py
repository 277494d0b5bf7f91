"""Progress, failures and the closing table. Results go to stdout, warnings to stderr."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from orchestrator.devices import Device
from orchestrator.errors import Failure, Status
from orchestrator.point import Point
from orchestrator.result import Row
from orchestrator.space.agenda import Agenda
from orchestrator.tuning.base import Trial

_MOST_ROWS = 60
_MOST_CAUSES = 10
_TIMES = ("time µs", "±", "dense µs", "speedup", "±")
# Columns that appear once a row has something to say in them: the cell, and whether it has.
_EXTRAS: dict[str, tuple[Callable[[Row], str], Callable[[Row], bool]]] = {
    "by block": (
        lambda row: _share(row["block_sparsity"]),
        lambda row: abs(row["block_sparsity"] - row["sparsity"]) >= 5e-4,
    ),
    "skipped": (
        lambda row: _share(row["skipped_work"]),
        lambda row: abs(row["skipped_work"] - row["block_sparsity"]) >= 5e-4,
    ),
    "ran as": (
        lambda row: row["plan_used"] or "",
        lambda row: row["plan_used"] not in (None, "tiles", row["plan"]),
    ),
    "of roofline": (
        lambda row: f"{row['roofline_share']:.0%}" if row["roofline_share"] else "",
        lambda row: bool(row["roofline_share"]),
    ),
    "boxes": (lambda row: str(row["boxes"] or ""), lambda row: bool(row["boxes"])),
}


def _console(stderr: bool) -> Console:
    # Without markup, so that users' text and compilers' messages stay as they are.
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Console(Console):
    """A closed pipe or a log on a full disk must not end a sweep."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def print(self, *objects: Any, **options: Any) -> None:
        shown = (visible(part) if isinstance(part, str) else part for part in objects)
        with contextlib.suppress(OSError, UnicodeError):
            super().print(*shown, **options)


def visible(text: str) -> str:
    """Control characters would be commands to the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


class Terminal:
    def __init__(self) -> None:
        self._out, self._err = _console(stderr=False), _console(stderr=True)
        self._total, self._done, self._trials = 0, 0, 0
        self._said: set[str] = set()
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            "points",
            TimeElapsedColumn(),
            "{task.description}",
            console=self._out,
            transient=True,
            refresh_per_second=1,  # Drawing takes time from a CPU that is being timed.
            redirect_stderr=self._err.is_terminal,
        )
        self._bar = self._progress.add_task("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._err.print(f"warning: {message}", style="yellow")

    def start(self, total: int, devices: list[Device], to_run: int | None) -> None:
        """Without `to_run`, not all points are known yet, and `total` is a bound."""
        points = counted(total, "point")
        counts = f"Up to {points}," if to_run is None else f"{points}, {to_run} to run,"
        self._out.print(f"{counts} on {_models(devices)}")
        self._set_total(total)
        if self._out.is_terminal:
            self._progress.start()

    def planned(self, total: int, to_run: int, left_out: int) -> None:
        ruled_out = f", and {left_out} left out by sweep.where" * bool(left_out)
        self._out.print(f"All are checked: {counted(total, 'point')}, {to_run} to run{ruled_out}")
        self._set_total(total)

    def _set_total(self, total: int) -> None:
        self._total = total
        self._progress.update(self._bar, total=total)

    def dry_run(
        self, counts: Counter[str], causes: Counter[str], agenda: Agenda, devices: list[Device]
    ) -> None:
        self._out.print(f"{counted(agenda.taken, 'point')} on {_models(devices)}")
        counts["left out by sweep.where"] = agenda.maker.left_out
        counts["that the search may add"] = 0 if agenda.exhausted else agenda.most - agenda.taken
        failures = counts.pop("cached failures", 0)
        for name in dict.fromkeys(["new", "cached", *(+counts)]):
            remark = f", of which {failures} failed (cache=retry tries them again)"
            self._out.print(
                f"{counts[name]:>8} {name}{remark * bool(name == 'cached' and failures)}"
            )
        for cause, points in causes.most_common(_MOST_CAUSES):
            self._out.print(f"{cause} (at {counted(points, 'point')})")
        if len(causes) > _MOST_CAUSES:
            self._out.print(f"Not shown: {counted(len(causes) - _MOST_CAUSES, 'more cause')}.")
        self._out.print("Nothing was run.")

    def trial(self, point: Point, trial: Trial) -> None:
        """If a candidate has failed, its point may still have others."""
        if trial.screened:
            self._trials += 1
            self._progress.update(self._bar, description=counted(self._trials, "trial"))
        if not isinstance(trial.outcome, Failure):
            return
        if trial.screened and trial.outcome.status is Status.UNSUPPORTED:
            return  # A search space may well reach past what a device can run.
        params = " ".join(f"{name}={value}" for name, value in trial.params.items())
        line = f"{point.name}: {trial.outcome.status}: {trial.outcome.message}"
        self._said.add(line)
        self._out.print(f"failed: {line}" + (f" ({params})" if params else ""), style="red")

    def result(self, row: Row) -> None:
        self._done += 1
        self._progress.update(self._bar, advance=1)
        ok = row["status"] == Status.OK
        text = f"{shown_time(row['time_us'])} µs" if ok else row["status"]
        if row["speedup"]:
            text += f", {row['speedup']:.2f}x the baseline"
        if notes := _notes(row):
            text += f" ({notes})"
        line = f"{row['name']}: {text}"
        if row["error"] and f"{row['name']}: {row['status']}: {row['error']}" not in self._said:
            line += f": {row['error']}"
        style = None if ok else "yellow" if row["status"] == Status.UNSUPPORTED else "red"
        self._out.print(f"[{self._done}/{self._total}] {line}", style=style)

    def summary(self, rows: list[Row], axes: list[str]) -> None:
        self._stop()
        if not rows:
            return
        if not axes:  # An op without a mask may have sizes of its own.
            masked = rows[0]["mask"] != "none"
            axes = (
                ["op", "mask", *(["seq_len"] if rows[0]["seq_len"] else [])] if masked else ["op"]
            )
        extras = {
            header: cell
            for header, (cell, matters) in _EXTRAS.items()
            if any(matters(row) for row in rows)
        }
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for header in (*map(visible, axes), "status", "sparsity", *extras, *_TIMES):
            table.add_column(header, justify="right")
        table.add_column("")
        for row in rows[:_MOST_ROWS]:
            time, speedup = row["time_us"], row["speedup"]
            table.add_row(
                *("" if row[axis] is None else visible(str(row[axis])) for axis in axes),
                row["status"],
                _share(row["sparsity"]),
                *(cell(row) for cell in extras.values()),
                shown_time(time),
                f"{row['time_ci_us'] / time:.1%}" if time else "",
                shown_time(row["baseline_time_us"]),
                f"{speedup:.2f}x" if speedup else "",
                f"{row['speedup_ci'] / speedup:.1%}" if speedup else "",
                _notes(row),
            )
        self._out.width = 10_000  # A narrow window may wrap the table, but no figure is cut.
        self._out.print(table)
        if len(rows) > _MOST_ROWS:
            self._out.print(f"{len(rows) - _MOST_ROWS} more rows are in results.csv.")
        if any(row["noisy"] for row in rows):
            self._out.print("noisy: measure.max_time ran out before measure.precision was reached.")
        notes = Counter(note for row in rows if row["note"] for note in row["note"].split("; "))
        for note, points in notes.most_common(_MOST_ROWS):
            where = "" if points == len(rows) else f" (at {counted(points, 'point')})"
            self._out.print(f"note: {note}{where}.")

    def ending(self, unfinished: int, best: Row | None, figure: str) -> None:
        if unfinished:
            self._out.print(
                f"sweep.seconds ran out with {counted(unfinished, 'point')} to go, which have the "
                "status timeout. The same command goes on from here."
            )
        if best:
            self._out.print(f"Best:    {best['name']}: {figure}={best[figure]:.4g}")

    def pointers(
        self, timesheet: dict[str, Any], folder: Path, parent: str | None, ui: str | None
    ) -> None:
        if devices := [device for device in timesheet["devices"] if device["jobs"]]:
            wall = timesheet["wall_s"]
            busy, starved = (
                sum(device[key] for device in devices) / len(devices) / wall
                for key in ("busy_s", "idle_with_work_s")
            )
            self._out.print(
                f"Time:    {wall:.0f} s; {counted(len(devices), 'device')} busy for {busy:.0%} of "
                f"it, and idle with work ready for {starved:.0%}"
            )
        self._out.print(f"Results: {folder / 'results.csv'} and .jsonl")
        if parent:
            self._out.print(f"Sweep:   {parent[:8]}, for kernelsweep ui, report and compare")
        if ui:
            self._out.print(f"MLflow:  {ui}")


def _models(devices: list[Device]) -> str:
    return "; ".join(
        f"{d.model}, {counted(d.units, 'thread')}" if d.kind == "cpu" else d.model for d in devices
    )


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _share(value: float) -> str:
    """Rounding must not make a mask look empty or full."""
    text = f"{value:.1%}"
    partly = 0 < round(value, 12) < 1  # Beyond the rounding error of a sum of shares.
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if partly else text


def shown_time(us: float | None) -> str:
    if us is None:
        return ""
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:.0f}"


def _notes(row: Row) -> str:
    return ", ".join(note for note in ("cached", "noisy") if row[note])
