"""Kernels that are right at their first call only, or that touch memory which isn't theirs."""

import itertools
import math

import pytest

from orchestrator.backends.library.backend import Library
from orchestrator.backends.template.backend import Template
from orchestrator.masks.patterns import Absent
from orchestrator.measure import harness
from orchestrator.measure.records import Runnable, Timing
from orchestrator.ops.gemm import Matmul
from orchestrator.util.errors import Status
from tests import support

PROBLEM = Matmul(batch=1, heads=1, m=8, n=8, k=8).problem(Absent(), "float32")
MATMUL = """\
size_t workspace_bytes(const Args&) { return 64; }
void launch(const Args& a) {
  static int calls = 0;
  for (int at = 0; at < 64; ++at) {
    a.O[at] = 0;
    for (int k = 0; k < 8; ++k) a.O[at] += a.A[at / 8 * 8 + k] * a.B[k * 8 + at % 8];
  }
  float* A = const_cast<float*>(a.A);
  char* workspace = static_cast<char*>(a.workspace);
  if (++calls > {{ after }}) {{ stray }};
}
"""


class Stateful(Library):
    fault: str

    def prepare(self, build, problem, device, buffers):
        a, b, out = (buffers[name] for name in "ABO")
        first_b, calls = b * 1, itertools.count()

        def call():
            number = next(calls)
            if not (self.fault == "works once" and number):
                out[...] = a @ (first_b if self.fault == "packs once" else b)
            if self.fault == "changes an input once" and number == 2:
                a[0, 0, 0] = 9

        return call


def stateful(fault, device):
    honest = support.library(PROBLEM, device)
    return Runnable(Stateful(fault=fault), honest.plan, honest.build)


@pytest.mark.parametrize(
    ("fault", "cause"), [("works once", "was not written"), ("packs once", "relative error")]
)
def test_state_between_calls_fails_after_timing_and_harms_no_other(fault, cause, device):
    bad, good = support.outcomes(PROBLEM, device, stateful(fault, device), stateful("", device))
    assert (bad.status, type(good)) == (Status.WRONG_RESULT, Timing)
    assert bad.message.startswith("after timing, with new inputs")
    assert cause in bad.message
    for _ in range(3):  # A search alternates between two sets of inputs.
        screened = (
            harness.screen(PROBLEM, device, support.QUICK, stateful(own, device), math.inf)
            for own in (fault, "")
        )
        assert [type(found.outcomes[0]) for found in screened] == [type(bad), Timing]


def test_damage_during_timing_alone_is_not_missed(device):
    (found,) = support.outcomes(PROBLEM, device, stateful("changes an input once", device))
    assert found.message == "during timing: the kernel changed its input A"


@pytest.mark.parametrize(
    ("stray", "after", "cause"),
    [
        ("A[64] = 0", 0, "wrote outside its input A"),
        ("A[-1] = 0", 1, "wrote outside its input A"),
        ("a.O[0] += 0 * a.B[64]", 0, "holds NaN"),
        ("workspace[-1] = 0", 0, "wrote outside its workspace"),
        ("workspace[64] = 0", 1, "wrote outside its workspace"),
        ("a.O[64] = 0", 1, "wrote outside its output"),
    ],
)
def test_every_buffer_is_guarded_at_both_ends_and_in_every_call(stray, after, cause, tmp_path):
    path, device = tmp_path / "stray.cpp.j2", support.cpu()
    path.write_text(MATMUL.replace("{{ stray }}", stray).replace("{{ after }}", str(after)))
    entry = support.runnable(PROBLEM, device, Template(path=str(path)))
    bad, good = support.outcomes(PROBLEM, device, entry, support.library(PROBLEM, device))
    assert (bad.status, type(good)) == (Status.WRONG_RESULT, Timing)
    assert cause in bad.message
