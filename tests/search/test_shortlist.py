import dataclasses

import pytest

from orchestrator.measure.records import Timing, Untimed
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.search.base import SearchContext, comparable
from orchestrator.search.shortlist import Shortlist
from orchestrator.search.steps import Attempt, Proposal, Trial
from orchestrator.util.errors import Failure, Status
from tests import support
from tests.faulty import Faulty


def trial(name, us):
    outcome = (
        Timing((us,), (us, us), "clock", False, 0, 0, 0) if us else Failure(Status.TIMEOUT, name)
    )
    return Trial(outcome, params={"name": name}, candidate_key=name)


def screened(trials, others="b+c+d", planners=(Tiles(),)):  # noqa: B008
    """The search, and the reply to its screening."""
    backend, tuner = Faulty(others=others), Shortlist(finalists=2)
    search = SearchContext(support.problem(), support.cpu(), backend, tuner).tune(*planners)
    return search, [Attempt(*pair) for pair in zip(next(search).proposals, trials, strict=True)]


def winner(search, reply):
    with pytest.raises(StopIteration) as end:
        search.send(reply)
    return end.value.value


def test_the_final_decides_and_not_the_luckiest_trial():
    search, reply = screened([trial("a", 5), trial("a", 5), trial("c", 9), trial("d", 6)])
    (final,) = search.send(reply)
    assert [proposal.params["name"] for proposal in final] == ["a", "d"]
    assert winner(search, [trial("a", 8), trial("d", 7)]) == trial("d", 7)


def test_each_planners_best_is_in_the_final_and_the_first_wins_a_tie():
    trials = [trial("a", 5), trial("b", 6), trial("c", 9), trial("d", 8)]
    search, reply = screened(trials, "b", (Tiles(), Dense()))
    (final,) = search.send(reply)
    assert [(p.planner.name, p.params["name"]) for p in final] == [
        ("tiles", "a"),
        ("tiles", "b"),
        ("dense", "d"),
    ]
    assert winner(search, [trial("a", 7), trial("b", 6), trial("d", 6)]) == trial("b", 6)


def test_a_lone_survivor_is_timed_again_and_with_none_there_is_no_final():
    failed = [trial(name, None) for name in "abc"]
    search, reply = screened([*failed, trial("d", 3)])
    assert [len(comparison) for comparison in search.send(reply)] == [1]
    assert winner(search, [trial("d", 4)]) == trial("d", 4)
    assert winner(*screened([*failed, trial("d", None)])) == failed[0]


def untimed(name):
    return dataclasses.replace(trial(name, 1), outcome=Untimed("it was busy"))


def on_one_thread(name, us):
    whole = trial(name, us)
    return dataclasses.replace(whole, outcome=dataclasses.replace(whole.outcome, fewer_threads=1))


def test_where_all_finalists_fail_the_next_fastest_get_a_final():
    search, reply = screened([trial("a", 5), trial("b", 6), trial("c", 9), trial("d", 8)])
    search.send(reply)
    (final,) = search.send([trial("a", None), trial("b", None)])
    assert [proposal.params["name"] for proposal in final] == ["d", "c"]
    assert winner(search, [trial("d", None), trial("c", 9)]) == trial("c", 9)


def test_a_final_without_times_ends_in_the_checked_default_kernel():
    search, reply = screened([trial("a", 9), trial("b", 5), trial("c", 6), untimed("d")])
    search.send(reply)
    assert search.send([untimed("b"), untimed("c")]) == [[Proposal(Tiles(), {})]]
    assert winner(search, [untimed("a")]) == untimed("a")


def test_times_on_fewer_threads_are_not_ranked_among_the_others():
    trials = [trial("a", 5), trial("b", 6), trial("c", 7), on_one_thread("d", 8), untimed("e")]
    search, reply = screened([*trials, trial("f", None)], "b+c+d+e+f")
    (final,) = search.send(reply)
    assert [proposal.params["name"] for proposal in final] == ["a", "b", "d"]
    assert [attempt.trial.params["name"] for attempt in comparable(reply)] == [*"abcf"]
