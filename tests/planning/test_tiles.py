import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from orchestrator.masks.fixed import Fixed
from orchestrator.masks.stride import Stride
from orchestrator.planning.planners import Tiles
from orchestrator.planning.tiles import cover


@given(
    st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.integers(1, 9), st.integers(1, 9)
)
@example(1100, 7, 0.6, 3, 2)  # More rows than one neighbourhood.
@example(5, 5, 0.0, 2, 2)
def test_each_kept_block_is_covered_once_in_its_slot(height, width, density, rows, columns):
    grid = np.random.default_rng(height).random((height, width)) < density
    tables = cover(grid, rows, columns)
    tile, i, j = np.nonzero(tables["slots"] >= 0)
    slots = tables["slots"][tile, i, j]
    places = np.stack([tables["rows"][tile, i], tables["cols"][tile, j]], axis=1)
    assert sorted(slots) == list(range(grid.sum()))
    assert places[np.argsort(slots)].tolist() == np.argwhere(grid).tolist()

    # What the kernels rely on.
    assert (j < tables["widths"][tile]).all()
    assert (tables["widths"] > 0).all() == grid.any()
    assert 0 <= tables["rows"].min() <= tables["rows"].max() < height
    assert 0 <= tables["cols"].min() <= tables["cols"].max() < width
    assert all(t.dtype == np.int32 and t.flags.c_contiguous for t in tables.values())
    if rows == 1:
        assert tables["widths"].sum() == grid.sum()


@pytest.mark.parametrize(
    "pattern",
    [Stride(**{"local": 4, "global": 1, "stride": 4}), Fixed(**{"local": 4, "global": 1})],
)
def test_rows_that_share_columns_are_gathered(pattern):
    assert Tiles().plan(pattern.mask((4096, 4096), (16, 16)), (4, 16)).stats["tile_fill"] > 0.8
