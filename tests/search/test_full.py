"""The decisions of a full search, with times that the test gives it."""

import dataclasses
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.common.space import Space
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.search.base import SearchContext
from orchestrator.search.full import Full
from orchestrator.search.steps import (
    Attempt,
    CpuJobs,
    HistoryQuery,
    PastSearches,
    Proposal,
    Screening,
    Trial,
)
from orchestrator.util.errors import Failure, Status
from tests import support

SPACE = Space(
    {"x": range(12), "y": range(12), "mode": ("slow", "fast")}, lambda c: c["x"] + c["y"] != 9
)
CONFIGS = list(SPACE)
BEST = {"x": 8, "y": 3, "mode": "fast"}
STRATEGIES = "exhaustive", "random", "optuna"


class Bowl(Tvm):
    def space(self, problem, device, planner):
        return SPACE

    def shortlist(self, problem, device, planner):
        return [{"x": 1}, {"x": 11, "y": 11}]


def trial(proposal, dense):
    """The heuristic takes the first configuration, and x = 5 doesn't compile."""
    params, plan = proposal.params or CONFIGS[0], proposal.planner.name
    us = 100 + (params["x"] - 8) ** 2 + (params["y"] - 3) ** 2 + 30 * (params["mode"] == "slow")
    us *= dense if plan == "dense" else 1
    outcome = Timing((us,), (us, us), "clock", False, 0, 0, 0)
    if params["x"] == 5:
        outcome = Failure(Status.COMPILE_ERROR, "")
    return Trial(outcome, None, params, plan, candidate_key=f"{plan}{params}", seconds=0.5)


@dataclasses.dataclass
class Run:
    winner: Trial
    attempts: list
    study: str
    drained: int  # How often nothing was left to build or to time.

    @property
    def tried(self):
        return list(dict.fromkeys(attempt.trial.candidate_key for attempt in self.attempts))


def run(strategy, earlier=(), nearest=None, builders=4, dense=None, kind="cpu", **keys):
    """Each screening holds back as many as it may."""
    tuner = Full(
        **{"trials": None, "seconds": None, "seed": 0, "finalists": 3} | keys, strategy=strategy
    )
    planners = (Tiles(), Dense()) if dense else (Tiles(),)
    device = dataclasses.replace(support.cpu(), kind=kind)
    search = tuner.search(SearchContext(support.problem(), device, Bowl(), tuner), *planners)
    attempts, late, reply, study, drained = [], [], None, None, 0
    while True:
        try:
            step = search.send(reply)
        except StopIteration as end:
            assert not late
            return Run(end.value, attempts, study, drained)
        if isinstance(step, HistoryQuery):
            reply, study = PastSearches(list(earlier), nearest, builders), step.study
        elif isinstance(step, CpuJobs):
            reply = [(work(), 1.0) for work in step.works]
        elif isinstance(step, Screening):
            new = late + [Attempt(proposal, trial(proposal, dense)) for proposal in step.proposals]
            reply, late = new[: len(new) - step.lag], new[len(new) - step.lag :]
            drained += not late
            attempts += reply
        else:
            reply = [trial(proposal, dense) for comparison in step for proposal in comparison]


@pytest.mark.parametrize("strategy", ["auto", "random"])
def test_without_a_budget_the_whole_space_is_tried(strategy):
    done = run(strategy)
    assert (len(done.tried), done.winner.params) == (len(CONFIGS), BEST)


@settings(max_examples=15)
@given(
    st.sampled_from(STRATEGIES),
    st.integers(1, 30),
    st.integers(1, 20),
    st.integers(0, 2**70),
    st.sampled_from(["cpu", "cuda"]),
)
def test_a_budget_is_spent_exactly_within_the_constraints_and_a_larger_one_goes_on(
    strategy, trials, builders, seed, kind
):
    keys = {"builders": builders, "seed": seed, "kind": kind}
    first = run(strategy, trials=trials, **keys)
    assert len(first.tried) == trials
    assert len(first.attempts) <= trials + 1  # The heuristic's kernel may be in the space too.
    assert all(attempt.trial.params in CONFIGS for attempt in first.attempts)
    assert run(strategy, trials=trials, **keys).tried == first.tried
    more = run(strategy, first.attempts, trials=trials + 7, **keys)
    assert (more.study, more.tried[:trials], len(more.tried)) == (
        first.study,
        first.tried,
        trials + 7,
    )
    assert run(strategy, more.attempts, trials=trials, **keys).tried == first.tried


def test_seeds_and_strategies_search_apart():
    runs = [run(strategy, trials=20, seed=seed) for strategy in STRATEGIES[1:] for seed in (0, 1)]
    assert len({done.study for done in runs}) == len({tuple(done.tried) for done in runs}) == 4


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_budget_in_seconds_ends_with_the_trial_that_spends_it(strategy):
    first = run(strategy, seconds=10.2)
    assert len(first.attempts) == 21
    assert len(run(strategy, first.attempts, seconds=15).attempts) == 30
    assert len(run(strategy, seconds=10.2, trials=6).tried) == 6


def test_a_gpu_keeps_its_work_while_the_model_thinks():
    on_cpu, on_gpu = (run("optuna", trials=40, kind=kind) for kind in ("cpu", "cuda"))
    assert (on_cpu.drained >= 10, on_gpu.drained <= 3, len(on_gpu.tried)) == (True, True, 40)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_model_beats_random_search(kind):
    def typical(strategy):
        runs = (run(strategy, trials=32, seed=seed, kind=kind) for seed in range(6))
        return statistics.mean(done.winner.us for done in runs)

    assert typical("optuna") - 100 < (typical("random") - 100) / 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_nearest_winner_goes_first_or_else_its_nearest_neighbour(strategy):
    assert run(strategy, nearest=Proposal(Tiles(), BEST), trials=2).winner.params == BEST
    for lead in ({"x": 6, "y": 3, "mode": "fast"}, {"x": 6, "y": 99, "mode": "fast", "gone": 1}):
        first = run(strategy, nearest=Proposal(Tiles(), lead), trials=2).attempts[0].trial.params
        assert first in CONFIGS
        assert (abs(first["x"] - 6) <= 1, first["mode"]) == (True, "fast")


@pytest.mark.parametrize(
    ("dense", "searched", "plan"), [(3, 1, "tiles"), (0.9, 10, "dense"), (0.1, 10, "dense")]
)
def test_a_hopeless_plan_gets_none_of_the_budget(dense, searched, plan):
    done = run("random", trials=20, dense=dense)
    assert (sum(key.startswith("dense") for key in done.tried), done.winner.plan) == (
        searched,
        plan,
    )
