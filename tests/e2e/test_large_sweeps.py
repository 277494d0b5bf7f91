"""Sweeps that are planned as they run, and have writers beside the driver."""

import re
from collections import Counter

import pytest
from mlflow import MlflowClient

from orchestrator.cli import status as command
from orchestrator.sweeps.status import all_statuses
from orchestrator.util.errors import UsageError
from tests.e2e.project import NO_MLFLOW, Simulated
from tests.e2e.servers import postgresql


def test_status_follows_a_sweep_and_a_rerun_starts_where_it_was_killed(tmp_path, capsys):
    def status(*words):
        command.main([*words, f"--workdir={tmp_path}"])
        return capsys.readouterr().out

    with pytest.raises(UsageError, match="no sweep has run in"):
        status()
    project = Simulated(tmp_path, gpus="A")
    project.env |= NO_MLFLOW
    sizes = [size for size in range(16, 200) if size % 10]
    keys = "seq_len=range(16,200)", "heads=1", "sweep.where='seq_len % 10 != 0'"
    go_on = project.hold(190)
    driver = project.start(*keys, device="cuda")
    try:
        project.await_(
            driver, lambda: any(s.first_unfinished > 140 for s in all_statuses(tmp_path))
        )
        running = status()
    finally:
        driver.kill()
        project.finish(driver)
        go_on()
    done, left = map(int, re.search(r"(\d+) done, 0 failed, (\d+) left", running).groups())
    assert (done > 140, done + left) == (True, len(sizes))
    assert re.search(r"running, .*Finish: +in about \d.*simulated A +\d+ +\d+%", running, re.S)
    assert "; the same command goes on" in status("latest")

    last = project.run(*keys, device="cuda")
    assert (last.code, last.column("seq_len")) == (0, sizes)
    assert last.column("point") == list(range(len(sizes)))
    assert last.column("time_us") == [1 + abs(size - 120) for size in sizes]
    assert sum(last.column("cached")) > 100
    ended = status(str(project.out))
    assert ("finished" in ended, f"{len(sizes)} done, 0 failed, 0 left" in ended) == (True, True)
    with pytest.raises(UsageError, match="has no sweep other"):
        status("other")


@pytest.mark.full
def test_several_processes_give_postgresql_each_run_once(tmp_path):
    project, keys = Simulated(tmp_path, gpus="A"), ("seq_len=range(16,46)", "op.k=range(1,21)")
    assert project.run(*keys, device="cuda", env=NO_MLFLOW).code == 0
    with postgresql(tmp_path) as uri:
        outcome = project.run(*keys, device="cuda", env={"MLFLOW_TRACKING_URI": uri})
        runs = MlflowClient(uri).search_runs(["1"])
    assert (outcome.code, Counter(run.info.status for run in runs)) == (0, {"FINISHED": 601})
    times = {run.info.run_id: run.data.metrics.get("time_us") for run in runs}
    assert [times[run_id] for run_id in outcome.column("run_id")] == outcome.column("time_us")
