"""MetaSchedule's search, with its real space and model, and with times that we make up."""

import json
import math

import pytest

from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.backends.tvm.expr import MetaSchedule
from orchestrator.masks.patterns import Absent
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Tiles
from orchestrator.search.base import SearchContext
from orchestrator.search.full import Full
from orchestrator.search.steps import Attempt, CpuJobs, HistoryQuery, PastSearches, Screening, Trial
from orchestrator.util.errors import Failure, Status
from orchestrator.util.keys import digest
from tests import dense, support
from tests.expressions import FACTORS, PRODUCT, problem


def full(**keys):
    return Full(**{"strategy": "auto", "seconds": None, "seed": 0, "finalists": 2} | keys)


def made_up(params):
    """The wider the innermost tile of the last axis, the faster."""
    tiles = json.loads(params.get("decisions", "[[1], [1]]"))
    us = 100 / tiles[1][-1] if tiles[1:] and isinstance(tiles[1], list) else math.inf
    timing = Timing((us,), (us, us), "clock", False, 0, 0.0, 0.0)
    outcome = timing if us < math.inf else Failure(Status.WRONG_RESULT, "no")
    return Trial(outcome, params=params, candidate_key=digest(params), screened=True)


def searched(tuner, posed, earlier=(), builders=3):
    """Each screening holds back as many as it may."""
    search = SearchContext(posed, support.cpu(), Tvm(), tuner).tune(Tiles())
    reply, late, attempts = None, [], []
    while True:
        try:
            step = search.send(reply)
        except StopIteration as end:
            assert not late
            return end.value, attempts
        if isinstance(step, HistoryQuery):
            reply = PastSearches(list(earlier), None, builders)
        elif isinstance(step, CpuJobs):
            assert len(step.works) <= builders
            reply = [(work(), 1.0) for work in step.works]
        elif isinstance(step, Screening):
            new = late + [Attempt(p, made_up(p.params)) for p in step.proposals]
            reply, late = new[: len(new) - step.lag], new[len(new) - step.lag :]
            attempts += reply
        else:
            reply = [made_up(proposal.params) for proposal in step[0]]


def test_a_search_keeps_its_budget_learns_and_goes_on():
    posed = problem(PRODUCT, FACTORS)
    _, first = searched(full(trials=14), posed)
    assert [a.proposal.params["schedule"] for a in first] == ["default"] + ["searched"] * 13
    assert [a.proposal for a in searched(full(trials=14), posed)[1]] == [a.proposal for a in first]
    winner, more = searched(full(trials=20), posed, first)
    assert (more[:14], len({a.trial.candidate_key for a in more})) == (first, 20)
    blind, guided = (sum(a.trial.us for a in some) / len(some) for some in (first[1:], more[14:]))
    assert guided < blind / 2
    assert winner.us == min(a.trial.us for a in more)
    assert searched(full(trials=3), posed, more)[1] == first[:3]


def test_a_space_that_is_smaller_than_the_budget_ends():
    _, attempts = searched(full(trials=None), problem("A + 1", {"A": [8]}))
    assert 1 <= len({a.trial.candidate_key for a in attempts}) == len(attempts) < 16


@pytest.mark.parametrize("op", [dense.matmul(32, 16, 16, "TT"), dense.CASES["softmax, ragged"]])
def test_what_evolves_for_a_dense_op_is_right(op, device):
    dtype = support.dtypes_of(device)[0]
    generation = MetaSchedule(op.problem(Absent(), dtype), device).evolve([], 2, seed=1)
    assert len(generation) == 2
    for individual in generation:
        dense.agrees(op, device, dtype, **individual.params)


def test_it_says_where_it_cannot_search():
    tuner, product = full(trials=1, strategy="metaschedule"), dense.matmul(8, 8, 8)
    cases = [(product.problem(Absent(), "float32"), b) for b in (Tvm(), Triton())]
    reasons = [
        tuner.unsupported(SearchContext(p, support.cpu(), b, tuner))
        for p, b in (*cases, (support.problem(), Tvm()))
    ]
    assert [reason is None for reason in reasons] == [True, False, False]
