"""`kernelsweep report`: writes a sweep's page, and its figures for a paper."""

import argparse
import contextlib
import csv
import re
import sys
from pathlib import Path

from orchestrator.cli import parsed
from orchestrator.engine.result import Row
from orchestrator.report.charts import Progress, charts, setting
from orchestrator.report.curves import axes_of, break_evens, text_of
from orchestrator.report.page import page
from orchestrator.report.trials import improvements
from orchestrator.tracking import sweeps
from orchestrator.tracking.reader import open_reader
from orchestrator.tracking.sweeps import Sweep, find_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.files import writable_folder, write_files

_FORMATS = "png", "svg", "pdf"
_MOST_FIGURES = 4  # Of one chart.
_MOST_SEARCHES = 500  # Each is a request to MLflow.
_MOST_PRINTED = 12


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep report", description=__doc__)
    add = parser.add_argument
    add("sweep", nargs="?", default="latest", metavar="SWEEP", help=sweeps.HELP)
    add("-o", "--output", metavar="FOLDER", help="by default reports/ID, or in the results' folder")
    add("--where", action="append", default=[], metavar="KEY=A,B", help="only these points")
    add("--list", action="store_true", help="list the sweeps, and write nothing")
    options = parsed(parser, arguments)
    if options.list:
        with open_reader(Path(options.workdir)) as reader:
            print(sweeps.listing(reader.sweeps()) or "There are no sweeps.")
        return
    sweep = find_sweep(options.sweep, Path(options.workdir))
    usual = sweep.folder / "report" if sweep.folder else Path("reports", str(sweep.run_id)[:8])
    rows = _chosen(sweep.rows, options.where)
    folder = writable_folder(Path(options.output or usual).expanduser(), "the folder")
    name = " ".join([sweep.name, *(f"[{where}]" for where in options.where)])
    _write(name + " (not finished)" * (not sweep.is_whole), rows, _progress(sweep, rows), folder)


def _write(name: str, rows: list[Row], progress: Progress, folder: Path) -> None:
    from orchestrator.report import figures

    axes, common = axes_of(rows), setting(rows)
    found = charts(rows, axes, progress)
    files, cut = {"report.html": page(name, rows, axes, found)}, []
    for chart in found:
        pages = figures.pages(chart)
        cut += [chart.name] * (len(pages) > _MOST_FIGURES)
        for one in pages[:_MOST_FIGURES]:
            drawn = figures.draw(one, common, _FORMATS, dpi=300)
            files |= {f"figures/{file}": content for file, content in drawn.items()}
    stems = "|".join(re.escape(chart.name) for chart in found)
    for old in folder.glob("figures/*"):  # Further pages of an earlier, larger report.
        if re.fullmatch(rf"({stems})-\d+\.(png|svg|pdf)", old.name):
            old.unlink()
    write_files(folder, files)

    print(f"{name}: {len(rows):,} points")
    crossings = break_evens(rows, axes)
    for crossing in crossings[:_MOST_PRINTED]:
        print(f"Break-even sparsity{f' of {crossing.label}' * bool(crossing.label)}: {crossing}")
    if len(crossings) > _MOST_PRINTED:
        print(f"The page has {len(crossings) - _MOST_PRINTED:,} more.")
    print(f"Page:    {folder / 'report.html'}")
    print(f"Figures: {folder / 'figures'}: {', '.join(chart.name for chart in found)}")
    if cut:
        most = _MOST_FIGURES * figures.PANELS_A_FIGURE
        print(f"Only the page has the panels past the first {most}. --where picks some for paper.")


def _chosen(rows: list[Row], conditions: list[str]) -> list[Row]:
    for condition in conditions:
        key, equals, wanted = condition.partition("=")
        if not equals or not any(key in row for row in rows):
            axes = ", ".join(axes_of(rows)) or "nothing"
            raise UsageError(f"--where {condition}: expected KEY=VALUE, and {axes} varies")
        values = {wanted, *wanted.split(",")}
        with contextlib.suppress(ValueError):
            values |= {text_of(float(value)) for value in wanted.split(",")}
        if not (kept := [row for row in rows if text_of(row.get(key)) in values]):
            known = list(dict.fromkeys(text_of(row.get(key)) for row in rows))
            raise UsageError(f"--where {condition}: {key} is one of {', '.join(known[:20])}")
        rows = kept
    return rows


def _progress(sweep: Sweep, rows: list[Row]) -> Progress:
    searched = [row for row in rows if row.get("tuning") != "none" and (row["trials"] or 0) > 1]
    if sweep.folder:
        paths = {row["point"]: sweep.folder / "trials" / f"{row['point']}.csv" for row in searched}
        return {point: _from_table(path) for point, path in paths.items() if path.exists()}
    if len(searched) > _MOST_SEARCHES:
        print(f"warning: tuning is shown for the first {_MOST_SEARCHES} points", file=sys.stderr)
    with open_reader(sweep.workdir) as reader:
        return {
            row["point"]: improvements(reader.history(row["run_id"], "best_time_us"))
            for row in searched[:_MOST_SEARCHES]
            if row["run_id"]
        }


def _from_table(path: Path) -> list[tuple[int, float]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            trials = [trial for trial in csv.DictReader(file) if trial["best_time_us"]]
        return improvements([(int(t["trial"]), float(t["best_time_us"])) for t in trials])
    except (KeyError, ValueError, TypeError, csv.Error):
        print(f"warning: {path} is not as it was written, and is left out", file=sys.stderr)
        return []
