import math

from orchestrator.measure import harness
from orchestrator.ops.masked_matmul import Sddmm
from orchestrator.util.errors import Status
from tests import support
from tests.faulty import Faulty

PATIENT = support.QUICK.model_copy(update={"min_samples": 9, "max_time": 60.0, "timer": "events"})


def screen(problem, device, fault, best_us=math.inf):
    entry = support.runnable(problem, device, Faulty(fault=fault))
    return harness.screen(problem, device, PATIENT, entry, best_us).outcomes[0]


def test_only_a_clear_loser_is_cut_short(device):
    problem = support.problem()
    whole, short = screen(problem, device, "none"), screen(problem, device, "none", best_us=1e-3)
    assert (len(whole.samples_us) >= 9, whole.cut_short) == (True, False)
    assert (len(short.samples_us), short.cut_short) == (3, True)


def test_candidates_share_a_reference_and_a_bad_one_harms_no_other(device, monkeypatch):
    made, reference = [], Sddmm.reference
    monkeypatch.setattr(Sddmm, "reference", lambda *args: made.append(1) or reference(*args))
    problem = support.problem(m=112)
    for fault in ("one_element", "changes_input", "nan"):
        assert screen(problem, device, fault).status is Status.WRONG_RESULT
        assert screen(problem, device, "none", best_us=1e-3).rel_error < 1e-6
    # One for the inputs before a timing, and one for those after it. A GPU's process outlives a
    # wrong result, and its references must not.
    assert len(made) == (2 if device.kind == "cpu" else 7)
    assert screen(support.problem(m=96), device, "none", best_us=1e-3).rel_error < 1e-6
