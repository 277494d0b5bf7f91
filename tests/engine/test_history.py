import dataclasses
import os
from types import SimpleNamespace

import pytest

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.engine.history import History
from orchestrator.measure.records import Untimed
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.search.steps import Attempt, Proposal, Trial
from orchestrator.store import epochs
from orchestrator.store.store import Store
from orchestrator.util.errors import Failure, Status
from tests import support
from tests.store.samples import TIMING


def point(m=128, model="a"):
    problem, options = support.problem(m=m), SimpleNamespace(measure=support.QUICK)
    request = SimpleNamespace(op=problem.op, backend=Tvm(), options=options)
    device = dataclasses.replace(support.cpu(), model=model)
    return SimpleNamespace(problem=problem, device=device, request=request)


def history(folder, mode="use"):
    store = Store(folder, pytest.fail)
    if mode != "use":
        for path in folder.rglob("*.zip"):
            os.utime(path, (1, 1))
    store.epoch = epochs.begin(store.root, "sweep", mode, dry=False)
    return History(store)


def test_the_nearest_winner_goes_by_size_and_device_and_the_fastest_stays(tmp_path):
    for m, model, us in ((128, "a", 2.0), (128, "a", 3.0), (128, "b", 1.0), (2048, "a", 9.0)):
        timing = dataclasses.replace(TIMING, samples_us=(us,))
        history(tmp_path).record_winner(point(m, model), Trial(timing, None, {"us": us}, "tiles"))
    asked = (160, "a"), (160, "b"), (1024, "a"), (4096, "c")
    assert [history(tmp_path).nearest(point(*at), [Tiles()]).params["us"] for at in asked] == [
        2,
        1,
        9,
        9,
    ]
    assert history(tmp_path).nearest(point(), [Dense()]) is None


def test_a_study_spares_all_but_passing_failures_and_a_refresh_starts_anew(tmp_path):
    outcomes = TIMING, Failure(Status.WRONG_RESULT, ""), Failure(Status.TIMEOUT, "", transient=True)
    attempts = [
        Attempt(Proposal(Tiles(), {"n": n, "flag": True}), Trial(o)) for n, o in enumerate(outcomes)
    ]
    proposals = [attempt.proposal for attempt in attempts]
    history(tmp_path).write(point(), "book", attempts[:2])
    history(tmp_path).write(point(), "book", attempts[1:])
    assert history(tmp_path).attempts(point(), "book", [Tiles()]) == attempts
    assert history(tmp_path).known(point(), "book", proposals) == [
        attempts[0].trial,
        attempts[1].trial,
        None,
    ]
    for other in point(m=64), point(model="b"):
        assert history(tmp_path).attempts(other, "book", [Tiles()]) == []
    assert history(tmp_path, "retry").known(point(), "book", proposals) == [
        attempts[0].trial,
        None,
        None,
    ]
    fresh = history(tmp_path, "refresh")
    assert fresh.known(point(), "book", proposals) == [None] * 3
    fresh.write(point(), "book", attempts[:1])
    assert fresh.attempts(point(), "book", [Tiles()]) == attempts[:1]


def test_a_study_keeps_nothing_that_a_busy_device_gave(tmp_path):
    outcomes = Untimed("it was busy"), dataclasses.replace(TIMING, fewer_threads=1), TIMING
    attempts = [Attempt(Proposal(Tiles(), {"n": n}), Trial(o)) for n, o in enumerate(outcomes)]
    history(tmp_path).write(point(), "book", attempts)
    assert history(tmp_path).attempts(point(), "book", [Tiles()]) == attempts[2:]


def test_a_winner_that_another_harness_timed_yields_to_a_slower_one(tmp_path, monkeypatch):
    for us in 1.0, 2.0:
        monkeypatch.setattr("orchestrator.engine.history.version", lambda us=us: str(us))
        timing = dataclasses.replace(TIMING, samples_us=(us,))
        history(tmp_path).record_winner(point(), Trial(timing, None, {"us": us}, "tiles"))
    assert history(tmp_path).nearest(point(), [Tiles()]).params == {"us": 2}
