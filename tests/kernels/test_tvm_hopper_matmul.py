"""The dense product with TMA and clusters."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.common import hopper
from orchestrator.masks.patterns import Absent
from orchestrator.planning.planners import Tiles
from tests import dense, packages, support

HOPPER = support.gpu_model("sm_90")
LAYOUTS = "NN", "NT", "TN", "TT"
SPACE = list(Tvm().space(dense.matmul(64, 64, 64).problem(Absent(), "float16"), HOPPER, Tiles()))
sides = st.integers(8, 600).map(lambda eighths: 8 * eighths)


def candidate(op, device=HOPPER, dtype="float16", **params):
    return Tvm().generate(op.problem(Absent(), dtype), device, Tiles(), params)


@settings(max_examples=40)
@given(sides, sides, sides, st.sampled_from(LAYOUTS), st.integers(1, 40))
def test_the_heuristic_and_the_short_list_stay_in_the_space(m, n, k, layout, batch):
    op = dense.matmul(m, n, k, layout, batch)
    shortlist = Tvm().shortlist(op.problem(Absent(), "float16"), HOPPER, Tiles())
    assert all(candidate(op, **params).params in SPACE for params in ({}, *shortlist))


@pytest.mark.parametrize(
    ("op", "arch", "dtype", "expected"),
    [
        (dense.matmul(201, 256, 128, "NT"), "sm_90", "bfloat16", True),
        (dense.matmul(256, 256, 131, "TN"), "sm_90", "float16", True),
        (dense.matmul(201, 256, 128, "TN"), "sm_90", "float16", False),
        (dense.matmul(256, 252, 128, "NT"), "sm_90", "float16", False),
        (dense.matmul(256, 256, 132, "NN"), "sm_90", "float16", False),
        (dense.matmul(1, 256, 128), "sm_90", "float16", True),
        (dense.matmul(16, 16, 4096), "sm_90", "float16", False),
        (dense.matmul(256, 256, 128), "sm_90", "float32", False),
        (dense.matmul(256, 256, 128), "sm_80", "float16", False),
    ],
)
def test_it_needs_hopper_rows_of_whole_pieces_and_a_full_panel(op, arch, dtype, expected):
    assert ("cluster" in candidate(op, support.gpu_model(arch), dtype).params) == expected


def test_a_stored_winner_of_the_masked_products_kernels_keeps_its_kernel():
    params = {"cta_rows": 256, "cta_cols": 128, "band": 256, "cta_depth": 64}
    assert candidate(dense.matmul(2048, 2048, 2048), **params).params.items() >= params.items()


def test_the_manifest_has_its_tensor_maps_and_its_cluster():
    it = packages.winner("tvm clusters", "sm_90")
    support.assert_runs_wgmma_freely(build := it.package.build)
    assert b".multicast::cluster" in build.files["kernel.ptx"]
    (launch,), (stored,) = build.manifest.launches, json.loads(it.files["launch.json"])["launches"]
    assert (launch.buffers, launch.cluster, launch.grid[0] % 2) == (("A", "B", "O"), (2, 1, 1), 0)
    assert launch.dynamic_shared_bytes <= hopper.SHARED_BYTES - 1024
    m, n, k = (it.problem.sizes[axis] for axis in "mnk")
    maps = {one["buffer"]: (one["sizes"], one["strides"]) for one in stored["tensor_maps"].values()}
    assert maps == {
        "A": ([k, m, 1], [2 * k, 2 * k * m]),
        "B": ([n, k, 1], [2 * n, 2 * n * k]),
        "O": ([n, m, 1], [2 * n, 2 * n * m]),
    }
    assert launch.renamed({"B": "copy"}).buffers == ("A", "copy", "O")


@pytest.mark.hopper
@pytest.mark.parametrize("index", range(len(SPACE)), ids=[str([*c.values()]) for c in SPACE])
def test_the_space_is_right(index):
    """Each thread block has several tiles, and goes round its stages more than once."""
    op, few = dense.matmul(328, 520, 600, LAYOUTS[index % 4]), dataclasses.replace(HOPPER, units=4)
    problem = op.problem(Absent(), ("float16", "bfloat16")[index // 4 % 2])
    entry = support.runnable(problem, few, **SPACE[index])
    support.assert_runs_wgmma_freely(entry.build)
    assert isinstance(error := support.checked(problem, support.gpu(), entry), float), error


@pytest.mark.hopper
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("m", "n", "k"), [(8, 64, 64), (64, 64, 8), (2184, 776, 72)])
def test_each_layout_equals_torch_with_a_cluster(m, n, k, layout):
    params = {"tile_rows": 128, "tile_cols": 256, "cluster": 2, "stages": 4}
    dense.agrees(dense.matmul(m, n, k, layout, batch=1), support.gpu(), "bfloat16", **params)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "op",
    [
        dense.matmul(201, 264, 128, "NT"),
        dense.matmul(264, 136, 131, "TN"),
        dense.matmul(2**23 + 64, 256, 256, "NN", batch=1),  # A and O have over 2^31 elements.
        dense.matmul(4096, 4096, 64, "NT", batch=130),
    ],
)
def test_odd_and_large_sizes_are_right(op):
    problem = op.problem(Absent(), "float16")
    entry = support.runnable(problem, support.gpu())
    assert entry.build.manifest.launches[0].tensor_maps
    assert isinstance(error := support.checked(problem, support.gpu(), entry), float), error
