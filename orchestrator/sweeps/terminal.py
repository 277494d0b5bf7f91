"""What a sweep prints. Results go to stdout, warnings to stderr."""

import contextlib
import math
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from orchestrator.engine.point import Point
from orchestrator.engine.result import Row
from orchestrator.report import summary
from orchestrator.report.text import abridged_names, counted, shown_time, visible
from orchestrator.search.steps import Trial
from orchestrator.sweeps.points import GridSampler
from orchestrator.tracking.closing import SweepSummary
from orchestrator.util.devices import Device
from orchestrator.util.errors import Failure, Status

_MOST_CAUSES = 10


class _Console(Console):
    """A closed pipe or a log on a full disk must not end a sweep."""

    def __init__(self, stderr: bool) -> None:
        """Without markup, so that users' text and compilers' messages stay as they are."""
        off: dict[str, Any] = dict.fromkeys(("markup", "highlight", "emoji"), False)
        super().__init__(stderr=stderr, soft_wrap=True, force_jupyter=False, **off)

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def print(self, *objects: Any, **options: Any) -> None:
        shown = (visible(part) if isinstance(part, str) else part for part in objects)
        with contextlib.suppress(OSError, UnicodeError):
            super().print(*shown, **options)

    def print_line(self, line: str, style: str | None) -> None:
        """As `print`, which takes a quarter of the driver's time for a point."""
        if style or self.is_terminal or self.quiet:
            return self.print(line, style=style)
        try:
            print(visible(line), file=self.file, flush=True)
        except (OSError, UnicodeError):
            self.print(line)


class Terminal(AbstractContextManager["Terminal"]):
    """A progress bar, a line for each point, and a table at the end."""

    def __init__(self, stderr: bool = False) -> None:
        self._out, self._err = _Console(stderr), _Console(stderr=True)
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
            redirect_stdout=not stderr,
            redirect_stderr=self._err.is_terminal,
        )
        self._bar = self._progress.add_task("")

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

    def planned(self, total: int, to_run: int, left_out: int) -> None:
        ruled_out = f", and {left_out} left out by sweep.where" * bool(left_out)
        self._out.print(f"All are checked: {counted(total, 'point')}, {to_run} to run{ruled_out}")
        self._set_total(total)

    def _set_total(self, total: int) -> None:
        self._total = total
        self._progress.update(self._bar, total=total)
        if self._out.is_terminal and not self._out.quiet:
            self._progress.start()

    def dry_run(
        self,
        counts: Counter[str],
        causes: Counter[str],
        sampler: GridSampler,
        devices: list[Device],
    ) -> None:
        self._out.print(f"{counted(sampler.taken, 'point')} on {_models(devices)}")
        counts["left out by sweep.where"] = sampler.factory.left_out
        counts["that the search may add"] = 0 if sampler.exhausted else sampler.most - sampler.taken
        failures = counts.pop("cached failures", 0)
        for name in dict.fromkeys(["new", "cached", *(+counts)]):
            remark = f", of which {failures} failed (cache=retry tries them again)"
            remark *= bool(name == "cached" and failures)
            self._out.print(f"{counts[name]:>8} {name}{remark}")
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
        name = _short_name(point.index, point.name)
        line = f"{name}: {trial.outcome.status}: {trial.outcome.message}"
        if trial.outcome.is_usage and line in self._said:
            return
        self._said.add(line)
        self._out.print(f"failed: {line}" + (f" ({params})" if params else ""), style="red")

    def result(self, row: Row) -> None:
        self._done += 1
        self._progress.update(self._bar, advance=1)
        ok = row["status"] == Status.OK
        text = "no time" if ok else row["status"]
        if row["time_us"]:
            text = f"{shown_time(row['time_us'])} µs"
        if row["speedup"]:
            text += f", {row['speedup']:.2f}x the baseline"
        if flags := summary.flags(row):
            text += f" ({flags})"
        name = _short_name(row["point"], row["name"])
        line = f"{name}: {text}"
        if row["error"] and f"{name}: {row['status']}: {row['error']}" not in self._said:
            line += f": {row['error']}"
        style = None if ok else "yellow" if row["status"] == Status.UNSUPPORTED else "red"
        self._out.print_line(f"[{self._done}/{self._total}] {line}", style)

    def summary(self, rows: list[Row], end: SweepSummary, figure: str) -> None:
        self._stop()
        if rows:
            self._out.print(summary.table(rows, end.axes))
            for line in summary.footnotes(rows):
                self._out.print(line)
        if unfinished := end.unfinished:
            self._out.print(
                f"sweep.seconds ran out with {counted(unfinished, 'point')} to go, which have the "
                "status timeout. The same command goes on from here."
            )
        if best := end.best:
            self._out.print(f"Best:    {best['name']}: {figure}={best[figure]:.4g}")

    def pointers(
        self, profile: dict[str, Any], folder: Path, parent: str | None, ui: str | None
    ) -> None:
        if devices := [device for device in profile["devices"] if device["jobs"]]:
            wall = profile["wall_s"]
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


class TuningTerminal(Terminal):
    """What `tune` and `tuned` print: progress on stderr, and nothing for a cached kernel."""

    def __init__(self) -> None:
        super().__init__(stderr=True)
        self._best_us = math.inf

    def start(self, total: int, devices: list[Device], to_run: int | None) -> None:
        self._out.quiet = to_run == 0
        self._out.print(f"kernelsweep is tuning a kernel on {_models(devices)}")
        self._set_total(total)

    def trial(self, point: Point, trial: Trial) -> None:
        super().trial(point, trial)
        if trial.screened and trial.us < self._best_us and self._total == 1:
            self._best_us = trial.us
            self._out.print(f"trial {self._trials}: {shown_time(trial.us)} µs, the best so far")

    def result(self, row: Row) -> None:
        is_named = row["op"] == "custom"  # The others' sizes are the arrays', and not `seq_len`.
        super().result(row if is_named else row | {"name": row["op"]})
        if is_named and row["note"] and row["note"] not in self._said:
            self._said.add(row["note"])
            self._out.print(f"note: {row['note']}")

    def summary(self, rows: list[Row], end: SweepSummary, figure: str) -> None:
        self._stop()
        self._out.quiet = True  # The files are temporary.


def _short_name(number: int, name: str) -> str:
    """Two names may read the same once they are cut, so the point's number then leads."""
    (cut,) = abridged_names([name])
    return name if cut == name else f"#{number} {cut}"


def _models(devices: list[Device]) -> str:
    return "; ".join(
        f"{d.model}, {counted(d.units, 'thread')}" if d.kind == "cpu" else d.model for d in devices
    )
