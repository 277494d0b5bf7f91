"""A workdir that was moved or copied, in real MLflow."""

import shutil

import pytest
from mlflow import MlflowClient

from orchestrator.tracking import location, records
from orchestrator.tracking.client import Client
from orchestrator.tracking.reader import open_reader
from orchestrator.util.errors import UsageError
from orchestrator.util.files import read_folder
from tests.e2e.project import empty_database
from tests.tracking.test_schema import MADE_LONG_BEFORE, UNMARKED, execute


def add(workdir, status="FINISHED", experiment="kernelsweep"):
    files = {"a.txt": b"a"} if status == "FINISHED" else {}
    return Client(workdir, experiment).add(records.RunRecord("run", status, files=files))


def place_of(run, uri):
    """The workdir in which MLflow looks for its artifacts."""
    return location.folder_of(MlflowClient(uri).get_run(run).info.artifact_uri).parents[2]


def uri_of(workdir):
    return location.sqlite_uri(workdir / "mlflow.db")


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "it's 100% old").mkdir()
    (path / "mlflow.db").write_bytes(empty_database())
    execute(path, f"PRAGMA application_id = {int.from_bytes(b'kswp')}")
    return path


@pytest.fixture
def new(tmp_path):
    return tmp_path / "it's #2"


def test_a_sweep_in_a_copy_writes_nothing_to_the_original(old, new):
    whole, killed = add(old), add(old, "KILLED")
    before = read_folder(shutil.copytree(old, new) and old)
    further = add(new)
    Client(new, "kernelsweep").amend(killed, records.RunRecord("", "FINISHED", files={"b": b""}))
    assert {place_of(run, uri_of(new)) for run in (whole, killed, further)} == {new}
    assert len(read_folder(new / "mlartifacts")) == 3
    assert read_folder(old) == before


def test_artifacts_that_stayed_behind_or_are_another_workdirs_keep_their_place(old, new, tmp_path):
    stayed, other = add(old), tmp_path / "other"
    other.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri_of(old))
        anothers = add(other, experiment="other")
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("mlartifacts"))
    runs = add(new), stayed, anothers
    assert [place_of(run, uri_of(new)) for run in runs] == [new, old, other]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["SELECT 1"], ""),
        (["UPDATE runs SET status = 'RUNNING'"], "unfinished sweep"),
        ([UNMARKED, MADE_LONG_BEFORE], "not kernelsweep's"),
    ],
)
def test_the_ui_gets_the_new_place_in_the_database_or_in_a_copy(old, new, change, cause):
    run = add(old)
    execute(old, *change)
    before = (old.rename(new) / "mlflow.db").read_bytes()
    with open_reader(new) as reader:
        assert reader.file(reader.run(run), "a.txt") == b"a"
    assert (new / "mlflow.db").read_bytes() == before
    with open_reader(new, for_ui=True) as reader:
        assert place_of(run, reader.uri) == new
    assert cause in reader.why_copied
    assert bool(reader.why_copied) == ((new / "mlflow.db").read_bytes() == before) == bool(cause)


def test_a_sweep_leaves_anothers_moved_database_alone(old, new):
    add(old)
    execute(old, UNMARKED, MADE_LONG_BEFORE)
    before = (old.rename(new) / "mlflow.db").read_bytes()
    with pytest.raises(UsageError, match=r"100% old/mlartifacts, .* set mlflow_experiment"):
        add(new)
    assert (new / "mlflow.db").read_bytes() == before
    assert place_of(add(new, experiment="at home"), uri_of(new)) == new
    assert not old.exists()
