import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.compound import Intersection
from orchestrator.masks.patterns import Fixed, Stride, Window
from orchestrator.masks.token_patterns import Causal, Neighbourhood
from orchestrator.planning import balance, similarity
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import Tiler, Work
from tests import products, support


@settings(max_examples=150)
@given(products.cases, st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_the_tables_cover_each_needed_block_once(case, height, width, dense):
    work = Work.of(case.problem())
    needed = products.needed(work)
    planned = work.dense() if dense else work
    tiling = Tiler(planned).tiling(height, width)
    tables = tiling.tables()
    covered, places = np.zeros(work.shape, dtype=int), {}
    for tile, i, j in np.argwhere(tables["slots"] >= 0):
        layout = tables["layouts"][tile] if "layouts" in tables else 0
        place = layout, tables["rows"][tile, i], tables["cols"][tile, j]
        ks = np.arange(work.depth)
        if "ks" in tables:
            ks = tables["ks"][tables["starts"][tile] :][: tables["depths"][tile]]
        np.add.at(covered[place], ks, 1)
        places[tables["slots"][tile, i, j]] = list(place)
        assert j < tables["widths"][tile]
    assert (covered[needed] == 1).all()
    assert covered.max() <= 1
    assert [places[slot] for slot in range(len(places))] == np.argwhere(planned.output).tolist()
    assert work.needed == needed.sum() <= tiling.computed
    if (height, width, dense) == (1, 1, False):
        assert tiling.computed == work.needed
    assert all(t.dtype == np.int32 and t.flags.c_contiguous for t in tables.values())
    assert all((tables[name] >= 0).all() for name in ("rows", "cols"))


def shuffled(grid, seed):
    random = np.random.default_rng(seed)
    return grid[np.ix_(random.permutation(len(grid)), random.permutation(len(grid)))]


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize(
    "pattern",
    [
        Stride(**{"local": 4, "global": 1, "stride": 4}),
        Fixed(**{"local": 4, "global": 1}),
        Window(local=17),
    ],
    ids=["stride", "fixed", "window"],
)
def test_tiles_of_64_by_64_are_well_filled_however_the_mask_is_ordered(pattern, seed):
    grid = pattern.mask((4096, 4096), (16, 16)).blocks[0]
    grid = grid if seed is None else shuffled(grid, seed)
    tiling = Tiler(Work((16, 16, 64), 1, grid[None])).tiling(4, 4)
    assert grid.sum() / (len(tiling) * 16) >= 0.85


def test_small_blocks_of_an_image_are_tiled_in_squares():
    grid = Neighbourhood(grid=[32, 32], window=[7, 7]).mask((1024, 1024), (1, 1)).blocks
    _, _, columns = Tiler(Work((1, 1, 64), 1, grid)).groups(0, 64)
    assert columns.mean() < 14 * 14  # Two lines of the image have 8 x 32.


def test_rows_and_columns_are_gathered_by_their_operands_masks():
    lines = np.arange(24)
    weight, input_ = ((lines[:, None] % n == lines % n)[None] for n in (3, 2))
    work = Work((16, 16, 16), 24, np.ones((1, 24, 24), dtype=bool), weight, input_)
    assert Tiler(work).tiling(4, 4).computed == work.needed == 24**3 / 6


def test_a_chain_in_sections_still_has_every_row(monkeypatch):
    monkeypatch.setattr(similarity, "_SECTION", (7, 7))
    bits = similarity.packed(np.random.default_rng(0).random((50, 5)) < 0.5)
    assert sorted(similarity.chain(bits)) == list(range(50))


@given(st.lists(st.integers(0, 1000), max_size=200), st.integers(1, 8))
def test_threads_get_even_shares(costs, units):
    costs = np.array(costs, dtype=float)
    order = balance.for_shares(costs, units)
    assert sorted(order) == sorted(balance.for_queue(costs)) == list(range(len(costs)))
    length = max(1, -(-len(costs) // units))
    loads = np.bincount(np.arange(len(costs)) // length, costs[order], minlength=1)
    assert loads.max() <= 1.02 * costs.sum() / units + 2 * costs.max(initial=0)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=200), st.integers(1, 8))
def test_lists_have_each_job_once_and_end_together(costs, units):
    costs = np.array(costs, dtype=float)
    lists = balance.for_lists(costs, units)
    assert sorted(lists[lists >= 0]) == list(range(len(costs)))
    assert (lists[0] >= 0).all()
    assert (np.diff((lists >= 0).astype(int), axis=0) <= 0).all()
    assert np.where(lists < 0, 0, costs[lists]).sum(0).max() <= costs.sum() / units + costs.max()


def test_a_queue_starts_with_the_heavy_and_keeps_the_rest_in_order():
    assert balance.for_queue(np.array([10, 1, 11, 9, 60, 12, 10])).tolist() == [4, 0, 2, 3, 5, 6, 1]


def test_a_band_at_65536_tokens_is_planned_without_an_array_of_all_elements():
    tracemalloc.start()
    try:
        band = Intersection(a=Window(local=16), b=Causal(offset=0))
        problem = support.problem(m=65536, pattern=band)
        plan = Tvm().generate(problem, support.cpu(), Tiles(), {}).plan
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (plan.tables["slots"] >= 0).sum() == 16 * 4096 - 120
    assert peak < 65536**2 / 8  # Not even with one bit for each.
