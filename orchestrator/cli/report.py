"""`kernelsweep report`: writes a sweep's page, and its figures for a paper."""

import argparse
import contextlib
import csv
import re
import sys
from pathlib import Path

from orchestrator.cli import parsed
from orchestrator.engine.result import Row
from orchestrator.report import figures
from orchestrator.report.charts import Progress, charts
from orchestrator.report.curves import axes_of, break_evens, text_of
from orchestrator.report.page import chart_names, page
from orchestrator.report.text import counted
from orchestrator.report.trials import improvements
from orchestrator.report.words import setting
from orchestrator.tracking import sweeps
from orchestrator.tracking.reader import open_reader
from orchestrator.tracking.sweeps import Sweep, find_sweep
from orchestrator.util.errors import UsageError
from orchestrator.util.files import file_name, writable_folder, write_files

_FORMATS = "png", "svg", "pdf"
_MOST_FIGURES = 4  # Of one chart. With more, it gets only the first, as a sample.
_MOST_SEARCHES = 500  # Each is a request to MLflow.
_MOST_PRINTED = 12
_UNITS_AN_INCH = {"in": 1, "cm": 2.54, "mm": 25.4, "pt": 72.27}  # The point is TeX's.
_NARROWEST, _WIDEST = 1.5, 40  # In inches.


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep report", description=__doc__)
    add = parser.add_argument
    add("sweep", nargs="?", default="latest", metavar="SWEEP", help=sweeps.HELP)
    add("-o", "--output", metavar="FOLDER", help="by default reports/ID, or in the results' folder")
    add("--where", action="append", default=[], metavar="KEY=A,B", help="only these points")
    add("--width", type=_inches, metavar="3.3in", help="of each figure, in in, cm, mm or pt")
    add("--title", metavar="TEXT", help="of the page and each figure; '' leaves figures none")
    add("--style", action="append", default=[], help="a matplotlib style's name or file")
    add("--list", action="store_true", help="list the sweeps, and write nothing")
    options = parsed(parser, arguments)
    if options.list:
        with open_reader(Path(options.workdir)) as reader:
            print(sweeps.listing(reader.sweeps()) or "There are no sweeps.")
        return
    layout = figures.Layout(options.width, options.title, options.style)
    with figures.styled(layout.styles):  # A bad one is refused before any work.
        sweep = find_sweep(options.sweep, Path(options.workdir))
    rows = _chosen(sweep.rows, options.where)
    folder = Path(options.output).expanduser() if options.output else _usual(sweep, options.where)
    name = options.title or " ".join([sweep.name, *(f"[{where}]" for where in options.where)])
    name += " (not finished)" * (not sweep.is_whole)
    _write(name, rows, _progress(sweep, rows), layout, writable_folder(folder, "the folder"))


def _inches(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(in|cm|mm|pt)?", text)
    inches = float(found[1]) / _UNITS_AN_INCH[found[2] or "in"] if found else 0
    if not _NARROWEST <= inches <= _WIDEST:
        wanted = f"{_NARROWEST} to {_WIDEST} inches, such as 3.3in, 8.4cm, 84mm or 240pt"
        raise argparse.ArgumentTypeError(f"{text}: expected {wanted}")
    return inches


def _usual(sweep: Sweep, conditions: list[str]) -> Path:
    """A report of some points lies beside that of all."""
    whole = sweep.folder / "report" if sweep.folder else Path("reports", str(sweep.run_id)[:8])
    parts = (c if re.fullmatch(r"(?a)[\w.,=]+", c) else file_name(c) for c in conditions)
    name = "-".join([whole.name, *parts])
    return whole.with_name(name if len(name) <= 100 else file_name(name))


def _write(
    name: str, rows: list[Row], progress: Progress, layout: figures.Layout, folder: Path
) -> None:
    axes, common = axes_of(rows), setting(rows)
    found, crossings = charts(rows, axes, progress), break_evens(rows, axes)
    files, cut = {"report.html": page(name, rows, axes, found, crossings)}, []
    for chart in found:
        if len(pages := figures.pages(chart)) > _MOST_FIGURES:
            cut.append(chart.name)
            del pages[1:]
        for one in pages:
            drawn = figures.draw(one, common, _FORMATS, 300, layout)
            files |= {f"figures/{file}": content for file, content in drawn.items()}
    _remove_figures(folder)
    write_files(folder, files)

    print(f"{name}: {counted(len(rows), 'point')}")
    for crossing in crossings[:_MOST_PRINTED]:
        print(f"Break-even sparsity{f' of {crossing.label}' * bool(crossing.label)}: {crossing}")
    if len(crossings) > _MOST_PRINTED:
        print(f"The page has {len(crossings) - _MOST_PRINTED:,} more.")
    print(f"Page:    {folder / 'report.html'}")
    print(f"Figures: {folder / 'figures'}: {', '.join(chart.name for chart in found)}")
    if cut:
        print(f"Too large for paper, so only their first figure is there: {', '.join(cut)}.")
        print("The page has all panels, and --where picks some for figures.")


def _remove_figures(folder: Path) -> None:
    """Those of the report that is there. The folder may have the user's own files too."""
    if (earlier := folder / "report.html").is_file():
        stems = "|".join(map(re.escape, chart_names(earlier.read_bytes())))
        for old in folder.glob("figures/*") if stems else ():
            if re.fullmatch(rf"({stems})(-\d+)?\.({'|'.join(_FORMATS)})", old.name):
                old.unlink()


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
