import json
import signal

import psutil
import pytest

from tests.e2e.project import Project
from tests.support import is_alive, wait_for

FAULTY = ("backend=faulty", "seq_len=64", "plan=tiles")


def test_each_fault_costs_its_own_point_and_only_lasting_ones_are_cached(tmp_path):
    expected = {
        "segfault": "runtime_error",
        "zeros": "wrong_result",
        "hang": "timeout",
        "syntax": "compile_error",
        "compiler_hang": "timeout",
        "lose_worker_once": "ok",
        "none": "ok",
    }
    project = Project(tmp_path)  # A second builder works while the first one hangs.
    command = ("-m", *FAULTY, f"backend.fault={','.join(expected)}")
    command += ("timeout.measure=15", "timeout.compile=15")
    env = {"FAULT_MARKER": str(tmp_path / "lost"), "HANG_MARKER": str(tmp_path / "hung")}
    first = project.run(*command, env=env)
    assert (first.code, first.stderr) == (1, "")
    assert first.column("status") == list(expected.values())
    assert [time is None for time in first.column("time_us")] == [True] * 5 + [False] * 2
    assert (tmp_path / "lost").exists()
    assert first.stdout.count("failed: ") == 5
    assert "Segmentation fault" in first.rows[0]["error"]
    assert (project.artifacts(first.rows[0]["run_id"]) / "error.txt").read_text().count(
        "last words"
    ) == 1
    assert project.parent_of(first).info.status == "FAILED"

    # The hangs were the machine's fault, as it turns out.
    again = project.run(*command, env=env | {"HANG_MARKER": ""})
    assert again.column("cached") == [status != "timeout" for status in expected.values()]
    assert again.column("status") == [s.replace("timeout", "ok") for s in expected.values()]
    parent = project.parent_of(again)
    assert parent.info.run_id == project.parent_of(first).info.run_id
    assert {run.info.run_id for run in project.children_of(parent)} == set(again.column("run_id"))


def test_a_search_outlives_its_bad_candidates(tmp_path, device):
    project = Project(tmp_path, lean=True)
    others = "backend.others=wild_table+nan+syntax+none"
    outcome = project.run(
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


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_ray_stays_on_loopback_and_ends_with_the_driver(tmp_path, stop):
    project = Project(tmp_path, lean=True)
    marker = tmp_path / "hung"
    # A process that a shell put in the background would hand down an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    driver = project.start(*FAULTY, "backend.fault=hang", env={"HANG_MARKER": str(marker)})
    signal.signal(signal.SIGINT, before)
    try:
        wait_for(marker.exists)
        family = psutil.Process(driver.pid).children(recursive=True)
        pids = {driver.pid, *(process.pid for process in family)}
        listening = {
            socket.laddr.ip.removeprefix("::ffff:")
            for socket in psutil.net_connections()
            if socket.pid in pids and socket.status == psutil.CONN_LISTEN
        }
    finally:
        driver.send_signal(stop)
        outcome = project.finish(driver)
    assert listening
    assert listening <= {"127.0.0.1", "::1"}
    wait_for(lambda: not any(is_alive(process.pid) for process in family), seconds=60)
    if stop == signal.SIGINT:
        assert (outcome.code, outcome.stderr[:11]) == (130, "interrupted")

    resumed = project.run(*FAULTY, "backend.fault=hang")
    parent = project.parent_of(resumed)
    runs = project.mlflow().search_runs([parent.info.experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
