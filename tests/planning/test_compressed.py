"""The plans of compressed rows and of bitmaps, and the search for finer blocks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.masks.build import from_stack
from orchestrator.masks.entries import by_entry
from orchestrator.planning import bitmaps, csr
from orchestrator.planning.finer import finer_block
from tests.products import Drawn, Graph

graphs = st.builds(
    Graph,
    edges=st.sampled_from([0, 1, 50, 5000]),
    nodes=st.tuples(st.integers(1, 700), st.integers(1, 3000)),
    seed=st.integers(0, 99),
).map(lambda graph: graph.stored_entries(None))


def rows_of_entries(mask, rows, numbers):
    """The mask's row that each of these rows or pieces is added to."""
    owners = np.r_[np.arange(mask.shape[0]), np.repeat(rows.sums[:, 0], rows.sums[:, 2])]
    return owners[numbers]


@given(graphs, st.integers(1, 200))
def test_a_gpus_jobs_have_each_entry_once_and_none_is_long(mask, longest):
    rows = csr.cut_rows(mask, longest)
    jobs, found = csr.by_length(rows, 8), np.full(len(mask.columns), -1)
    assert sorted(jobs[:, 2]) == list(range(mask.shape[0] + rows.pieces))
    assert (jobs[:, 1] - jobs[:, 0]).sum() == len(found)
    assert (jobs[:, 1] - jobs[:, 0]).max() <= max(longest, np.sqrt(mask.shape[1]))
    for (start, end, *_), row in zip(jobs, rows_of_entries(mask, rows, jobs[:, 2]), strict=True):
        found[start:end] = row
    assert np.array_equal(found, mask.entry_rows())


@given(graphs, st.integers(20, 2000), st.integers(1, 4000), st.integers(1, 9))
def test_a_cpus_segments_have_each_entry_once_and_its_threads_equal_shares(
    mask, longest, slab, threads
):
    rows = csr.cut_rows(mask, longest)
    tables, order = csr.in_segments(mask, rows, slab, threads)
    jobs, shares, count = tables["jobs"], tables["shares"], len(mask.columns)
    order, found = np.arange(count) if order is None else order, np.full(count, -1)
    assert np.array_equal(np.r_[0, jobs[:, 1].cumsum()], np.r_[jobs[:, 0], len(rows.starts)])
    assert (shares[0], shares[-1], len(shares)) == (0, len(jobs), threads + 1)
    costs = np.zeros(len(jobs))
    for job, (top, height, first, last) in enumerate(jobs):
        assert 0 < height <= csr.JOB_ROWS
        assert top >= mask.shape[0] or top + height <= mask.shape[0]
        costs[job] = 6 * height
        for row, start, end in tables["segments"][first:last]:
            assert 0 <= row < height
            assert len(set(mask.columns[order[start:end]] // slab)) == 1
            assert (found[order[start:end]] == -1).all()
            found[order[start:end]] = rows_of_entries(mask, rows, top + row)
            costs[job] += end - start
    assert np.array_equal(found, mask.entry_rows())
    heaviest = max(own.sum() for own in np.split(costs, shares[1:-1]))
    assert heaviest <= costs.sum() / threads + (rows.ends - rows.starts).max() + 7


@given(
    st.tuples(st.integers(1, 150), st.integers(1, 200)),
    st.sampled_from([16, 32, 64]),
    st.sampled_from([0.02, 0.5, 1]),
)
def test_bitmaps_hold_just_the_mask(shape, group_rows, share):
    source = Drawn(blocks=0.7, elements=share, per_head=True)
    kept = source.array(shape, (12, 20), 2)
    mask = from_stack(kept[None], (12, 20), np.asarray)
    tables = bitmaps.plan_bitmaps(mask, group_rows)
    step, lane, word, bit = np.nonzero(tables["bitmaps"][..., None] >> np.arange(32) & 1)
    y, x = bitmaps.element_of(lane, bit)
    layout, group, own = np.unravel_index(step, (2, -(-shape[0] // group_rows), -(-shape[1] // 64)))
    found = np.column_stack([layout, group * group_rows + word * 16 + y, own * 64 + x])
    assert sorted(found.tolist()) == np.argwhere(mask.dense()).tolist()
    counts = np.bincount(step, minlength=len(tables["bitmaps"]))
    assert np.array_equal(np.diff(tables["offsets"]), -(-counts // 8))
    assert len(by_entry(mask).columns) == len(found)


@pytest.mark.parametrize(("whole", "span"), [(False, 8), (True, 4)])
def test_a_whole_fragment_is_counted_in_halves(whole, span):
    kept = np.zeros((1, 1, 64, 256), bool)
    kept[..., : 15 + whole, :64] = True
    mask = from_stack(kept, (16, 16), np.asarray)
    assert bitmaps.span_for(mask, bitmaps.plan_bitmaps(mask, 32)["bitmaps"]) == span


@pytest.mark.parametrize(
    ("pruned_in", "found"),
    [((4, 4), (4, 4)), ((8, 1), (8, 1)), ((1, 4), (1, 4)), ((1, 1), None), ((16, 16), None)],
)
def test_the_blocks_that_a_weight_was_pruned_in_are_found(pruned_in, found):
    kept = Drawn(blocks=0.2).array((250, 700), pruned_in, 1)
    assert finer_block(from_stack(kept[None], (16, 16), np.asarray)) == found
