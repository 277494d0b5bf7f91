"""Weights, additive masks, and what could be either."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.util.errors import UsageError
from tests.masks.saving import npy, saved

ROW, COLUMN = np.ogrid[:12, :12]
KEEP = COLUMN <= ROW
NOISE = np.random.default_rng(0).standard_normal(KEEP.shape)
LOWEST = np.finfo("float32").min
BLOCK = 4, 4
WRITERS = {
    "float32": lambda a: npy(a.astype("float32")),
    "bfloat16": lambda a: safetensors.numpy.save({"mask": a.astype(ml_dtypes.bfloat16)}),
    "sparse": lambda a: saved(scipy.sparse.save_npz, scipy.sparse.csr_array(a)),
    "table": lambda a: saved(np.savetxt, a, delimiter=","),
}


@settings(max_examples=20)
@given(st.sampled_from([-np.inf, -100, -9984, -1e9, -3e38]), st.integers(0, 99), st.booleans())
@pytest.mark.parametrize("form", WRITERS)
def test_a_plainly_additive_mask_needs_no_key_and_ignores_invert(file_of, form, low, seed, invert):
    keep = np.random.default_rng(seed).random((5, 7)) < seed % 10 / 12
    file = file_of(WRITERS[form](np.where(keep, 0.0, low)), invert=invert)
    assert (file.mask(keep.shape, BLOCK).dense() == keep).all()
    assert file.remark(BLOCK) is None


@pytest.mark.parametrize(
    "array",
    [
        np.where(KEEP, 0, -128).astype("int8"),
        np.where(KEEP, 0, -65504).astype("float16"),
        np.where(KEEP, 0, np.where(COLUMN > 8, -np.inf, LOWEST)),  # The sum of two masks.
        np.where(KEEP, 0, np.where(COLUMN > 8, -np.inf, -100)),
        np.where(KEEP, 1, -np.inf),
    ],
)
def test_other_ways_to_drop_without_a_bias(file_of, array):
    file = file_of(npy(array))
    assert (file.mask(KEEP.shape, BLOCK).dense() == KEEP).all()
    assert file.remark(BLOCK) is None


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("form", ["float32", "sparse"])
@pytest.mark.parametrize(
    "array",
    [
        np.where(KEEP, (COLUMN - ROW) / 16, -np.inf),
        np.where(KEEP, 1 - 3.0 ** ((ROW - COLUMN) * 0.6) * 9, -np.inf),  # Down to -12,000.
        np.where(KEEP, np.where(ROW == 7, -150, NOISE), -np.inf),
        np.where(KEEP, NOISE, np.where(COLUMN > 8, -np.inf, LOWEST)),
    ],
)
def test_of_a_bias_the_pattern_is_taken_with_a_word(file_of, form, array, invert):
    file = file_of(WRITERS[form](array), invert=invert)
    assert (file.mask(KEEP.shape, BLOCK).dense() == KEEP).all()
    assert "holds a bias" in file.remark(BLOCK)


@pytest.mark.parametrize(
    ("array", "if_added"),
    [
        (np.where(KEEP, 0, -30), KEEP),
        (np.where(KEEP, 0, -1e4) + np.where(COLUMN < 8, 0, -1e4), KEEP & (COLUMN < 8)),
        (np.where(KEEP, NOISE, -1e9), KEEP),
        (NOISE + np.where(KEEP, 0, -100), KEEP),
        (np.where(KEEP, (COLUMN - ROW) / 16, LOWEST), KEEP),
        (-abs(ROW - COLUMN) / 16, True),
    ],
)
def test_what_could_be_either_names_the_key_that_settles_it(read, array, if_added):
    with pytest.raises(UsageError, match=r"weights or an additive mask.*additive=true.*=false"):
        read(npy(array))
    assert (read(npy(array), additive=True) == if_added).all()
    assert (read(npy(array), additive=False) == (array != 0)).all()


def test_invert_settles_it_where_only_large_values_drop(read):
    for array in (np.where(KEEP, 0, -30), np.where(KEEP, 0, -1e4 * (1 + COLUMN % 2))):
        assert (read(npy(array), invert=True) == KEEP).all()


@pytest.mark.parametrize(
    "weights", [NOISE, NOISE * 1e6, (NOISE * 50).clip(-128, 127).astype("int8"), -KEEP.astype(int)]
)
def test_weights_keep_what_is_not_zero(read, weights):
    pruned = weights * KEEP
    assert (read(npy(pruned)) == (pruned != 0)).all()
    assert (read(npy(pruned), invert=True) == (pruned == 0)).all()


def test_a_sparse_matrix_of_negative_weights_is_not_in_doubt(read):
    assert (read(WRITERS["sparse"](-abs(NOISE) * KEEP * 50)) == KEEP).all()


def test_zeros_keep_nothing_unless_they_are_known_to_be_added(file_of, read):
    zeros = np.zeros((4, 4), "float32")
    assert not read(npy(zeros)).any()
    assert "additive=true" in file_of(npy(zeros)).remark(BLOCK)
    assert read(npy(zeros), additive=True).all()
    assert read(npy(np.stack([zeros, np.where(np.tri(4), 0, -100)])), index=0).all()
    with pytest.raises(UsageError, match="holds bool: where true means dropped, set invert=true"):
        read(npy(KEEP), additive=True)
