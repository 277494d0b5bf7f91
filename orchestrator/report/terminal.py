"""Progress, failures and the closing table. Results go to stdout, warnings to stderr."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from orchestrator.errors import Failure, Status
from orchestrator.point import Point
from orchestrator.result import Row
from orchestrator.tuning.base import Trial

_MOST_ROWS = 60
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
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Terminal:
    def __init__(self, total: int) -> None:
        self._out, self._err = _console(stderr=False), _console(stderr=True)
        self._total, self._done, self._trials = total, 0, 0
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
        self._bar = self._progress.add_task("", total=total)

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

    def start(self, points: list[Point], pending: int) -> None:
        devices = dict.fromkeys(
            f"{d.model}, {_count(d.units, 'thread')}" if d.kind == "cpu" else d.model
            for d in (point.device for point in points)
        )
        self._out.print(
            f"{_count(len(points), 'point')}, {pending} to run, on {'; '.join(devices)}"
        )
        if self._out.is_terminal:
            self._progress.start()

    def trial(self, point: Point, trial: Trial) -> None:
        """If a candidate has failed, its point may still have others."""
        if trial.screened:
            self._trials += 1
            self._progress.update(self._bar, description=_count(self._trials, "trial"))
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
        self._progress.update(self._bar, advance=1, refresh=not row["cached"])
        ok = row["status"] == Status.OK
        text = f"{_time(row['time_us'])} µs" if ok else row["status"]
        if row["speedup"]:
            text += f", {row['speedup']:.2f}x the baseline"
        if notes := _notes(row):
            text += f" ({notes})"
        line = f"{row['name']}: {text}"
        if row["error"] and f"{row['name']}: {row['status']}: {row['error']}" not in self._said:
            line += f": {row['error']}"
        style = None if ok else "yellow" if row["status"] == Status.UNSUPPORTED else "red"
        self._out.print(f"[{self._done}/{self._total}] {line}", style=style)

    def summary(self, rows: list[Row], axes: list[str], folder: Path, ui: str | None) -> None:
        self._stop()
        axes = axes or ["op", "mask", *(["seq_len"] if rows[0]["seq_len"] else [])]
        extras = {
            header: cell
            for header, (cell, matters) in _EXTRAS.items()
            if any(matters(row) for row in rows)
        }
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for header in (*axes, "status", "sparsity", *extras, *_TIMES):
            table.add_column(header, justify="right")
        table.add_column("")
        for row in rows[:_MOST_ROWS]:
            time, speedup = row["time_us"], row["speedup"]
            table.add_row(
                *("" if row[axis] is None else str(row[axis]) for axis in axes),
                row["status"],
                _share(row["sparsity"]),
                *(cell(row) for cell in extras.values()),
                _time(time),
                f"{row['time_ci_us'] / time:.1%}" if time else "",
                _time(row["baseline_time_us"]),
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
            where = "" if points == len(rows) else f" (at {_count(points, 'point')})"
            self._out.print(f"note: {note}{where}.")
        self._out.print(f"Results: {folder / 'results.csv'} and .jsonl")
        if ui:
            self._out.print(f"MLflow:  {ui}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _share(value: float) -> str:
    """Rounding must not make a mask look empty or full."""
    text = f"{value:.1%}"
    partly = 0 < round(value, 12) < 1  # Beyond the rounding error of a sum of shares.
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if partly else text


def _time(us: float | None) -> str:
    if us is None:
        return ""
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:.0f}"


def _notes(row: Row) -> str:
    return ", ".join(note for note in ("cached", "noisy") if row[note])
