"""What `ui` writes to MLflow for a sweep, and the port that it takes."""

import json

import pytest

from orchestrator.tracking import view
from orchestrator.tracking.client import Client
from orchestrator.tracking.reader import open_reader
from orchestrator.tracking.ui import free_port
from orchestrator.util.errors import UsageError
from tests.e2e.project import Project
from tests.tracking.test_sweeps import ROWS, logged


def test_each_sweep_has_its_view_and_the_users_own_settings_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(view, "_MOST_VIEWS", 2)
    mlflow, client = Project(tmp_path, lean=True).mlflow(), Client(tmp_path, "kernelsweep")
    first, second = (logged(client, name, "FINISHED", ROWS[:1])[0] for name in "ab")
    third, child = logged(client, "c", "FINISHED", ROWS)
    mlflow.set_experiment_tag("1", "mlflow.sharedViewState.mine", "{}")
    mlflow.set_tag(child, "mlflow.runColor", "#123456")
    with open_reader(tmp_path, for_ui=True) as reader:
        paths = {parent: view.prepare(reader, parent) for parent in (second, first, third)}
        colours = {run.data.tags["mlflow.runColor"] for run in reader.children(reader.run(third))}
    assert len(colours) == len(ROWS)
    assert "#123456" in colours
    tags = mlflow.get_experiment("1").tags
    views = {key.rpartition(".")[2]: text for key, text in tags.items() if "ViewState" in key}
    for parent in (first, third):
        state = json.loads(views.pop(paths[parent].rpartition("=")[2]))["state"]
        assert parent in json.loads(state)["searchFilter"]
    assert list(views) == ["mine"]


def test_a_port_is_taken_before_its_server_listens():
    with free_port(0) as port, pytest.raises(UsageError, match=f"--port {port}: .* in use"):
        free_port(port).__enter__()
    with free_port(port) as again:
        assert again == port
