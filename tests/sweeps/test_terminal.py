import pytest

from orchestrator.sweeps.terminal import Terminal
from orchestrator.tracking.closing import SweepSummary
from tests.rows import rows_of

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
    row |= {
        "mask": "stride",
        "plan": "tiles",
        "status": "unsupported",
        "cached": False,
        "noisy": False,
        field: value,
    }
    Terminal().summary([row], SweepSummary("it", ["plan"], {}, 0, None), "time_us")
    assert shown in capsys.readouterr().out.split()


def printed(capsys, points, axes):
    rest = dict.fromkeys(("plan", "plan_used", "disturbed", "cached")) | dict.fromkeys(SHARES, 0.5)
    rows, terminal = [row | rest for row in rows_of(points)], Terminal()
    for row in rows:
        terminal.result(row | {"name": " ".join(f"{key}={row[key]}" for key in axes)})
    terminal.summary(rows, SweepSummary("it", axes, {}, 0, None), "time_us")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("axes", "sides", "is_shown"),
    [
        ([], [96], True),
        (["seq_len"], [64, 128], False),
        (["seq_len"], [96, 96], True),
        (["mask.path"], [96, 32], True),
        (["mask.path"], [96, 96], False),
    ],
)
def test_a_table_has_the_sizes_that_ran_unless_the_swept_keys_give_them(
    capsys, axes, sides, is_shown
):
    points = [
        {"seq_len": 64 << at, "mask.path": str(at), "op.batch": 1, "op.m": side, "op.k": 7}
        for at, side in enumerate(sides)
    ]
    said = printed(capsys, points, axes)
    assert (" m=96 k=7 " in said, "sizes" in said) == (is_shown, is_shown)
    assert ("seq_len" in said) == ("seq_len" in axes)


@pytest.mark.parametrize("form", ["/{long}/{long}/{}.npy", "/{long}/{}/{long}.npy"])
def test_long_values_are_cut_and_still_differ(capsys, form):
    paths = [form.format(layer, long="folder" * 20) for layer in ("first", "second")]
    lines = printed(capsys, [{"mask.path": path} for path in paths], ["mask.path"]).splitlines()
    assert max(map(len, lines)) < 110
    first, second = (line for line in lines if " ok " in line)
    assert ("first" in first, "second" in second) == (True, True)
    assert len({line.partition("] ")[2] for line in lines[:2]}) == 2  # Those of the progress.
