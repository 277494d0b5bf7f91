"""Whatever a back end offers to a search, it can also write."""

import pytest

from orchestrator.backends.torch.backend import Torch
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.planning.planners import Tiles
from tests import attentions, support
from tests.products import SOME, Case

CASES = {
    "sddmm": Case((64, 64, 64), (16, 16, 64), o=SOME),
    "spmm": Case((64, 128, 64), (16, 16, 16), SOME, options={"static_w": True}),
    "attention": attentions.CASES["nothing"],
    "backward": attentions.CASES["nothing"].having(attentions.BACKWARD),
}
BACKENDS = {"tvm": Tvm(), "triton": Triton(interpret=True), "torch": Torch()}
UNSUPPORTED = {("tvm", "sm_90 float32", "attention"), ("torch", "cpu float32", "sddmm")}
UNSUPPORTED |= {("tvm", "sm_90 float32", "backward"), ("torch", "cpu float32", "backward")}
WITHOUT_PARAMETERS = {
    ("torch", "cpu float32", "spmm"),
    ("torch", "sm_90 float32", "sddmm"),
    ("torch", "sm_90 float16", "sddmm"),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("target", ["cpu float32", "sm_90 float32", "sm_90 float16"])
@pytest.mark.parametrize("name", CASES)
def test_every_configuration_becomes_a_candidate_with_its_values(backend, target, name):
    arch, dtype = target.split()
    device = support.cpu() if arch == "cpu" else support.gpu_model(arch)
    case, backend = (backend, target, name), BACKENDS[backend]
    problem = CASES[name].problem(dtype)
    reason = backend.unsupported(problem, device)
    reason = reason or backend.unsupported_plan(problem, device, Tiles())
    assert bool(reason) == (case in UNSUPPORTED), reason
    if reason:
        return
    offered = [
        *backend.space(problem, device, Tiles()),
        *backend.shortlist(problem, device, Tiles()),
    ]
    assert bool(offered) == (case not in WITHOUT_PARAMETERS)
    for params in offered:
        assert backend.generate(problem, device, Tiles(), params).params.items() >= params.items()
