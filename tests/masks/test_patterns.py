import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.masks.mask import Stack
from orchestrator.masks.patterns import (
    BigBird,
    Dense,
    Fixed,
    Longformer,
    Random,
    Stride,
    Window,
)
from orchestrator.masks.token_patterns import Causal, Document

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


def test_the_long_document_patterns_by_sight():
    longformer = Longformer(**{"local": 2, "global": 1, "dilation": 2})
    assert drawn(longformer) == "###### ##.#.. #.#.#. ##.#.# #.#.#. #..#.#"
    assert drawn(Causal(offset=0), 3) == "#.. ##. ###"
    assert drawn(Causal(offset=-1), 3) == "... #.. ##."
    documents = {"lengths": [2, 1], "count": 1, "seed": 0}
    assert drawn(Document(**documents, causal=False), 5) == "##... ##... ..#.. ...## ...##"
    assert drawn(Document(**documents, causal=True), 4) == "#... ##.. ..#. ...#"


def test_bigbird_adds_its_random_blocks_to_each_row():
    fixed = {"local": 2, "global": 1}
    mask = BigBird(**fixed, random=3, seed=0, per_head=True).mask((30, 30), (1, 1), Stack(heads=2))
    rest = Longformer(**fixed, dilation=1).mask((30, 30), (1, 1)).blocks
    assert (mask.blocks >= rest).all()
    assert (mask.blocks & ~rest).sum(axis=2).tolist() == [[0] + [3] * 29] * 2
    assert (mask.blocks[0] != mask.blocks[1]).any()


@given(st.integers(1, 60), st.integers(1, 80), blocks)
def test_documents_of_random_lengths_fill_the_sequence(tokens, count, block):
    source = Document(lengths=None, count=count, seed=1, causal=False)
    (kept,) = source.mask((tokens, tokens), block).dense()
    assert (kept == kept.T).all()
    assert len(np.unique(kept, axis=0)) == min(count, tokens)


@given(sides, blocks, st.integers(-80, 80))
def test_causal_is_exact(shape, block, offset):
    mask = Causal(offset=offset).mask(shape, block)
    assert (mask.dense()[0] == np.tri(*shape, offset, dtype=bool)).all()
