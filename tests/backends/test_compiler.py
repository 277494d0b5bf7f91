"""Building a candidate outside a sweep, as `doctor` and the benchmarks do."""

import pytest

from orchestrator.backends.compiler import compiled
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.patterns import Absent
from orchestrator.measure.records import Runnable, Timing
from orchestrator.ops.attention import Attention
from orchestrator.ops.norm import Softmax
from orchestrator.planning.planners import OnDevice, Tiles
from tests import support

ATTENTION = Attention(batch=1, heads=2, q_len=64, kv_len=64, head_dim=16)


@pytest.mark.parametrize(
    ("op", "mask", "planner", "parts"),
    [
        (Softmax(shape=[8, 64]), Absent(), Tiles(), 0),
        (ATTENTION, support.STRIDE, Tiles(), 1),
        (ATTENTION, support.STRIDE, OnDevice(), 2),
    ],
)
def test_a_kernel_or_an_assembly_is_built_whole_and_passes_the_check(op, mask, planner, parts):
    problem, device = op.problem(mask, "float32"), support.cpu()
    candidate = Tvm().generate(problem, device, planner, {})
    assert len(candidate.assembly.parts if candidate.assembly else ()) == parts
    runnable = Runnable(Tvm(), candidate.plan, compiled(candidate))
    (outcome,) = support.outcomes(problem, device, runnable)
    assert isinstance(outcome, Timing)
