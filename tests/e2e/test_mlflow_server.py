from collections import Counter

import pytest
from mlflow import MlflowClient

import orchestrator
from tests.e2e.project import Simulated
from tests.e2e.servers import Link, mlflow_server, postgresql, sqlite


@pytest.mark.parametrize("database", [sqlite, pytest.param(postgresql, marks=pytest.mark.full)])
def test_results_reach_a_server_that_comes_and_goes(tmp_path, database, monkeypatch):
    project = Simulated(tmp_path, gpus="A")
    with database(tmp_path) as uri, mlflow_server(tmp_path, uri) as port:
        link, client = Link(port), MlflowClient(f"http://127.0.0.1:{port}")
        project.env["MLFLOW_TRACKING_URI"] = f"http://user:s3cret-word@127.0.0.1:{link.port}"

        def runs():
            return client.search_runs([e.experiment_id for e in client.search_experiments()])

        def statuses():
            return Counter(run.info.status for run in runs())

        go_on = project.hold(19)
        driver = project.start("seq_len=range(16,22)", device="cuda")
        try:
            project.await_rows(driver, 2)
            warning = driver.stderr.readline()
            assert "MLflow failed" in warning  # From the start.
            link.up()
            project.await_(driver, lambda: statuses()["FINISHED"] >= 2)
        finally:
            link.down()
            go_on()
            first = project.finish(driver)
        assert (first.code, first.column("status")) == (0, ["ok"] * 6)
        assert (first.stderr.count("MLflow failed"), "works again" in first.stderr) == (1, True)
        assert statuses()["RUNNING"] >= 1  # The parent, and any child that was cut short.

        link.up()
        other = project.run("seq_len=16", device="cuda")  # Any command delivers what is waiting.
        link.down()
        assert (other.code, other.stderr, other.notes) == (0, "", [])
        assert statuses() == {"FINISHED": 7 + 2}
        (parent,) = [run for run in runs() if run.data.metrics.get("points") == 6]
        children = [
            r for r in runs() if r.data.tags.get("mlflow.parentRunId") == parent.info.run_id
        ]
        assert sorted(r.data.metrics["time_us"] for r in children) == first.column("time_us")[::-1]
        for run, name in ((parent, "results.csv"), (children[0], "samples.json")):
            assert run.info.artifact_uri.startswith("mlflow-artifacts:")
            assert name in [file.path for file in client.list_artifacts(run.info.run_id)]

        monkeypatch.setenv("MLFLOW_TRACKING_URI", project.env["MLFLOW_TRACKING_URI"])
        with pytest.raises(ValueError, match="cannot read MLflow") as unread:
            orchestrator.results(workdir=tmp_path)
        for said in (warning, first.stdout, first.stderr, other.stdout, str(unread.value)):
            assert "s3cret-word" not in said
    assert not (tmp_path / "mlartifacts").exists()
