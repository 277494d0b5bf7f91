import dataclasses

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from orchestrator.planning.bands import can_band, plan_bands
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.planning.tiles import Tiler
from tests import products

CASES = st.builds(
    products.Case,
    size=st.tuples(st.integers(1, 300), st.just(20), st.integers(1, 300)),
    block=st.sampled_from([(1, 1, 1), (5, 3, 7), (16, 16, 16), (48, 16, 24), (160, 16, 128)]),
    w=products.masks,
)
PLANNERS = st.sampled_from([Tiles(), Dense(), Tiles(rows=96)])


def planned(case, planner, *shape):
    problem = case.problem()
    assume(can_band(problem, planner, work := planner.work(problem)))
    return problem, plan_bands(problem, planner, Tiler(work), *shape)


def assert_covers(case, problem, bands, pieces):
    """Each row is in one group, each kept element in one piece, and no piece is for nothing."""
    (m, _, k), kept = case.size, case.arrays()[0][: problem.layouts]
    for layout in range(problem.layouts):
        lines = bands.lines[bands.layouts == layout]
        assert sorted(lines[lines >= 0]) == list(range(m))
    met = np.zeros(kept.shape, dtype=int)
    for group, band, front in pieces:
        lines = bands.lines[group].reshape(-1, bands.band)[band]
        assert front < k
        assert (lines >= 0).any()
        met[bands.layouts[group], lines[lines >= 0], front : front + bands.grain] += 1
    assert met.max() == 1
    assert met[kept].all()
    if not bands.mask_to_apply(problem):
        assert kept[met > 0].all()


@given(CASES, PLANNERS, st.integers(1, 9))
def test_a_cpus_pieces_cover_the_mask(case, planner, rows):
    problem, bands = planned(case, planner, rows, rows, case.problem().block["k"])
    pieces = bands.in_order()
    assert_covers(case, problem, bands, pieces)
    assert (pieces[:, 0] == np.repeat(np.arange(len(bands.counts)), bands.counts)).all()
    assert 0 <= bands.plan(problem, planner, 16, {}, 0).stats["padding"] <= 1


@given(CASES, PLANNERS, *map(st.sampled_from, ([64, 256], [16, 32, 64], [16, 32, 64])))
def test_the_bits_of_a_gpus_steps_name_its_pieces_in_order(case, planner, rows, band, grain):
    problem, finest = planned(case, planner, rows, 16, 16)
    bands = finest.coarser(band, grain)
    assert np.array_equal(bands.kept, planned(case, planner, rows, band, grain)[1].kept)
    pieces, steps = bands.in_steps()
    assert_covers(case, problem, bands, pieces)
    named, groups = [], np.repeat(np.arange(len(bands.steps)), bands.steps)
    assert len(steps) == len(groups) + 8
    for group, (*fronts, low, high, first, count) in zip(groups, steps.tolist(), strict=False):
        assert first == len(named)
        for bit in range(64):
            if (low, high)[bit // 32] >> bit % 32 & 1:
                which, slot = divmod(bit, 64 // grain)
                own = fronts[slot * grain // 16 :][: grain // 16]
                assert own == list(range(own[0], own[0] + grain, 16))
                named.append([group, which, own[0]])
        assert first + count == len(named)
    assert named == pieces.tolist()


def test_a_tall_tile_of_random_blocks_has_no_padding():
    case = dataclasses.replace(products.CASES["weight, 16"], size=(512, 16, 512))
    problem = case.problem()
    bands = plan_bands(problem, Tiles(), Tiler(Tiles().work(problem)), 256, 16, 16)
    assert bands.plan(problem, Tiles(), 128, {}, 0).stats["padding"] == 0
