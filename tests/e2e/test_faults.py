"""Candidates that go wrong."""

import errno
import json
import os
import subprocess
from collections import Counter

import pytest

from orchestrator.tracking.process import MLFLOW
from tests.e2e.project import Project, Simulated

FAULTY = ("backend=faulty", "seq_len=64", "plan=tiles")


def test_each_fault_costs_its_own_candidate_once_and_a_retry_takes_only_those(tmp_path):
    expected = {
        "segfault": "runtime_error",
        "hang": "timeout",
        "glutton": "out_of_memory",
        "compiler_hang": "timeout",
        "wrong": "wrong_result",
        "syntax": "compile_error",
        "none": "ok",
    }
    project = Simulated(tmp_path, gpus="A")
    limits = ("timeout.measure=4", "timeout.compile=3", "cluster.job_memory=0.5", "seq_len=32")
    # The later points of each fault have the same candidate, in the last with a sound rival.
    command = ("plan=tiles,auto", f"backend.fault={','.join(expected)}", *limits)
    first = project.sweep(*command, device="cuda")
    assert (first.code, first.stderr) == (1, "")
    assert first.column("status") == [*expected.values(), *["ok"] * 7]
    assert first.column("plan_used")[7:] == ["dense"] * 6 + ["tiles"]
    assert "Segmentation fault" in first.rows[0]["error"]
    assert "cluster.job_memory" in first.rows[2]["error"]
    for row in first.rows[:4]:
        assert (project.artifacts(row["run_id"]) / "error.txt").read_text().count("last words") == 1
    for event, faults in (("prepare", ["hang", "glutton"]), ("compile", ["compiler_hang"])):
        tries = Counter(e["fault"] for e in project.events(event) if e["plan"] == "tiles")
        assert [tries[fault] for fault in faults] == [1] * len(faults)
    assert project.parent_of(first).info.status == "FAILED"

    forecast = project.sweep(*command, "--dry-run", device="cuda").stdout
    assert "6 new\n" in forecast  # Time-outs and a lack of memory may pass.
    assert "8 cached, of which 3 failed" in forecast
    (tmp_path / "mended").touch()
    again = project.sweep(*command, "cache=retry", device="cuda")
    assert (again.code, again.column("cached")[:7]) == (0, [False] * 6 + [True])
    parent = project.parent_of(again)
    assert parent.info.run_id == project.parent_of(first).info.run_id
    assert {run.info.run_id for run in project.children_of(parent)} == set(again.column("run_id"))
    assert project.statuses() == {"FINISHED": 15}


@pytest.mark.parametrize(("device", "processes"), [("cuda", 1), ("cpu", 3)])
def test_only_a_gpus_process_outlives_a_wrong_result(tmp_path, device, processes):
    project = Simulated(tmp_path, gpus="A")
    outcome = project.sweep("seq_len=16,24,32", "backend.fault=wrong", device=device)
    assert outcome.column("status") == ["wrong_result"] * 3
    assert len({event["pid"] for event in project.events("prepare")}) == processes


def test_a_sweep_on_ray_outlives_a_crash_a_lost_worker_and_a_broken_mlflow(tmp_path):
    project, database = Simulated(tmp_path, gpus="A"), tmp_path / "mlflow.db"
    tables = database.read_bytes()
    database.write_text("not a database, " * 100)
    faults = "seq_len=32", "backend.fault=segfault,lose_worker_once,none"
    outcome = project.run("cluster=local", *faults, device="cuda")
    assert (outcome.code, outcome.column("status")) == (1, ["runtime_error", "ok", "ok"])
    assert ("import ray" in outcome.notes, (tmp_path / "lost").exists()) == (True, True)
    assert json.loads((project.out / "timesheet.json").read_text())["jobs_moved"] > 0
    assert (outcome.stderr.count("MLflow failed"), outcome.column("run_id")) == (1, [None] * 3)

    database.write_bytes(tables)
    assert project.sweep("seq_len=16", device="cuda").code == 0  # Any sweep delivers the outbox.
    assert project.statuses() == {"FINISHED": 2 + 2, "FAILED": 2}


def test_mlflows_process_gets_another_try_if_it_cannot_start(tmp_path, monkeypatch):
    project, start = Simulated(tmp_path, gpus="A"), subprocess.Popen
    errors = [OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))]

    def short_of_processes(*arguments, **options):
        if errors and options.get("pass_fds"):  # It is a sandbox.
            raise errors.pop()
        return start(*arguments, **options)

    assert project.sweep("seq_len=16", device="cuda").code == 0  # Only MLflow's has to start now.
    MLFLOW.close()
    monkeypatch.setattr(subprocess, "Popen", short_of_processes)
    outcome = project.sweep("seq_len=32", device="cuda")
    assert (outcome.code, errors, project.statuses()) == (0, [], {"FINISHED": 4})
    assert "MLflow failed (its process did not start: BlockingIOError" in outcome.stderr
    assert "works again" in outcome.stderr


def test_a_search_outlives_its_bad_candidates(tmp_path, device):
    project = Project(tmp_path, lean=True)
    others = "backend.others=wild_table+nan+syntax+none"
    outcome = project.sweep(
        *FAULTY, "tuning=partial", "backend.fault=slow", others, device=device.kind
    )
    (row,) = outcome.rows
    assert (outcome.code, row["status"], row["trials"]) == (0, "ok", 5)
    assert row["kernel_params"]["fault"] == "none"
    trials = json.loads((project.artifacts(row["run_id"]) / "trials.json").read_text())
    statuses = [trial["outcome"].get("status", "ok") for trial in trials]
    assert statuses == ["ok", "runtime_error", "wrong_result", "compile_error", "ok", "ok", "ok"]
    # The two finalists were timed together, anew, and that time is the one reported.
    search, final = trials[:5], trials[5:]
    assert final[0]["measurement_id"] == final[1]["measurement_id"]
    assert final[0]["measurement_id"] not in [trial["measurement_id"] for trial in search]
    samples = json.loads((project.artifacts(row["run_id"]) / "samples.json").read_text())
    assert samples["kernel"] == final[0]["outcome"]


def test_a_problem_too_large_for_the_device_is_refused_without_ray(tmp_path):
    outcome = Project(tmp_path, lean=True).run("cluster=local", "op=matmul", "seq_len=10000000")
    assert (outcome.code, outcome.notes, outcome.column("status")) == (1, [], ["out_of_memory"])
    assert "would take 1,117,630.0 GiB" in outcome.rows[0]["error"]


def test_a_dry_run_says_why_points_cannot_run(tmp_path):
    sizes = "seq_len=range(10000000,22000000,1000000)"
    axes = ("op=matmul", sizes, "dtype=float32,float16")
    outcome = Project(tmp_path, lean=True).sweep(*axes, "--dry-run")
    lines = [line.strip() for line in outcome.stdout.splitlines()]
    assert (outcome.code, lines[3:5]) == (0, ["12 too large", "12 unsupported"])
    assert lines[5].startswith("unsupported: ")
    assert "float32" in lines[5]
    assert lines[5].endswith("(at 12 points)")
    assert sum(line.startswith("too large: its inputs") for line in lines) == 9
    assert lines[-2:] == ["Not shown: 3 more causes.", "Nothing was run."]
