import itertools
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.sweeps.axes import Axis, Space
from orchestrator.sweeps.settings import SpaceSettings
from orchestrator.sweeps.tpe_sampler import TpeSampler


def axis(key, values):
    return Axis([(f"{key}={value}",) for value in sorted(values)], ordered=True)


VALUES = st.sets(st.integers(0, 11), min_size=1, max_size=10)
GRIDS = st.tuples(VALUES, VALUES).map(lambda sets: list(map(axis, "ab", sets)))
SPACES = st.lists(GRIDS, min_size=1, max_size=3).map(Space)


@given(SPACES)
def test_each_job_comes_once_and_the_samples_are_among_them(space):
    jobs = list(space)
    every = {a + b for x, y in space.grids for a, b in itertools.product(x.values, y.values)}
    assert (set(jobs), len(jobs)) == (every, len(every))
    assert len(jobs) <= space.size
    assert set(space.samples()) <= every
    assert space.constants() == set.intersection(*map(set, jobs))


def searched(space, trials, wanted, newest_first):
    """The jobs in the order of the points, whichever of those under way ends first."""
    factory = SimpleNamespace(request=lambda job: job if wanted(job) else None, report=lambda: None)
    search = TpeSampler(
        space, factory, SpaceSettings.model_validate({"search": {"trials": trials}})
    )
    jobs, flying = [], []
    while not search.exhausted or flying:
        for job in filter(None, search.more()):
            flying.append(len(jobs))
            jobs.append(job)
        assert len(flying) <= 4
        if flying:
            point = flying.pop(-1 if newest_first else 0)
            a, b = (int(text[2:]) for text in jobs[point])
            status = "timeout" if a == b else "ok"
            search.tell({"point": point, "status": status, "time_us": abs(a - 7) + abs(b - 2)})
    return jobs, search.best()


@settings(max_examples=6)
@given(SPACES, st.integers(1, 30))
def test_a_search_asks_for_new_and_wanted_points_whenever_results_come(space, trials):
    def wanted(job):
        return job[0] != "a=1"

    jobs, _ = searched(space, trials, wanted, newest_first=True)
    assert jobs == searched(space, trials, wanted, newest_first=False)[0]
    assert len(jobs) == len(set(jobs)) == min(trials, sum(map(wanted, space)))
    assert all(map(wanted, jobs))


def test_a_search_beats_chance():
    space = Space([[axis("a", range(100)), axis("b", range(100))]])
    jobs, best = searched(space, 60, bool, newest_first=False)
    assert best["time_us"] <= 4  # Of 10,000 points 37 are that near, so chance finds one in 1 of 5.
    assert jobs[:20] == searched(space, 20, bool, newest_first=False)[0]
