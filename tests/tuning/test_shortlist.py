import pytest

from orchestrator.errors import Failure, Status
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Tiles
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


def test_with_one_survivor_or_none_there_is_no_final():
    failed = [trial(name, None) for name in "abc"]
    assert winner(started(), [*failed, trial("d", 3)]) == trial("d", 3)
    assert winner(started(), [*failed, trial("d", None)]) == failed[0]
