"""NumPy, SciPy and torch as back ends. test_attention_peers.py has the backward pass."""

import dataclasses

import numpy as np
import pytest

from orchestrator.backends.numpy.backend import Numpy
from orchestrator.backends.torch.backend import Torch
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.util.errors import Failure, Status
from orchestrator.util.sources import module_of
from tests import attentions, products, support
from tests.products import EMPTY, EXACT, FEW, HEADS, SOME, Case

STATIC = {"static_w": True}
WEIGHTS = {
    "whole blocks": Case((64, 256, 96), (16, 16, 16), FEW, options=STATIC),
    "exact, by head": Case((64, 32, 96), (32, 32, 32), HEADS, options=STATIC),
    "shared weight": Case((32, 16, 48), (16, 16, 16), HEADS, options=STATIC | {"shared_w": True}),
    "shared input": Case((32, 16, 48), (16, 16, 16), SOME, options=STATIC | {"shared_i": True}),
    "empty": Case((32, 16, 32), (16, 16, 16), EMPTY, options=STATIC),
}
OUTPUTS = {
    "whole blocks": Case((64, 96, 64), (16, 16, 64), o=SOME),
    "exact": Case((64, 96, 40), (32, 32, 40), o=EXACT, options={"shared_i": True}),
    "by head": Case((64, 96, 64), (16, 32, 64), o=HEADS),
    "empty": Case((32, 32, 16), (16, 16, 16), o=EMPTY),
}


def dtype_of(device):
    return "float32" if device.kind == "cpu" else "float16"


@pytest.mark.parametrize("name", WEIGHTS)
def test_sparse_weights_equal_numpy(name, device):
    for backend in (Torch(), *([Numpy()] if device.kind == "cpu" else [])):
        assert backend.unsupported_plan(WEIGHTS[name].problem(), device, Tiles()) is None
        products.agrees(WEIGHTS[name], "tiles", device, dtype_of(device), backend)


@pytest.mark.gpu
def test_the_settings_of_torchs_bsr_product_are_right():
    case, device = WEIGHTS["whole blocks"], support.gpu()
    shortlist = Torch().shortlist(case.problem(), device, Tiles())
    assert {config["transpose"] for config in shortlist} == {0, 1}
    for params in shortlist:
        products.agrees(case, "tiles", device, "float16", Torch(), **params)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OUTPUTS)
def test_sampled_products_equal_numpy(name):
    products.agrees(OUTPUTS[name], "tiles", support.gpu(), "float16", Torch())


@pytest.mark.parametrize("name", ["three exact masks, 12", "shared, by head", "no mask"])
def test_dense_products_pass_the_check(name, device):
    problem = products.CASES[name].problem()
    backends = Torch(), *([Numpy()] if device.kind == "cpu" else [])
    entries = [support.runnable(problem, device, backend, Dense()) for backend in backends]
    assert all(isinstance(o, Timing) for o in support.outcomes(problem, device, *entries))


@pytest.mark.parametrize("name", attentions.CASES)
def test_dense_attention_applies_the_mask(name, device):
    case = attentions.CASES[name]
    for backend in (Torch(), *([Numpy()] if device.kind == "cpu" else [])):
        attentions.agrees(case, device, backend, "float32", Dense())


@pytest.mark.gpu
def test_each_of_sdpas_kernels_runs_or_says_that_it_cannot():
    problem, device = attentions.CASES["stride"].problem("float16"), support.gpu()
    configs = Torch().space(problem, device, Dense())
    entries = {
        c["kernel"]: support.runnable(problem, device, Torch(), Dense(), **c) for c in configs
    }
    outcomes = dict(zip(entries, support.outcomes(problem, device, *entries.values()), strict=True))
    assert isinstance(outcomes["efficient"], Timing)
    assert isinstance(outcomes["flash"], Failure)
    assert outcomes["flash"].status is Status.UNSUPPORTED


@pytest.mark.parametrize("name", attentions.CASES)
def test_flex_attention_is_given_exactly_the_mask(name):
    case = attentions.CASES[name]
    params = {"tile_rows": 32, "tile_cols": 16}
    candidate = Torch().generate(case.problem(), support.cpu(), Tiles(), params)
    tables, kept = candidate.plan.tables, case.kept()
    keeps = module_of(candidate.source).mask_mod(tables.get("kinds"), tables.get("elements"))
    ruled = np.broadcast_to(keeps(*np.indices(kept.shape)), kept.shape)
    given = np.zeros_like(kept)
    for kind in ("partial", "full"):
        counts, blocks = tables[f"{kind}_counts"], tables[f"{kind}_blocks"]
        for b, head, i in np.ndindex(case.batch, case.heads, counts.shape[2]):
            row = b % counts.shape[0], head % counts.shape[1], i
            for j in blocks[row][: counts[row]]:
                place = b, head, slice(32 * i, 32 * i + 32), slice(16 * j, 16 * j + 16)
                given[place] = ruled[place] if kind == "partial" else True
    assert (given == kept).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["stride", "causal, 1025", "a layout for each head, grouped", "one query", "by sequence"],
)
@pytest.mark.parametrize("params", [{}, {"tile_rows": 16, "tile_cols": 16, "num_warps": 1}])
def test_flex_attention_equals_numpy(name, params):
    attentions.agrees(attentions.CASES[name], support.gpu(), Torch(), "float16", **params)


@pytest.mark.parametrize(
    ("backend", "kind", "problem", "reason"),
    [
        (Numpy(), "cpu", support.problem(), "one mask, on the weight"),
        (Numpy(), "cuda", support.problem(), "CPU only"),
        (Numpy(), "cpu", attentions.CASES["stride"].problem(), "no sparse attention"),
        (Numpy(), "cpu", Case((32, 16, 32), (16, 16, 16), SOME).problem(), "static_w"),
        (Torch(), "cpu", support.problem(), "on a CPU"),
        (Torch(), "cuda", support.problem(block=8), "powers of two"),
        (Torch(), "cuda", support.problem(m=100), "divide the matrix"),
        (Torch(), "cuda", products.CASES["three exact masks, 12"].problem(), "takes one mask"),
    ],
)
def test_what_cannot_run_says_why(backend, kind, problem, reason):
    device = dataclasses.replace(support.cpu(), kind=kind)
    said = backend.unsupported(problem, device) or backend.unsupported_plan(
        problem, device, Tiles()
    )
    assert reason in said
