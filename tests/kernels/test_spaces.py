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
}


@pytest.mark.parametrize("backend", [Tvm(), Triton(), Torch()], ids=lambda b: type(b).__name__)
@pytest.mark.parametrize("target", ["cpu float32", "sm_90 float32", "sm_90 float16"])
def test_every_configuration_becomes_a_candidate_with_its_values(backend, target):
    arch, dtype = target.split()
    device = support.cpu() if arch == "cpu" else support.gpu_model(arch)
    for case in CASES.values():
        problem = case.problem(dtype)
        if not backend.unsupported(problem, device):
            offered = (
                backend.space(problem, device, Tiles()),
                backend.shortlist(problem, device, Tiles()),
            )
            for params in (*offered[0], *offered[1]):
                chosen = backend.generate(problem, device, Tiles(), params).params
                assert chosen.items() >= params.items()
