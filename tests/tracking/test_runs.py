"""Against a real MLflow on SQLite."""

import asyncio
import dataclasses
import json
import shutil
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.executors.writer_pool import WriterPool
from orchestrator.tracking import records
from orchestrator.tracking.client import Client
from orchestrator.tracking.delivery import DELIVERY, SweepRun, finish_leftover
from orchestrator.tracking.outbox import Outbox
from orchestrator.tracking.process import MLFLOW
from orchestrator.tracking.records import record
from orchestrator.tracking.writer import RunWriter
from orchestrator.util.keys import digest
from tests.e2e.project import Project
from tests.support import wait_for

SWEEP = digest("a sweep")
OPENING = record("sweep", "RUNNING", {"swept.n": "0,1"}, {records.SWEEP: SWEEP})
EXPECTED = {n: (f"mark{n}", f"verdict{n}") for n in range(2)}


def point(n):
    tags = {records.POINT: n, records.KEY: f"mark{n}", records.VERDICT: f"verdict{n}"}
    series = {"best": [(step, 9.0 - step) for step in range(400)]}
    return record(f"n={n}", "FINISHED", {"n": n}, tags, {"time_us": 1.5}, series, {"a/b.txt": b"c"})


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, lean=True)


def test_a_run_holds_all_of_its_record(project):
    run_id = Client(project.folder, "kernelsweep").add(point(0))
    run = project.mlflow().get_run(run_id)
    assert (run.info.run_name, run.info.status, run.data.params) == ("n=0", "FINISHED", {"n": "0"})
    assert run.data.tags.items() >= point(0).tags.items()
    assert run.data.metrics == {"time_us": 1.5, "best": -390}
    history = project.mlflow().get_metric_history(run_id, "best")
    assert sorted((metric.step, metric.value) for metric in history) == point(0).metrics["best"]
    assert (project.artifacts(run_id) / "a/b.txt").read_text() == "c"


