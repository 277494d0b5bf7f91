import pytest

from orchestrator.sweeps.terminal import Terminal
from orchestrator.tracking.closing import SweepSummary

SHARES = ("sparsity", "block_sparsity", "skipped_work")
UNMEASURED = (
    "time_us",
    "baseline_time_us",
    "speedup",
    "boxes",
    "plan_used",
    "note",
    "disturbed",
    "baseline_name",
    "roofline_share",
)


@pytest.mark.parametrize("field", SHARES)
@pytest.mark.parametrize(
    ("value", "shown"),
    [(1e-16, "0.0%"), (1e-9, "<0.1%"), (0.001, "0.1%"), (0.99984, ">99.9%"), (1.0, "100.0%")],
)
def test_only_a_full_or_empty_mask_shows_as_one(capsys, field, value, shown):
    row = dict.fromkeys(UNMEASURED) | dict(zip(SHARES, (0.5, 0.4, 0.3), strict=True))
    row |= {"plan": "tiles", "status": "unsupported", "cached": False, "noisy": False, field: value}
    Terminal().summary([row], SweepSummary("it", ["plan"], {}, 0, None), "time_us")
    assert shown in capsys.readouterr().out.split()
