"""Databases of other MLflow versions. An earlier one is made by MLflow's own downgrade."""

import contextlib
import functools
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import alembic.command
import pytest
import sqlalchemy
from mlflow.store.db import utils as db_utils

import orchestrator
from orchestrator.cli import compare, export, report
from orchestrator.tracking.client import Client
from orchestrator.util.errors import UsageError
from tests.e2e.nodes import free_port
from tests.e2e.project import ROOT
from tests.tracking.test_sweeps import ROWS, logged

# The last revision without the table scorer_tags. MLflow migrates such a database as it opens it.
EARLIER = "e7f8a9b0c1d2"
pytestmark = pytest.mark.skipif(
    "scorer_tags" not in db_utils.Base.metadata.tables, reason="it needs MLflow 3.19"
)


def execute(workdir, *statements):
    with contextlib.closing(sqlite3.connect(workdir / "mlflow.db")) as database, database:
        return [database.execute(statement).fetchall() for statement in statements][-1]


@functools.cache
def earlier_database():
    """One that kernelsweep made, with a sweep."""
    with tempfile.TemporaryDirectory() as folder:
        logged(Client(Path(folder), "kernelsweep"), "first", "KILLED", ROWS)
        config = db_utils._get_alembic_config(f"sqlite:///{folder}/mlflow.db")
        alembic.command.downgrade(config, EARLIER)
        return Path(folder, "mlflow.db").read_bytes()


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlflow.db").write_bytes(earlier_database())
    return tmp_path


def test_reading_leaves_an_earlier_database_as_it_is(workdir, capsys):
    frame = orchestrator.results()
    assert frame.time_us.tolist() == [row["time_us"] for row in ROWS]
    report.main(["--list"])
    assert "killed    first" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        compare.main(["latest", str(workdir)])
    with pytest.raises(UsageError, match="has no kernel to take"):
        export.main([frame.run_id[0], "--to=c"])
    assert (workdir / "mlflow.db").read_bytes() == earlier_database()

    execute(workdir, "UPDATE runs SET name = 'renamed' WHERE name = 'first'")
    assert orchestrator.results().attrs["name"] == "renamed"


def test_the_ui_shows_a_copy_of_an_earlier_database(workdir, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_STORE_URI", f"sqlite:///{workdir}/mlflow.db")
    command = [sys.executable, ROOT / "run.py", "ui", "--no-browser", f"--port={free_port()}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as ui:
        try:
            api = ui.stdout.readline().split()[1].partition("/#")[0] + "/api/2.0/mlflow"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{api}/experiments/get?experiment_id=1") as answer:
                assert json.load(answer)["experiment"]["name"] == "kernelsweep"
            direct.open(f"{api}/registered-models/search").close()
        finally:
            ui.terminate()
        assert "this shows a copy" in ui.stderr.read()
    assert (workdir / "mlflow.db").read_bytes() == earlier_database()


UNMARKED = "PRAGMA application_id = 0"
MADE_LONG_BEFORE = "UPDATE experiments SET creation_time = 0 WHERE experiment_id = 0"


@pytest.mark.parametrize("change", [UNMARKED, MADE_LONG_BEFORE], ids=["by 0.1.0", "marked"])
def test_a_sweep_migrates_the_database_that_kernelsweep_made(workdir, change):
    execute(workdir, change)
    client = Client(workdir, "kernelsweep")
    assert client.migrated
    logged(client, "second", "KILLED", ROWS)
    assert not Client(workdir, "kernelsweep").migrated
    names = [orchestrator.results(name).attrs["name"] for name in ("latest", "latest~1")]
    assert names == ["second", "first"]


@pytest.mark.parametrize(
    "change",
    [
        MADE_LONG_BEFORE,
        "UPDATE experiments SET artifact_location = 'mlflow-artifacts:/0' WHERE experiment_id = 0",
        "UPDATE experiments SET artifact_location = '/mlruns/1' WHERE experiment_id = 1",
        "UPDATE runs SET start_time = 0 WHERE name = 'first'",
    ],
)
def test_a_sweep_leaves_anothers_database_in_its_workdir_alone(workdir, change):
    execute(workdir, UNMARKED, change)
    before = (workdir / "mlflow.db").read_bytes()
    with pytest.raises(UsageError, match=r"from an earlier MLflow.* mlflow db upgrade sqlite:///"):
        Client(workdir, "kernelsweep")
    assert (workdir / "mlflow.db").read_bytes() == before


@pytest.mark.parametrize("scheme", ["sqlite", "sqlite+pysqlite"])
def test_a_database_outside_the_workdir_is_never_migrated(workdir, monkeypatch, scheme):
    shared = Path(shutil.move(workdir / "mlflow.db", workdir / "team.db"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}:///team.db")
    with pytest.raises(UsageError, match="from an earlier MLflow"):
        Client(workdir, "kernelsweep")
    assert len(orchestrator.results()) == len(ROWS)
    assert shared.read_bytes() == earlier_database()


def test_a_migration_that_is_cut_short_goes_on(workdir):
    def stop(connection, cursor, statement, *_):
        if statement.startswith("UPDATE alembic_version"):
            raise KeyboardInterrupt

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            Client(workdir, "kernelsweep")
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", stop)
    assert Client(workdir, "kernelsweep").migrated


def test_a_later_or_an_empty_database_is_named_and_left_alone(workdir):
    execute(workdir, "UPDATE alembic_version SET version_num = 'later'")
    for call in (orchestrator.results, lambda: Client(workdir, "kernelsweep")):
        with pytest.raises((ValueError, UsageError), match="is from a later MLflow"):
            call()
    (workdir / "mlflow.db").write_bytes(b"")
    with pytest.raises(ValueError, match="none of MLflow's tables"):
        orchestrator.results()
    assert (workdir / "mlflow.db").read_bytes() == b""
