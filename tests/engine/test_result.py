"""What a point's row says of its baseline."""

import pytest

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.engine.point import Options, Point, Request
from orchestrator.engine.result import Result
from orchestrator.masks.patterns import Dense
from orchestrator.masks.token_patterns import Causal
from orchestrator.ops.attention import Attention
from orchestrator.search.base import Verdict
from orchestrator.search.steps import Trial
from tests import support
from tests.store.samples import TIMING

OPS = {
    "attention": Attention(batch=1, heads=1, q_len=32, kv_len=32, head_dim=8),
    "sddmm": support.problem(m=32).op,
}


def row_of(op, mask, baseline="library"):
    options = Options.model_construct(dtype="auto", baseline=baseline, seq_len=32)
    choices = dict.fromkeys(("op", "mask", "plan", "tuning"), "any") | {"backend": "tvm"}
    request = Request(options, OPS[op], {}, {"mask": mask}, Tvm(), None, None, choices, {}, {})
    return Result(Point(0, request, support.cpu()), Verdict(Trial(TIMING, TIMING)), False).row()


@pytest.mark.parametrize(
    ("op", "mask", "baseline", "name"),
    [
        ("attention", Causal(offset=0), "library", "torch sdpa causal"),
        ("attention", Causal(offset=1), "library", "torch sdpa"),
        ("attention", Dense(), "own", "tvm dense"),
        ("sddmm", Causal(offset=0), "library", "numpy matmul"),
    ],
)
def test_a_row_names_its_baseline(op, mask, baseline, name):
    row = row_of(op, mask, baseline)
    assert (row["baseline_name"], row["speedup"]) == (name, 1)


@pytest.mark.parametrize("op", OPS)
def test_a_mask_that_keeps_nothing_has_no_speedup(op):
    row = row_of(op, Causal(offset=-32))
    assert [row[key] for key in ("speedup", "speedup_ci", "time_saved")] == [None] * 3
    assert "nothing is kept" in row["note"]
