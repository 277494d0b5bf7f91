"""Finding sweeps in real MLflow and in files, and the report's command."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import pytest

import orchestrator
from orchestrator.cli import report as command
from orchestrator.tracking import records
from orchestrator.tracking.client import Client
from orchestrator.util.errors import UsageError
from tests.e2e.project import ROOT, empty_database
from tests.rows import grid, timed, written

ROWS = grid(
    {"block": [16, 64], "mask.sparsity": [0.5, 0.9]}, lambda p: timed(20 * (1 - p["mask.sparsity"]))
)


def logged(client, name, status, rows, table=False):
    """As a release did that had no tag for a row's name."""
    swept = {"swept.block": "", "swept.mask.sparsity": ""}
    parent = client.add(records.record(name, "RUNNING", swept, {records.SWEEP: "ab"}))
    for row in rows:
        params = {key: row[key] for key in ("op", "backend", "block", "mask.sparsity")}
        metrics = {key: row[key] for key in ("time_us", "speedup", "sparsity", "samples")}
        tags = {records.PARENT: parent, records.POINT: row["point"], "status": "ok"}
        child = client.add(records.record(row["name"], "FINISHED", params, tags, metrics))
    files = {"results.jsonl": "\n".join(map(json.dumps, rows)).encode()} if table else {}
    client.amend(parent, records.RunRecord("", status, files=files))
    return parent, child


def test_sweeps_by_every_name_and_past_a_page(tmp_path, monkeypatch):
    paged = records.paged
    monkeypatch.setattr(records, "paged", lambda *search, size: paged(*search, size=10))
    (tmp_path / "mlflow.db").write_bytes(empty_database())
    many = grid({"block": range(1, 7), "mask.sparsity": [0, 0.25, 0.5, 0.75]})
    killed, _ = logged(Client(tmp_path, "one"), "large", "KILLED", many)
    whole, child = logged(Client(tmp_path, "two"), "a/b=c", "FINISHED", ROWS, table=True)
    frame = orchestrator.results("latest~1", tmp_path)
    assert frame.attrs == {"name": "large", "run_id": killed, "axes": ["block", "mask.sparsity"]}
    for key in ("point", "name", "block", "mask.sparsity", "time_us", "samples"):
        assert frame[key].tolist() == [row[key] for row in many]
    for name in ("latest", whole, whole[:8], child, "a/b=c", tmp_path):
        frame = orchestrator.results(name, tmp_path)
        assert frame.run_id.iloc[-1] == child  # The table was written while MLflow was away.
        assert frame.break_even_sparsity.tolist() == pytest.approx([0.55] * 4)
    for name, message in {
        "latest~2": f"{whole[:8]} .* finished  a/b=c",
        "no/such": "there is no /",
    }.items():
        with pytest.raises(ValueError, match=message):
            orchestrator.results(name, tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/mlflow.db").write_text("no database" * 99)
    with pytest.raises(ValueError, match="cannot read MLflow at sqlite"):
        orchestrator.results(workdir=tmp_path / "other")


def test_a_sweep_is_found_past_a_page_of_experiments(tmp_path):
    (tmp_path / "mlflow.db").write_bytes(empty_database())
    parent, _ = logged(Client(tmp_path, "oldest"), "it", "KILLED", ROWS)
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as database, database:
        database.executemany(
            "INSERT INTO experiments (name, lifecycle_stage, creation_time, last_update_time) "
            "VALUES (?, 'active', 9e15, 9e15)",
            ([f"later {number}"] for number in range(1100)),
        )
    assert orchestrator.results("latest", tmp_path).attrs["run_id"] == parent


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    text = "\r\n".join(map(json.dumps, ROWS[::-1])) + "\r\n\r\n"
    (tmp_path / "it.jsonl").write_text(text, encoding=encoding)
    assert orchestrator.results(tmp_path / "it.jsonl").point.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (json.dumps(ROWS[0])[:50], "line 2: it is no row of results"),
        ("[1]", "it is no object"),
        ('{"point": 1}', "it has no name"),
        (json.dumps(ROWS[0] | {"time_us": "1,5"}), "time_us should be a number, and is '1,5'"),
        (json.dumps(ROWS[0] | {"time_us": -1}), "time_us should be a number"),
        (json.dumps(ROWS[0] | {"speedup": float("nan")}), "speedup should be a number"),
        (json.dumps(ROWS[0] | {"name": None}), "name should be a text"),
        (json.dumps(ROWS[0] | {"format_version": 2}), "format 2 needs a later kernelsweep"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    (tmp_path / "results.jsonl").write_text(f"{json.dumps(ROWS[1])}\n{line}")
    with pytest.raises(ValueError, match=message):
        orchestrator.results(tmp_path)


def test_the_command_writes_a_page_and_three_forms_of_each_figure(tmp_path, capsys):
    folder = written(tmp_path / "out", [row | {"trials": 3} for row in ROWS])
    (tmp_path / "out/trials").mkdir()
    (tmp_path / "out/trials/2.csv").write_text("trial,best_time_us\n1,\n2,9\n3,8\n")
    command.main([folder, "--where", "block=64.0"])
    assert "Break-even sparsity: 55.0%" in capsys.readouterr().out
    names = "speedup_vs_sparsity", "time_vs_sparsity", "roofline", "tuning"
    found = {
        path.name: path.read_bytes()
        for path in (tmp_path / "out/report-block=64.0/figures").iterdir()
    }
    assert found.keys() == {f"{name}.{kind}" for name in names for kind in ("png", "svg", "pdf")}
    assert b"/Type3" not in found["tuning.pdf"]
    assert "[block=64.0]</title>" in (tmp_path / "out/report-block=64.0/report.html").read_text()
    for where, message in {
        "block=3": "block is one of 16, 64",
        "blok=3": "block, mask.sparsity varies",
    }.items():
        with pytest.raises(UsageError, match=message):
            command.main([folder, "--where", where])


def test_a_users_settings_for_matplotlib_break_no_figure(tmp_path):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nbackend: qtagg\n")
    env = os.environ | {"MPLBACKEND": "absent"}
    words = [sys.executable, ROOT / "run.py", "report", written(tmp_path / "out", ROWS[:1])]
    subprocess.run(words, cwd=tmp_path, env=env, check=True, capture_output=True)
    assert (tmp_path / "out/report/figures/time_vs_point.pdf").exists()


@pytest.mark.parametrize("form", ["table", "markdown", "json"])
def test_a_terminal_that_has_only_ascii_is_no_regression(tmp_path, form):
    folder, env = written(tmp_path / "é", ROWS), os.environ | {"PYTHONIOENCODING": "ascii"}
    words = [sys.executable, ROOT / "run.py", "compare", folder, folder, f"--format={form}"]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"same" in done.stdout
