"""Tells MLflow where the artifacts of a workdir are, after that was moved or copied.

MLflow stores the absolute place of each experiment's and each run's artifacts, and has no call that
changes it. So this edits the SQLite file: kernelsweep's own, or else a temporary copy.
"""

import os
import sqlite3
from pathlib import Path

from orchestrator.tracking import location, schema
from orchestrator.util.errors import UsageError


def prepare_for_writing(uri: str, workdir: Path, experiment: str) -> None:
    """After this, an experiment in the workdir's database keeps its artifacts in the workdir."""
    if not (file := schema.file_of(uri)) or not schema.lies_in(file, workdir):
        return
    if schema.is_own(file):
        _relocate(file, workdir, experiment)
        return
    with schema.connected(file) as database:
        former = _former_places(database, workdir).get(experiment)
    if former:
        raise UsageError(
            f"experiment {experiment} keeps its artifacts in {location.folder_of(former)}, and the "
            "database is not kernelsweep's to change: set mlflow_experiment to a new name"
        )


def viewable(uri: str, workdir: Path, is_copy: bool) -> tuple[str, str]:
    """A URI at which MLflow's UI finds the artifacts, and why that is a copy if this made one."""
    if not (file := schema.file_of(uri)):
        return uri, ""
    with schema.connected(file) as database:
        has_moved = bool(_former_places(database, workdir))
        is_running = database.execute("SELECT 1 FROM runs WHERE status = 'RUNNING'").fetchone()
    cause = ""
    if not all(os.access(path, os.W_OK) for path in (file, file.resolve().parent)):
        cause = "is read-only"
    elif has_moved and not is_copy:
        if not (schema.lies_in(file, workdir) and schema.is_own(file)):
            cause = "names another place for the artifacts, and is not kernelsweep's to change"
        elif is_running:  # It may be on another machine, which has this folder under that path.
            cause = "has an unfinished sweep that names another place for the artifacts"
    if cause:
        file = schema.current_copy(file)
    if has_moved:
        _relocate(file, workdir)
    return (location.sqlite_uri(file) if cause else uri), cause


def _former_places(
    database: sqlite3.Connection, workdir: Path, written: str | None = None
) -> dict[str, str]:
    """By experiment: where it had the artifacts that are now in the workdir.

    An experiment of another workdir may share the database. It has no run's folder here, and is
    left out unless it is the one to be `written`.
    """
    here, places = workdir / location.ARTIFACTS, {}
    experiments = "SELECT experiment_id, name, artifact_location FROM experiments"
    for number, name, place in database.execute(experiments).fetchall():
        folder = location.folder_of(place or "")
        if folder and folder.name == here.name and os.path.realpath(folder) != str(here.resolve()):
            runs = database.execute("SELECT run_uuid FROM runs WHERE experiment_id = ?", [number])
            if name == written or any((here / run).is_dir() for (run,) in runs.fetchall()):
                places[name] = place
    return places


def _relocate(file: Path, workdir: Path, written: str | None = None) -> None:
    """A run whose files are only at the former place goes on pointing there."""
    here = workdir / location.ARTIFACTS
    runs = """
        SELECT run_uuid, artifact_uri FROM runs JOIN experiments USING (experiment_id)
        WHERE experiments.name = ?
    """
    with schema.connected(file) as database, database:
        for name in _former_places(database, workdir, written):
            moved = [
                ((here / run / "artifacts").as_uri(), run)
                for run, uri in database.execute(runs, [name]).fetchall()
                if (former := location.folder_of(uri))
                and ((here / run).is_dir() or not os.path.isdir(former))
            ]
            database.executemany("UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", moved)
            database.execute(
                "UPDATE experiments SET artifact_location = ? WHERE name = ?", [here.as_uri(), name]
            )
