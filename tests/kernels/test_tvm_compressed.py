"""TVM's products with a matrix in compressed rows, or in bitmaps and values."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.ops.masked_matmul import Linear, Sddmm, Spmm
from orchestrator.planning.planners import Bitmap, Csr, FinerTiles
from tests import products, support
from tests.products import EMPTY, SAMPLED, STATIC, WEIGHTS, Case, Drawn, Graph, agrees

HOPPER = support.gpu_model("sm_90")
PRUNED = Drawn(blocks=1, elements=0.3)
ONE = STATIC | {"batch": 1, "heads": 1}
STATIC_WEIGHTS = {name: case for name, case in WEIGHTS.items() if "static_w" in case.options}
STATIC_WEIGHTS |= {
    "empty": Case((20, 9, 70), (16, 16, 16), EMPTY, options=STATIC),
    "full": Case((70, 16, 128), (16, 16, 16), Drawn(blocks=1), options=STATIC),
    "by head": Case((50, 3, 200), (16, 16, 16), products.HEADS, options=STATIC),
    "a few full blocks": Case((70, 16, 256), (32, 16, 64), products.FEW, options=STATIC),
    "deep": Case((20, 5, 17000), (16, 16, 16), PRUNED, options=ONE),
}
GRAPH = Graph(edges=60_000, nodes=(900, 9001))


def passes(problem, device, planner, built_for=None, **params):
    entry = support.runnable(problem, built_for or device, planner=planner, **params)
    assert isinstance(error := support.checked(problem, device, entry), float), error
    return entry


def parts(entry):
    return {launch.kernel.removesuffix("_kernel") for launch in entry.build.manifest.launches}


@pytest.mark.parametrize("name", WEIGHTS | STATIC_WEIGHTS)
def test_compressed_rows_equal_numpy(name, device):
    for dtype in support.dtypes_of(device):
        agrees((WEIGHTS | STATIC_WEIGHTS)[name], "csr", device, dtype)


@settings(max_examples=30)
@given(products.cases, st.integers(1, 5))
def test_any_weight_on_any_number_of_threads(case, threads):
    case = dataclasses.replace(case, w=case.w or PRUNED, i=None, o=None)
    passes(case.problem(), support.cpu(), Csr(), dataclasses.replace(support.cpu(), units=threads))


@pytest.mark.parametrize("name", SAMPLED)
def test_products_by_entry_equal_numpy(name, device):
    for dtype in support.dtypes_of(device):
        entry = agrees(SAMPLED[name], "csr", device, dtype)
    assert isinstance(support.checked(SAMPLED[name].problem(dtype), device, entry), float)


@pytest.mark.parametrize(
    "options", [{}, STATIC, {"shared_w": True, "shared_i": True}, {"transposed_i": True}]
)
@pytest.mark.parametrize("width", [1, 72, 301])
def test_long_rows_of_a_graph_are_cut_into_pieces(options, width, device):
    problem = GRAPH.problem(Spmm, width, support.dtypes_of(device)[0], **options)
    many = dataclasses.replace(device, units=max(device.units, 16))
    assert "add_pieces" in parts(passes(problem, device, Csr(), many))


def test_a_graphs_values_are_read_where_they_lie(device):
    sparse = Graph(edges=20_000, nodes=(9000, 9000))
    assert "gather_values" not in parts(passes(sparse.problem(Spmm, 16), device, Csr()))
    passes(sparse.problem(Sddmm, 64), device, Csr())


@pytest.mark.parametrize("tokens", [1, 8, 13, 64, 100])
@pytest.mark.parametrize(("m", "k"), [(300, 200), (21, 4100)])
def test_a_linear_layer_has_a_row_for_each_token_and_a_bias(tokens, m, k, device):
    problem = Linear(m=m, n=tokens, k=k).problem(Drawn(blocks=1, elements=0.6), "float32")
    passes(problem, device, Csr(), dataclasses.replace(device, units=max(device.units, 32)))
    if device.kind == "cuda":
        for planner in (Csr(), Bitmap()):
            passes(dataclasses.replace(problem, dtype="float16"), device, planner)


def test_the_spaces_of_compressed_rows_are_right(device):
    for case in (Case((300, 40, 520), (16,) * 3, PRUNED, options=STATIC), SAMPLED["exact"]):
        problem = case.problem(support.dtypes_of(device)[0])
        configs = list(Tvm().space(problem, device, Csr()))
        for params in configs[::5] if device.kind == "cuda" else (configs[0], configs[-1]):
            passes(problem, device, Csr(), **params)


@pytest.mark.parametrize("planner", [Csr(), Bitmap()])
def test_other_masks_and_sizes_share_the_builds(planner):
    def builds(m, n, seed):
        case = Case((m, n, 1024), (16,) * 3, Drawn(blocks=1, elements=0.1, seed=seed), options=ONE)
        parts = Tvm().generate(case.problem("float16"), HOPPER, planner, {}).assembly.parts
        return {name: part.build_key for name, part in parts.items()}

    assert builds(256, 16, 0).items() <= builds(300, 11, 1).items() | builds(256, 9, 2).items()


def test_finer_blocks_skip_what_the_problems_own_cannot(device):
    class Fine(Drawn):
        def array(self, shape, block, heads):
            return super().array(shape, (4, 8), heads)

    case = Case((90, 40, 200), (16, 16, 16), Fine(blocks=0.2), options=STATIC)
    entry = agrees(case, FinerTiles(block=(4, 8)), device, support.dtypes_of(device)[0])
    assert entry.plan.name == "tiles 4x8"
    assert np.isclose(entry.plan.stats["skipped_work"], 0.8, atol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", STATIC_WEIGHTS)
def test_bitmaps_equal_numpy(name, dtype):
    entry = agrees(STATIC_WEIGHTS[name], "bitmap", support.gpu(), dtype)
    assert ("add_pieces" in parts(entry)) == (name == "deep")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 32, 64])
@pytest.mark.parametrize(("tokens", "warps"), [(8, 4), (16, 16), (32, 8), (64, 16)])
def test_the_space_of_bitmaps_is_right(rows, tokens, warps):
    """With four warps, each has more turns than it holds offsets for."""
    problem = Case((150, 70, 9000), (16,) * 3, PRUNED, options=ONE).problem("float16")
    few = dataclasses.replace(support.gpu(), units=1)
    passes(problem, support.gpu(), Bitmap(), few, cta_rows=rows, cta_cols=tokens, warps=warps)


@pytest.mark.parametrize(("planner", "arch"), [(Csr(), "sm_75"), (Bitmap(), "sm_86")])
def test_it_compiles_without_a_gpu(planner, arch):
    problem = STATIC_WEIGHTS["deep"].problem("float16")
    build = support.runnable(problem, support.gpu_model(arch), planner=planner).build
    assert not any(use["spill_store_bytes"] for use in build.manifest.resources.values())
    assert max(launch.dynamic_shared_bytes for launch in build.manifest.launches) <= 99 * 1024