def test_a_call_is_done_when_it_returns_whatever_mlflow_is_set_to(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    monkeypatch.setenv("MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS", "5")
    client = Client(project.folder, "kernelsweep")
    client.tag(run_id := client.add(record("", "RUNNING", {"n": 1})), "said", "this")
    data = project.mlflow().get_run(run_id).data
    assert (data.params, data.tags["said"]) == ({"n": "1"}, "this")
    with pytest.raises(Exception, match="Changing param values is not allowed"):
        client.amend(run_id, record("", "RUNNING", {"n": 2}))


class KilledError(BaseException):
    pass


class Dying:
    """MLflow's client, in a driver that is killed after so many calls."""

    def __init__(self, client, calls):
        self._client, self.left = client, calls

    def __getattr__(self, name):
        if not name.startswith("search"):
            self.left -= 1
        if self.left < 0:
            raise KilledError
        return getattr(self._client, name)


def sweep(folder, client):
    with Outbox(folder, SWEEP, pytest.fail) as outbox:
        journal = outbox.journal("kernelsweep", OPENING)
        for leftover in outbox.leftovers():
            finish_leftover(client, leftover, SweepRun.deliver)
        run = SweepRun(client, journal)
        run.attach(EXPECTED)
        for n in EXPECTED:
            run.deliver(point(n))
        run.close(record("", "FINISHED", metrics={"points": 2}))
        journal.end()


CALLS = 11


def test_the_kills_below_cover_every_call(project):
    client = Client(project.folder, "kernelsweep")
    client._mlflow = Dying(client._mlflow, CALLS)
    sweep(project.folder, client)
    assert client._mlflow.left == 0


@pytest.mark.parametrize("calls", range(CALLS))
def test_a_kill_between_any_two_calls_leaves_no_duplicate_and_nothing_running(project, calls):
    client = Client(project.folder, "kernelsweep")
    client._mlflow = Dying(client._mlflow, calls)
    with pytest.raises(KilledError):
        sweep(project.folder, client)
    sweep(project.folder, Client(project.folder, "kernelsweep"))
    runs = project.mlflow().search_runs(["1"])
    assert sorted((run.info.run_name, run.info.status, *run.data.params) for run in runs) == [
        ("n=0", "FINISHED", "n"),
        ("n=1", "FINISHED", "n"),
        ("sweep", "FINISHED", "swept.n"),
    ]
    assert not project.mlflow().search_runs(["1"], "status = 'RUNNING'", run_view_type=3)


def commits(folder):
    """SQLite counts them in the file's header."""
    return int.from_bytes((folder / "mlflow.db").read_bytes()[24:28])


def test_a_batch_is_one_commit_and_a_refused_run_costs_no_other(project):
    refused = dataclasses.replace(point(1), params={"../n": "1"})
    with Outbox(project.folder, SWEEP, pytest.fail) as outbox:
        DELIVERY.open(project.folder, "kernelsweep")
        DELIVERY.look(outbox.journal("kernelsweep", OPENING))
        DELIVERY.attach({})
        waiting, before, batches = [point(0), refused, point(2)], commits(project.folder), 0
        while waiting:
            waiting, batches = waiting[DELIVERY.deliver(waiting)[0] :], batches + 1
    assert commits(project.folder) == before + batches
    assert "MLflow refuses the run of n=1" in DELIVERY.warnings[-1]
    runs = project.mlflow().search_runs(["1"], "status = 'FINISHED'")
    assert sorted(run.data.params["n"] for run in runs) == ["0", "2"]
    assert len(project.mlflow().search_runs(["1"])) == 3


def test_a_batch_that_is_cut_short_leaves_no_run(project):
    client = Client(project.folder, "kernelsweep")
    client._mlflow = Dying(client._mlflow, 5)
    with pytest.raises(KilledError), client.batch():
        list(map(client.add, [point(0), point(1)]))
    assert not project.mlflow().search_runs(["1"], run_view_type=3)


def test_mlflows_process_stands_still_while_a_cpu_is_timed_and_then_goes_on(project):
    def is_stopped():
        family = psutil.Process().children()
        return any(process.status() == psutil.STATUS_STOPPED for process in family)

    async def timing(writer):
        async with writer.pause():
            wait_for(is_stopped)
            assert not writer.parent_id

    MLFLOW.close()  # So the pause falls into its import of MLflow.
    with Outbox(project.folder, SWEEP, pytest.fail) as outbox:
        journal, pool = outbox.journal("kernelsweep", OPENING), WriterPool(0, pytest.fail)
        writer = RunWriter(project.folder, outbox, journal, pool, pytest.fail, postponed=False)
        wait_for(MLFLOW._turn.locked)
        asyncio.run(timing(writer))
        writer.catch_up()
    assert project.mlflow().get_run(writer.parent_id).info.run_name == "sweep"


def test_a_description_is_renewed_until_a_user_writes_one(project):
    client, mlflow = Client(project.folder, "kernelsweep"), project.mlflow()

    def described(text, points):
        with Outbox(project.folder, SWEEP, pytest.fail) as outbox:
            run = SweepRun(client, journal := outbox.journal("kernelsweep", OPENING))
            run.attach(EXPECTED)
            for n in points:
                run.deliver(point(n))
            run.close(record("", "FINISHED", tags={records.DESCRIPTION: text}))
            journal.end()
        return run.id, mlflow.get_run(run.id).data.tags[records.DESCRIPTION]

    parent, _ = described("first", [])
    assert described("second", [0]) == (parent, "second")
    mlflow.set_tag(parent, records.DESCRIPTION, "mine")
    assert described("third", [1]) == (parent, "mine")


def test_an_outbox_in_format_1_is_delivered_once(project):
    for _ in range(2):
        shutil.copytree(
            Path(__file__).with_name("v1"),
            project.folder / "kernelsweep-outbox/v1",
            dirs_exist_ok=True,
        )
        with Outbox(project.folder, "another", pytest.fail) as outbox:
            for journal in outbox.leftovers():
                finish_leftover(
                    Client(project.folder, journal.experiment), journal, SweepRun.deliver
                )
    assert project.statuses() == {"FINISHED": 3}
    (run,) = project.mlflow().search_runs(["1"], "params.n = '1'")
    assert (project.artifacts(run.info.run_id) / "a/b.txt").read_text() == "c"


TEXTS = st.text(st.characters(exclude_categories=()), max_size=8)


@given(
    st.dictionaries(
        st.builds("{}{}".format, TEXTS, st.sampled_from(["k", "k" * 300])),
        TEXTS | st.just("x" * 6001),
    )
)
def test_any_text_fits_into_mlflow_and_none_is_lost(params):
    from mlflow.utils.validation import _validate_param

    made = record("name", "FINISHED", params)
    whole = {entry["key"]: entry["value"] for entry in map(json.loads, made.files.values())}
    assert len(made.params) == len(params)
    for (key, value), (name, text) in zip(params.items(), made.params.items(), strict=True):
        assert _validate_param(name, text).value == text
        assert b"\0" not in text.encode()
        assert text == value or whole[key] == json.loads(json.dumps(value))
    assert all(Path(path).parent == Path(records.WHOLE_VALUES) for path in made.files)
