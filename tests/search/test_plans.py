"""The strategies' decisions, with times that the test gives them."""

import pytest

from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Boxes
from orchestrator.search.base import SearchContext
from orchestrator.search.plans import Auto, Cubes, Merged
from orchestrator.search.shortlist import Heuristic
from orchestrator.search.steps import CostQuery, CpuJobs, Trial
from orchestrator.util.errors import Failure, StageError, Status
from tests import products, support

MERGED = Merged(granularity="auto", max_boxes=512, margin=0.1, database=True)
AUTO = Auto(boxes="auto", max_boxes=64)


def outcome(strategy, times, **shape):
    """The winner, and the plans of each comparison that counts. Any box takes 100, ± 2%."""
    problem, comparisons = support.problem(**shape), []

    def trial(of, proposal):
        planner = proposal.planner
        us = times.get(planner.name) if of is problem else 100
        stats = {"boxes": len(planner.boxes)} if isinstance(planner, Boxes) else {}
        timing = us and Timing((us,), (0.98 * us, 1.02 * us), "clock", False, 0, 0, 0)
        return Trial(timing or Failure(Status.TIMEOUT, ""), plan=planner.name, plan_stats=stats)

    search, reply = strategy.search(SearchContext(problem, support.cpu(), Tvm(), Heuristic())), None
    while True:
        try:
            step = search.send(reply)
        except StopIteration as end:
            return end.value, comparisons
        if isinstance(step, CpuJobs):
            reply = [(work(), 1.0) for work in step.works]
        elif isinstance(step, CostQuery):
            reply = [
                trial(of, proposal)
                for of, comparison in step.comparisons
                for proposal in comparison
            ]
        else:
            reply = [trial(problem, proposal) for comparison in step for proposal in comparison]
            comparisons.append([t.plan for t in reply])


@pytest.mark.parametrize(
    ("merged", "plan"), [(500, "merged"), (990, "cubes"), (2000, "cubes"), (None, "cubes")]
)
def test_a_merged_plan_is_accepted_only_if_all_of_it_is_clearly_faster(merged, plan):
    winner, comparisons = outcome(MERGED, {"cubes": 1000, "merged": merged})
    stats = winner.plan_stats
    assert (winner.plan, comparisons) == (plan, [[plan]])
    assert stats["boxes_before_merging"] > stats["boxes_after_merging"] == 1
    assert winner.pictures.keys() == {"plan_before_merging", "plan_after_merging"}


@pytest.mark.parametrize(
    ("tiles", "dense", "plan"),
    [(100, 300, "tiles"), (100, 99, "tiles"), (100, 90, "dense"), (None, 300, "dense")],
)
def test_auto_is_never_slower_than_dense_beyond_the_noise(tiles, dense, plan):
    winner, comparisons = outcome(AUTO, {"tiles": tiles, "dense": dense})
    assert (winner.plan, comparisons) == (plan, [["tiles", "dense"]])


def test_auto_tries_boxes_on_narrow_blocks_beside_the_others():
    winner, comparisons = outcome(
        AUTO, {"tiles": 9, "dense": 8, "cubes": 7, "merged": 2}, m=16, block=2
    )
    assert (winner.plan, comparisons[-1]) == ("merged", ["tiles", "dense", "merged"])


@pytest.mark.parametrize(
    ("kind", "tokens", "pruned_in", "kept", "further"),
    [
        ("cpu", 16, (16, 16), 0.1, []),
        ("cpu", 16, (1, 1), 0.1, ["csr"]),
        ("cpu", 16, (1, 1), 0.9, []),
        ("cpu", 16, (4, 4), 0.1, ["tiles 4x4", "csr"]),
        ("cuda", 16, (16, 16), 0.1, []),
        ("cuda", 16, (1, 1), 0.3, ["bitmap"]),
        ("cuda", 16, (1, 1), 0.01, ["csr", "bitmap"]),
        ("cuda", 4096, (1, 1), 0.01, ["csr"]),
    ],
)
def test_auto_tries_the_formats_that_suit_a_weight(kind, tokens, pruned_in, kept, further):
    class Pruned(products.Drawn):
        def array(self, shape, block, heads):
            return super().array(shape, pruned_in, heads)

    case = products.Case(
        (128, tokens, 256), (16,) * 3, Pruned(blocks=kept), options=products.STATIC
    )
    device = support.cpu() if kind == "cpu" else support.gpu_model("sm_90")
    problem = case.problem(support.dtypes_of(device)[0])

    def tried(backend):
        (first,) = next(AUTO.search(SearchContext(problem, device, backend, Heuristic())))
        return [proposal.planner.name for proposal in first]

    assert tried(Tvm()) == ["tiles", "dense", *further]
    assert tried(Triton()) == ["tiles", "dense"]  # Like a plugin, it knows no further plans.


def test_auto_leaves_the_memory_for_a_huge_output_to_the_baseline():
    assert outcome(AUTO, {"tiles": 9}, m=2**15, block=512)[1] == [["tiles"]]


def test_the_granularity_is_set_or_searched_within_the_cap():
    problem = support.problem(m=512)

    def counts(granularity, most):
        return [len(s) for s in Cubes(granularity=granularity, max_boxes=most).splits(problem)]

    fine, coarse, whole = counts("search", 1000)
    assert fine > coarse > whole == 1
    assert counts("auto", fine - 1) == counts(2, 1000) == counts([2, 2, 1], 1000) == [coarse]
    with pytest.raises(StageError, match=r"granularity=1 takes more than plan\.max_boxes=9"):
        counts(1, 9)
