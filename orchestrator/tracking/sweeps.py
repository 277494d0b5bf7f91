"""Finds the sweep that a user means, and reads its rows from MLflow or from result files."""

import ast
import contextlib
import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.engine.result import FIGURES, ROW_FORMAT, Row
from orchestrator.masks.groups import MASK_KEYS
from orchestrator.report.rows import RESULTS_FILE, rows_in
from orchestrator.tracking import records
from orchestrator.tracking.location import DATABASE
from orchestrator.tracking.reader import Reader, open_reader
from orchestrator.util.errors import UsageError

if TYPE_CHECKING:
    from mlflow.entities import Run

HELP = "a sweep: latest, latest~1, its run's id or name, its results' folder, or its workdir"
_MOST_LISTED = 10


@dataclass(frozen=True)
class Sweep:
    """A stored sweep's rows, and where they came from."""

    name: str
    rows: list[Row]
    workdir: Path
    run_id: str | None = None  # Of its parent run, where it was found by that.
    folder: Path | None = None  # Or else.
    is_whole: bool = True
    params: dict[str, str] = field(default_factory=dict)  # The parent run's.


def find_sweep(name: str, workdir: Path) -> Sweep:
    path = Path(name).expanduser().absolute()
    if name and path.exists() and not re.fullmatch(r"latest(~\d+)?", name):
        if path.is_file() or (path / RESULTS_FILE).exists():
            return _from_files(path, workdir)
        if not (path / DATABASE).exists():
            raise UsageError(f"{path} has neither {RESULTS_FILE} nor {DATABASE}")
        name, workdir = "latest", path
    elif "/" in name and "=" not in name:
        raise UsageError(f"there is no {path}")
    with open_reader(workdir) as reader:
        return _from_mlflow(reader, parent_named(reader, name))


def sweep_with_key(key: str, workdir: Path) -> Sweep | None:
    """The last one that has run. None where MLflow can't be read."""
    with contextlib.suppress(UsageError), open_reader(workdir) as reader:
        for parent in (run for run in reader.sweeps() if run.data.tags[records.SWEEP] == key):
            return _from_mlflow(reader, parent)
    return None


def listing(parents: "list[Run]") -> str:
    lines = []
    for info in (run.info for run in parents):
        day = f"{datetime.fromtimestamp(info.start_time / 1e3):%Y-%m-%d %H:%M}"
        lines.append(f"  {info.run_id[:8]}  {day}  {info.status.lower():<8}  {info.run_name}")
    return "\n".join(lines)


def parent_named(reader: Reader, name: str) -> "Run":
    if run := reader.run(name):
        parent = reader.run(run.data.tags.get(records.PARENT, "")) or run
        if records.SWEEP not in parent.data.tags:
            raise UsageError(f"run {name} is not one of kernelsweep's")
        return parent
    parents = reader.sweeps()
    if recent := re.fullmatch(r"latest(?:~(\d+))?", name):
        found = parents[int(recent[1] or 0) :][:1]
    else:
        found = [run for run in parents if len(name) >= 4 and run.info.run_id.startswith(name)]
        if len(found) > 1:
            raise UsageError(f"several sweeps start with {name}:\n{listing(found)}")
        found = found or [run for run in parents if run.info.run_name == name]
    if not found:
        known = f". The latest are:\n{listing(parents[:_MOST_LISTED])}" if parents else ""
        raise UsageError(f"{reader.place} has no run or sweep {name}{known}")
    return found[0]


def _from_mlflow(reader: Reader, parent: "Run") -> Sweep:
    """A sweep that hasn't ended has no table, or an outdated one."""
    info, params = parent.info, parent.data.params
    is_whole = info.status in ("FINISHED", "FAILED")
    table = reader.file(parent, RESULTS_FILE) if is_whole else None
    rows = rows_in(table, f"{RESULTS_FILE} of {info.run_id}") if table else []
    if not rows or not all(row["run_id"] for row in rows):
        swept = records.swept_keys(params)
        # Of two runs for one point, the search gives the newer first.
        children = [row_of(run, swept) for run in reader.children(parent)][::-1]
        by_point = {row["point"]: row for row in children}
        for row in rows:  # It was written while MLflow was away.
            row["run_id"] = by_point.get(row["point"], row)["run_id"]
        rows = rows or [by_point[point] for point in sorted(by_point)]
    if not rows:
        raise UsageError(f"{info.run_name} ({info.run_id[:8]}) has no results yet")
    return Sweep(info.run_name, rows, reader.workdir, info.run_id, None, is_whole, params)


def _from_files(path: Path, workdir: Path) -> Sweep:
    file = path / RESULTS_FILE if path.is_dir() else path
    if file.suffix == ".csv" and not (file := file.with_suffix(".jsonl")).exists():
        raise UsageError(
            f"{path} has lost its values' types: name the {RESULTS_FILE} of that sweep"
        )
    rows = sorted(rows_in(file.read_bytes(), str(file)), key=lambda row: row["point"])
    if not rows:
        raise UsageError(f"{file} has no results")
    if workdir == Path():
        workdir = next((folder for folder in file.parents if (folder / DATABASE).exists()), workdir)
    name = file.parent if file.name == RESULTS_FILE else file
    shown = name.relative_to(Path.cwd()) if Path.cwd() in name.parents else name
    return Sweep(str(shown), rows, workdir, folder=file.parent)


_CONFIGURED = (
    "op seq_len batch heads head_dim block mask backend plan tuning device device_model threads "
    "dtype baseline baseline_name"
)
_COUNTS = "samples", "trials", "tiles", "boxes", "builds", "launches"


def row_of(run: "Run", swept: list[str]) -> Row:
    params = {key: typed(text) for key, text in run.data.params.items()}
    tags, metrics = run.data.tags, run.data.metrics
    figures = {name: metrics.get(name) for name in FIGURES}
    groups = "op", "mask", *MASK_KEYS
    return {
        "point": int(tags[records.POINT]),
        "name": tags.get(records.NAME, run.info.run_name),
        **{key: params.get(key) for key in _CONFIGURED.split()},
        **{key: tags.get(key) for key in ("status", "error", "note")},
        **figures,
        **{n: int(v) for n, v in figures.items() if n.startswith(_COUNTS) and v is not None},
        **{flag: tags.get(flag) == "true" for flag in ("noisy", "disturbed", "sparse_baseline")},
        "timer": tags.get("timer"),
        "plan_used": params.get("plan_used"),
        "kernel_params": {k[7:]: v for k, v in params.items() if k.startswith("kernel.")},
        "cached": tags.get("cached") == "true",
        "run_id": run.info.run_id,
        "format_version": ROW_FORMAT,
        **{key: params.get(key) for key in swept},
        **{key: value for key, value in params.items() if key.partition(".")[0] in groups},
    }


def typed(text: str) -> object:
    """MLflow keeps a param as its `str`."""
    if text in ("True", "False") or text[:1] in tuple("-0123456789["):
        with contextlib.suppress(ValueError, SyntaxError):
            if str(value := ast.literal_eval(text)) == text:
                return value
    return text
