import pytest

from orchestrator.errors import Failure, Status
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.tuning.base import Trial
from orchestrator.tuning.shortlist import Shortlist
from tests import support
from tests.faulty import Faulty


def trial(name, us):
    outcome = (
        Timing((us,), (us, us), "clock", False, 0, 0, 0) if us else Failure(Status.TIMEOUT, name)
    )
    return Trial(outcome, params={"name": name}, candidate_key=name)


def started():
    backend = Faulty(others="b+c+d")
    search = Shortlist(finalists=2).search(support.problem(), support.cpu(), backend, Tiles())
    assert [len(heat) for heat in next(search)] == [1, 1, 1, 1]
    return search


def winner(search, trials):
    with pytest.raises(StopIteration) as end:
        search.send(trials)
    return end.value.value


def test_the_final_decides_and_not_the_luckiest_trial():
    search = started()
    (final,) = search.send([trial("a", 5), trial("a", 5), trial("c", 9), trial("d", 6)])
    assert [proposal.params["name"] for proposal in final] == ["a", "d"]
    assert winner(search, [trial("a", 8), trial("d", 7)]) == trial("d", 7)


def test_each_planners_best_is_in_the_final_and_the_first_wins_a_tie():
    tuner, backend = Shortlist(finalists=2), Faulty(others="b")
    search = tuner.search(support.problem(), support.cpu(), backend, Tiles(), Dense())
    next(search)
    (final,) = search.send([trial("a", 5), trial("b", 6), trial("c", 9), trial("d", 8)])
    assert [(p.planner.name, p.params["name"]) for p in final] == [
        ("tiles", "a"),
        ("tiles", "b"),
        ("dense", "d"),
    ]
    assert winner(search, [trial("a", 7), trial("b", 6), trial("d", 6)]) == trial("b", 6)


def test_with_one_survivor_or_none_there_is_no_final():
    failed = [trial(name, None) for name in "abc"]
    assert winner(started(), [*failed, trial("d", 3)]) == trial("d", 3)
    assert winner(started(), [*failed, trial("d", None)]) == failed[0]
