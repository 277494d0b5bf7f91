"""The libraries' routines for compressed rows, and for 2:4."""

import pytest

from orchestrator.backends.cusparse.backend import Cusparse
from orchestrator.backends.cusparse.light import Cusparselt
from orchestrator.backends.library.backend import Library
from orchestrator.backends.mkl.backend import Mkl
from orchestrator.backends.numpy.backend import Numpy
from orchestrator.backends.torch.backend import Torch
from orchestrator.masks.patterns import NOfM
from orchestrator.ops.masked_matmul import Linear, Sddmm, Spmm
from orchestrator.planning.planners import Csr, Dense, Tiles
from orchestrator.util.errors import Status
from tests import support
from tests.products import EMPTY, HEADS, SAMPLED, SOME, STATIC, WEIGHTS, Case, Graph

GRAPH = Graph(edges=3000, nodes=(200, 301))
CASES = {name: WEIGHTS[name] for name in ("odd, exact", "shared, by head")}
CASES["by head"] = Case((40, 24, 64), (16, 16, 16), HEADS, options=STATIC)
CASES["empty"] = Case((20, 8, 32), (16, 16, 16), EMPTY, options=STATIC)
CASES |= {f"sampled, {name}": case for name, case in SAMPLED.items()}
PROBLEMS = {name: case.problem for name, case in CASES.items()} | {
    "graph": lambda dtype: GRAPH.problem(Spmm, 24, dtype),
    "one graph": lambda dtype: GRAPH.problem(Spmm, 1, dtype, heads=1, static_w=True),
    "shared graph": lambda dtype: GRAPH.problem(Spmm, 24, dtype, shared_w=True),
    "features by node": lambda dtype: GRAPH.problem(Spmm, 24, dtype, transposed_i=True),
    "sampled graph": lambda dtype: GRAPH.problem(Sddmm, 24, dtype),
}


def outcome(problem, device, backend, planner, **params):
    entry = support.runnable(problem, device, backend, planner, **params)
    return support.checked(problem, device, entry)


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_routine_for_compressed_rows_passes_the_check(name, device):
    libraries = Torch(), Numpy(), Mkl(), Cusparse()
    for dtype in support.dtypes_of(device)[::2]:
        problem, passed = PROBLEMS[name](dtype), []
        for library in libraries:
            if library.unsupported(problem, device) or library.refusal(problem, device, Csr()):
                continue
            for params in [{}, *library.shortlist(problem, device, Csr())]:
                found = outcome(problem, device, library, Csr(), **params)
                may_refuse = params.get("algorithm", "default") != "default"
                assert isinstance(found, float) or (
                    may_refuse and found.status is Status.UNSUPPORTED
                ), (library, params, found)
                passed.append(type(library))
        assert (Cusparse if device.kind == "cuda" else Torch) in passed


@pytest.mark.parametrize("name", [name for name in PROBLEMS if name not in CASES])
def test_the_dense_library_takes_a_matrix_by_entry(name, device):
    problem = PROBLEMS[name]("float32")
    for library in Library().rivals(problem, device):
        assert isinstance(outcome(problem, device, library, Dense()), float)


def test_the_dense_routines_of_a_linear_layer(device):
    problem = Linear(m=40, n=7, k=50).problem(SOME, "float32")
    assert Library().name_for(problem, device) == "torch linear"
    for library in (Library(), Torch(), *[Numpy()] * (device.kind == "cpu")):
        assert isinstance(outcome(problem, device, library, Dense()), float)


def two_of_four(mask, block=16):
    sizes = {"batch": 1, "heads": 2, "m": 128, "n": 16, "k": 256, "block_m": block}
    return Spmm(**sizes, block_k=block, static_w=True).problem(mask, "float16")


@pytest.mark.parametrize("block", [1, 6, 16])
@pytest.mark.parametrize(
    ("n", "m", "fits"), [(2, 4, True), (1, 4, True), (1, 2, True), (2, 8, True), (4, 8, False)]
)
def test_cusparselt_takes_just_the_masks_that_fit_two_of_four(n, m, fits, block):
    problem = two_of_four(NOfM(n=n, m=m, seed=0), block)
    assert (Cusparselt().unsupported(problem, support.gpu_model("sm_90")) is None) == fits


@pytest.mark.gpu
@pytest.mark.parametrize("params", [{}, {"algorithm": 0}])
def test_cusparselt_passes_the_check(params):
    problem = two_of_four(NOfM(n=2, m=4, seed=0))
    found = outcome(problem, support.gpu(), Cusparselt(), Tiles(), **params)
    assert isinstance(found, float), found
