"""`kernelsweep status`: how far a sweep has got."""

import argparse
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from orchestrator.cli import parsed
from orchestrator.report.text import counted, plain_table, visible
from orchestrator.sweeps.status import SweepStatus, all_statuses
from orchestrator.util.errors import UsageError
from orchestrator.util.files import shown_path


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep status", description=__doc__)
    parser.add_argument(
        "sweep",
        nargs="?",
        help="latest, latest~1, its run's id or name, its results' folder, or its workdir. "
        "Without it: all that are running, or else the latest",
    )
    options = parsed(parser, arguments)
    chosen = _chosen(options.sweep, Path(options.workdir).expanduser().absolute())
    print("\n\n".join("\n".join(_lines(status)) for status in chosen))


def _chosen(name: str | None, workdir: Path) -> list[SweepStatus]:
    path = Path(name or "").expanduser().resolve()
    if name and all_statuses(path):
        name, workdir = None, path
    known = all_statuses(workdir)
    if not known and name:  # A results' folder may lie in its workdir.
        known = next(filter(None, map(all_statuses, path.parents)), [])
    if not known:
        raise UsageError(f"no sweep has run in {workdir}: name its workdir with --workdir")
    if not name:
        return [status for status in known if status.is_alive] or known[:1]
    if recent := re.fullmatch(r"latest(?:~(\d+))?", name):
        found = known[int(recent[1] or 0) :]
    else:
        found = [
            status
            for status in known
            if name == status.name
            or shown_path(path) == status.folder
            or (len(name) >= 4 and (status.run_id or "").startswith(name))
        ]
    if not found:
        latest = "".join(f"\n  {_title(status)}" for status in known[:10])
        raise UsageError(f"{workdir} has no sweep {name}. The latest are:{latest}")
    return found[:1]


def _title(status: SweepStatus) -> str:
    return visible(status.name) + (f" ({status.run_id[:8]})" if status.run_id else "")


def _lines(status: SweepStatus) -> Iterator[str]:
    yield _title(status)
    yield f"State:   {_state(status)}"
    bound = "" if status.is_planned else "at most "
    counts = [f"{status.ok:,} done", f"{status.failed:,} failed"]
    counts += [f"{status.unsupported:,} unsupported"] * bool(status.unsupported)
    cached = f"; {status.cached:,} came from the cache" * bool(status.cached)
    yield f"Points:  {', '.join(counts)}, {bound}{status.left:,} left{cached}"
    if status.is_alive and status.state == "running":
        seconds = status.seconds_left
        yield "Finish:  " + (
            "not known until two points have run"
            if seconds is None
            else f"in {bound or 'about '}{_duration(seconds)}"
        )
    if status.waiting_for_mlflow:
        yield f"MLflow:  has yet to take {counted(status.waiting_for_mlflow, 'run')}"
    yield f"Results: {visible(status.folder)}"
    if status.devices:
        cells = ([d.host, d.model, f"{d.jobs:,}", f"{d.busy:.0%}"] for d in status.devices)
        yield plain_table([["host", "device", "jobs", "busy"], *cells], is_figure=str.isdecimal)


def _state(status: SweepStatus) -> str:
    took = _duration(status.updated - status.started)
    if status.is_alive:
        what = "measured, and logging to MLflow" if status.state == "logging" else "running"
        return f"{what}, {took} after its start, as process {status.pid} on {status.host}"
    ended = f"{_duration(time.time() - status.updated)} ago, after {took}"
    if status.state == "finished":
        return f"finished {ended}"
    return f"stopped {ended}; the same command goes on"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=max(0, round(seconds))))
