import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.masks.patterns import Fixed
from orchestrator.planning import boxes
from orchestrator.planning.tiles import Work
from tests import products, support


def coverage(work, found):
    counts = np.zeros(work.shape, dtype=int)
    for start, end in found:
        assert (start < end).all()
        assert (end <= work.shape).all()
        counts[tuple(map(slice, start, end))] += 1
    return counts


def split(pattern=support.STRIDE, m=256):
    return boxes.split(Work.of(support.problem(m=m, pattern=pattern)), (1, 1, 1), 999)


@settings(max_examples=150)
@given(products.cases, st.tuples(*[st.integers(1, 4)] * 3), st.integers(1, 200))
def test_boxes_cover_each_needed_block_once_within_the_cap(case, granularity, most):
    work = Work.of(case.problem())
    needed = products.needed(work)
    assert (coverage(work, boxes.split(work, (1, 1, 1), 10**6)) == needed).all()
    if (found := boxes.split(work, granularity, most)) is not None:
        counts = coverage(work, found)
        assert len(found) <= most
        assert (counts[needed] == 1).all()
        assert counts.max() <= 1
    assert boxes.split(work, list(boxes.granularities(work))[-1], 1) is not None


@settings(max_examples=100)
@given(products.cases, st.floats(0, 200), st.floats(0, 0.5), st.integers(0, 9))
def test_merging_covers_each_needed_block_once_and_never_costs_more(case, overhead, noise, seed):
    problem = case.problem()
    work, before = Work.of(problem), products.planner("cubes", problem, 40).boxes
    if not len(before):
        return
    random = np.random.default_rng(seed)

    def cost(box):
        true = overhead + boxes.volumes(box)
        return None if random.random() < 0.05 else (true * (1 - noise), true * (1 + noise))

    after = products.merged(before, cost)
    counts = coverage(work, after)
    assert (counts[products.needed(work)] == 1).all()
    assert counts.max() <= 1
    assert (overhead + boxes.volumes(after)).sum() <= (
        overhead + boxes.volumes(before)
    ).sum() + 1e-6


def test_the_fixed_mask_splits_into_its_columns_and_windows():
    found = split(Fixed(**{"local": 4, "global": 1}), 512)
    assert sorted((found[:, 1] - found[:, 0])[:, 1:3].tolist()) == [[4, 3]] * 8 + [[32, 1]] * 8


def test_the_dearer_a_launch_the_fewer_boxes_remain():
    before = split()
    counts = [
        len(products.merged(before, lambda box, o=overhead: (o + boxes.volumes(box),) * 2))
        for overhead in (0, 2, 1000)
    ]
    assert len(before) == counts[0] > counts[1] >= counts[2] == 1


def test_a_gain_within_the_noise_or_the_margin_merges_nothing():
    two = np.array([[[0, 0, 0, 0], [1, 1, 1, 1]], [[0, 0, 2, 0], [1, 1, 3, 1]]])

    def count(union, margin):
        return len(
            products.merged(two, lambda b: union if b[1, 2] - b[0, 2] > 1 else (9, 11), margin)
        )

    assert [count((16, 17), 0), count((15, 18), 0), count((16, 17), 0.1)] == [1, 2, 2]


def test_noise_within_the_intervals_does_not_change_which_unions_are_tried():
    before, tried = split(), []
    for seed in range(3):
        random, asked = np.random.default_rng(seed), []

        def cost(box, random=random, asked=asked):
            asked.append(box.tolist())
            middle = (50 + boxes.volumes(box)) * random.uniform(0.97, 1.03)
            return 0.97 * middle, 1.03 * middle

        tried.append((products.merged(before, cost, 0.1).tolist(), asked))
    assert tried[0] == tried[1] == tried[2]


def test_unions_that_cannot_win_are_not_measured():
    before = boxes.split(Work((1, 1, 1), 1, np.eye(243, dtype=bool)[None]), (1, 1, 1), 999)
    asked = []
    after = products.merged(before, lambda box: (asked.append(box) or boxes.volumes(box),) * 2)
    assert len(after) == 243
    assert max(map(boxes.volumes, asked)) < 243**2 / 9
