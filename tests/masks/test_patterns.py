import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.masks.base import Mask
from orchestrator.masks.dense import Dense
from orchestrator.masks.fixed import Fixed
from orchestrator.masks.random import Random
from orchestrator.masks.stride import Stride
from orchestrator.masks.window import Window

sides = st.tuples(st.integers(1, 70), st.integers(1, 70))
blocks = st.tuples(st.integers(1, 20), st.integers(1, 20))


def drawn(pattern, side=6):
    grid = pattern.mask((side, side), (1, 1)).blocks[0]
    return " ".join("".join(".#"[int(kept)] for kept in row) for row in grid)


def test_the_patterns_by_sight():
    stride = Stride(**{"local": 2, "global": 1, "stride": 4})
    assert drawn(stride) == "##..#. ###..# ####.. #.###. #..### ##..##"
    assert drawn(Fixed(**{"local": 3, "global": 1})) == "###..# ###..# ###..# ..#### ..#### ..####"
    assert drawn(Window(local=2), 4) == "##.. ###. .### ..##"
    assert drawn(Window(local=0), 2) == ".. .."
    assert drawn(Dense(), 2) == "## ##"


@pytest.mark.parametrize(
    ("pattern", "density"),
    [
        (Stride(**{"local": 4, "global": 1, "stride": 4}), 0.276),
        (Fixed(**{"local": 4, "global": 1}), 0.262),
        (Window(local=17), 0.125),
    ],
)
def test_densities_at_4096_tokens(pattern, density):
    assert round(pattern.mask((4096, 4096), (16, 16)).density, 3) == density


@given(sides, blocks, st.floats(0, 1), st.floats(0, 1), st.integers(0, 9))
def test_random_masks_have_their_sparsity_and_nest(shape, block, a, b, seed):
    dense, sparse = (Random(sparsity=s, seed=seed).mask(shape, block) for s in sorted((a, b)))
    assert abs(sparse.block_density - (1 - max(a, b))) <= 0.501 / sparse.blocks.size
    assert not (sparse.blocks & ~dense.blocks).any()


def test_a_seed_names_one_mask_for_good():
    assert drawn(Random(sparsity=0.5, seed=0), 4) == ".### ..#. #..# .#.#"
    assert drawn(Random(sparsity=0.5, seed=1), 4) != drawn(Random(sparsity=0.5, seed=0), 4)


@given(sides, blocks, st.floats(0, 1))
def test_density_counts_elements_inside_the_matrix(shape, block, sparsity):
    mask = Random(sparsity=sparsity, seed=0).mask(shape, block)
    elements = np.kron(mask.blocks[0], np.ones(block))[: shape[0], : shape[1]]
    assert mask.density == pytest.approx(elements.mean())


def test_a_mask_may_differ_by_head_and_be_exact_by_element():
    layout = np.array([[[True, False]], [[True, True]]])
    whole = Mask((2, 4), (2, 2), layout)
    exact = Mask((2, 4), (2, 2), layout, elements=np.tile(np.tri(2, dtype=bool), (3, 1, 1)))
    assert (whole.density, exact.block_density, exact.density) == (0.75, 0.75, 9 / 16)
    assert whole.key != exact.key
