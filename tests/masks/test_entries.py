"""Masks as compressed rows, and when a problem stores its matrix by entry."""

import io
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from orchestrator.masks.entries import EntryMask, by_entry
from orchestrator.masks.file import File
from orchestrator.masks.mask import Stack
from orchestrator.masks.patterns import NOfM, Random
from orchestrator.masks.readers.detect import matrices_of_checkpoint
from orchestrator.ops.masked_matmul import Sddmm, Spmm
from orchestrator.planning.planners import Csr
from orchestrator.report.mask_picture import mask_png
from orchestrator.util.errors import UsageError
from tests import products, support

shapes = st.tuples(st.integers(1, 70), st.integers(1, 70))


@given(products.masks.filter(bool), shapes, st.sampled_from([(1, 1), (5, 3), (16, 16)]))
def test_entries_are_the_kept_elements_in_order(source, shape, block):
    mask = source.mask(shape, block, Stack(1, 3))
    entries, (rows, columns) = by_entry(mask), np.nonzero(mask.dense().reshape(-1, shape[1]))
    assert (entries.entry_rows().tolist(), entries.columns.tolist()) == (
        rows.tolist(),
        columns.tolist(),
    )
    assert (entries.density, entries.dense().sum()) == (pytest.approx(mask.density), len(rows))
    shuffled = np.random.default_rng(0).permutation(2 * len(rows)) // 2
    again = EntryMask.of_entries(entries.shape, rows[shuffled], columns[shuffled])
    assert pickle.loads(pickle.dumps(again)).key == again.key == entries.key
    if mask.layouts == 1:
        assert entries.in_blocks(block).key == mask.key
        assert entries.touched_blocks(block) == mask.blocks.sum()
    if len(rows):
        assert EntryMask.of_entries(entries.shape, rows[1:], columns[1:]).key != entries.key


@given(shapes, st.sampled_from([(2, 4), (1, 3), (0, 2), (8, 8)]))
def test_n_of_m_keeps_so_many_of_each_group_whatever_the_block(shape, ratio):
    n, m = ratio
    source = NOfM(n=n, m=m, seed=1)
    kept = source.mask(shape, (16, 16)).dense()[0]
    assert (kept[:, : shape[1] // m * m].reshape(shape[0], shape[1] // m, m).sum(axis=2) == n).all()
    assert np.array_equal(source.mask(shape, (1, 5)).dense()[0], kept)


def test_more_than_m_is_refused():
    with pytest.raises(ValueError, match="n=5 should be at most m=4"):
        NOfM(n=5, m=4, seed=0)


@pytest.fixture
def problem_of(file_of):
    def problem_of(matrix, op=Spmm, prefers_blocks=False, **keys):
        scipy.sparse.save_npz(content := io.BytesIO(), scipy.sparse.csr_array(matrix))
        source = file_of(content.getvalue())
        made = op(**{"batch": 1, "heads": 1, "m": 1, "n": 2, "k": 2} | keys)
        made = made.model_copy(update=made.fitted({"mask": source}))
        return (made.preferring_blocks() if prefers_blocks else made).problem(source, "float32")

    return problem_of


def graph(nodes):
    return scipy.sparse.random_array((nodes, nodes), density=3 / nodes, rng=0)


def test_only_a_large_matrix_whose_blocks_are_nearly_empty_is_stored_by_entry(problem_of):
    assert problem_of(graph(9000)).by_entry
    assert not problem_of(graph(8000)).by_entry
    assert not problem_of(scipy.sparse.kron(graph(600), np.ones((16, 16)))).by_entry
    assert not problem_of(graph(9000), prefers_blocks=True).by_entry
    assert not problem_of(graph(9000), by_entry=False).by_entry
    assert problem_of(graph(50), by_entry=True).operands["W"].shape == (1, 150)
    assert problem_of(graph(200_000), prefers_blocks=True).by_entry
    with pytest.raises(UsageError, match="blocks, and the limit is"):
        problem_of(graph(200_000), by_entry=False)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"by_entry": True}, "the same for every matrix"),
        ({"by_entry": False, "transposed_i": True}, "is false"),
    ],
)
def test_what_cannot_be_stored_by_entry_says_why(keys, words):
    with pytest.raises(UsageError, match=words):
        Spmm(batch=1, heads=2, m=64, n=2, k=64, **keys).problem(
            Random(sparsity=0.5, seed=0, per_head=True), "float32"
        )


@pytest.mark.parametrize("op", [Spmm, Sddmm])
def test_a_graphs_memory_grows_with_its_edges_from_its_file_through_the_check(problem_of, op):
    small = problem_of(graph(50), op, by_entry=True)
    support.runnable(small, support.cpu(), planner=Csr())  # Its imports don't count.
    matrix = graph(300_000)
    tracemalloc.start()
    try:
        problem = problem_of(matrix, op)
        entry = support.runnable(problem, support.cpu(), planner=Csr())
        assert isinstance(support.checked(problem, support.cpu(), entry), float)
        assert mask_png(*problem.masks.values()).startswith(b"\x89PNG")
        assert tracemalloc.get_traced_memory()[1] < 250 * matrix.nnz
    finally:
        tracemalloc.stop()


def test_a_checkpoint_in_shards_is_read_through_its_index(tmp_path):
    layers = {f"h.{n}.weight": np.eye(3, k=n % 3, dtype=np.float16) for n in (10, 2, 1)}
    shards = {"a.safetensors": ["h.10.weight", "h.1.weight"], "b.safetensors": ["h.2.weight"]}
    for file, names in shards.items():
        save_file({name: layers[name] for name in names} | {file: np.ones(3)}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    files = {name: file for file, names in shards.items() for name in names}
    index.write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    assert matrices_of_checkpoint(str(index)) == ["h.1.weight", "h.2.weight", "h.10.weight"]
    for name, weight in layers.items():
        assert np.array_equal(
            File(path=str(index), array=name).mask((3, 3), (2, 2)).dense()[0], weight
        )
    for text in ("{}", "[]", '{"weight_map": {"a": 1}}', "{"):
        index.write_text(text)
        with pytest.raises(UsageError, match="no index of a checkpoint"):
            matrices_of_checkpoint(str(index))
