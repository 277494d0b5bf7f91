"""Sweeps of weights that are sparse by element, of graphs, and of a checkpoint's layers."""

import numpy as np
import pytest
import scipy.sparse
import torch
from safetensors.numpy import save_file

import orchestrator
from orchestrator.report.curves import axes_of, break_evens
from orchestrator.tracking.closing import SweepSummary, closing_record
from tests import rows
from tests.e2e.project import QUICK, Project

RANDOM = np.random.default_rng(0)


@pytest.fixture
def sweep(tmp_path):
    folder = Project(tmp_path, lean=True).folder

    def sweep(*overrides, **keys):
        keys = {"op": "spmm", "heads": 1, "device": "cpu", "measure.threads": 1} | keys
        return orchestrator.sweep(**keys, overrides=[*QUICK[:3], *overrides], workdir=folder)

    return sweep


def test_the_default_skips_single_elements_and_says_so(sweep, tmp_path):
    kept = RANDOM.random((512, 512)) < 0.02
    (row,) = sweep(mask=kept).to_dict("records")
    assert (row["plan_used"], row["sparse_baseline"]) == ("csr", False)
    assert row["skipped_work"] == row["sparsity"] > 0.97 > 0.1 > row["block_sparsity"]
    w, i = (RANDOM.standard_normal((1, rows, 512), np.float32) for rows in (512, 64))
    found = orchestrator.load(row["run_id"], tmp_path).prepare(w)(i)
    np.testing.assert_allclose(found, (w * kept) @ i.mT, atol=1e-4)


def test_the_dense_library_is_chosen_once_for_a_shape(sweep, tmp_path):
    keys = {"mask": "random", "backend": "numpy", "plan": "dense", "seq_len": 48}
    first = sweep(**keys, **{"mask.sparsity": [0.25, 0.5]})
    (choice,) = tmp_path.glob("kernelsweep-cache/*/costs/*/*")
    written = choice.stat().st_mtime_ns
    later = sweep("measure.seed=3", **keys | {"block": 8, "cache": "refresh"})
    assert {*first["baseline_name"], *later["baseline_name"]} in (
        {"numpy matmul"},
        {"torch matmul"},
    )
    assert [p.stat().st_mtime_ns for p in tmp_path.glob("kernelsweep-cache/*/costs/*/*")] == [
        written
    ]


def weighted_in_scipy(matrix):
    indices, offsets, shape = matrix.indices, matrix.indptr, matrix.shape
    return lambda w, i: scipy.sparse.csr_array((w[0], indices, offsets), shape) @ i[0].T


def test_a_graph_too_large_for_the_dense_library_is_held_against_a_sparse_one(sweep, tmp_path):
    nodes = 150_000
    graph = scipy.sparse.random_array((nodes, nodes), density=0.2 / nodes, rng=0, format="csr")
    frame = sweep(mask=graph, head_dim=3, backend=["tvm", weighted_in_scipy(graph), "template"])
    assert frame["status"].tolist() == ["ok", "ok", "unsupported"]
    assert "stored by entry" in frame["error"][2]
    assert set(frame["baseline_name"][:2]) in ({"mkl csr"}, {"torch csr"}, {"scipy csr"})
    assert frame["sparse_baseline"][0]
    assert f"the speedup is over {frame['baseline_name'][0]}" in frame["note"][0]
    x = RANDOM.standard_normal((1, 3, nodes), np.float32)
    found = orchestrator.load(frame["run_id"][0], tmp_path)(graph.data[None].astype("f"), x)
    np.testing.assert_allclose(found[0], graph @ x[0].T, atol=1e-5)


def test_an_output_by_entry_comes_in_the_order_of_compressed_rows(sweep, tmp_path):
    kept = torch.rand(40, 50) < 0.1
    frame = sweep(op="sddmm", mask=kept.float().to_sparse(), plan="csr", head_dim=8)
    kernel, w, i = (
        orchestrator.load(frame["run_id"][0], tmp_path),
        torch.randn(1, 40, 8),
        torch.randn(1, 50, 8),
    )
    torch.testing.assert_close((out := kernel(w, i)).ravel(), (w @ i.mT)[0][kept])
    torch.testing.assert_close(kernel.to_dense(out), w @ i.mT * kept)
    assert np.array_equal(kernel.blocks[:, 1:], kept.nonzero())


def test_tuned_takes_a_weight_as_values_or_whole(tmp_path):
    graph = scipy.sparse.random_array((60, 40), density=0.1, rng=0, format="csr", dtype="f")
    folder, x = Project(tmp_path, lean=True).folder, RANDOM.standard_normal((5, 40), np.float32)
    product = orchestrator.tuned(
        "spmm", graph, tuning="none", plan="csr", overrides=QUICK[:3], workdir=folder
    )
    for weight in (graph.data, graph.toarray()):
        np.testing.assert_allclose(product(weight, x), graph @ x.T, atol=1e-5)


def test_a_checkpoints_layers_are_an_axis(sweep, tmp_path):
    shapes = {
        "h.10.fc.weight": (24, 16),
        "h.9.fc.weight": (16, 40),
        "h.9.fc.bias": (16,),
        "e": (9, 9),
    }
    layers = {name: np.float32(RANDOM.random(shape) < 0.2) for name, shape in shapes.items()}
    save_file(layers, path := tmp_path / "model.safetensors")
    keys = {"op": "linear", "mask": "file", "mask.path": path}
    frame = sweep("mask.array=glob(*.fc.*)", **keys)
    assert frame[["mask.array", "op.m", "op.k", "status"]].values.tolist() == [
        ["h.9.fc.weight", 16, 40, "ok"],
        ["h.10.fc.weight", 24, 16, "ok"],
    ]
    with pytest.raises(ValueError, match=r"matches none of its matrices: e, h\.9\.fc\.weight"):
        sweep("mask.array=glob(*.mlp.*)", **keys)
    with pytest.raises(ValueError, match=r"needs one mask\.path"):
        sweep("mask.array=glob(*)", **keys | {"mask.path": [path, path]})


def test_a_speedup_over_a_sparse_library_stays_out_of_the_summaries():
    def figures(point):
        if point["mask.sparsity"] < 0.9:
            return rows.timed(3.0) | {"baseline_name": "torch matmul"}
        return rows.timed(90.0) | {"baseline_name": "mkl csr", "sparse_baseline": True}

    found = rows.grid({"mask.sparsity": [0.5, 0.8, 0.99, 0.999]}, figures)
    assert [str(one) for one in break_evens(found, axes_of(found))] == ["at most 50.0%"]
    record = closing_record(SweepSummary("s", [], {}, 0, None), found, None, {}, {}, print)
    assert record.metrics["speedup_geomean"] == [(0, pytest.approx(3))]


def test_a_curve_stays_whole_where_the_faster_dense_library_changes():
    def figures(point):
        return rows.timed(3.0) | {
            "baseline_name": f"{['numpy', 'torch'][point['seq_len'] > 64]} matmul"
        }

    assert axes_of(rows.grid({"seq_len": [64, 128, 256]}, figures)) == ["seq_len"]
