"""The status that a running sweep writes."""

from types import SimpleNamespace

import pytest

from orchestrator.engine.profile import SweepProfile
from orchestrator.sweeps import status
from orchestrator.sweeps.progress import SweepProgress


@pytest.mark.parametrize(
    ("points", "has_more"),
    [([0, 1], True), ([8, 9], True), ([8, 9, *range(7)], True), ([8, 9, *range(8)], False)],
    ids=["begun", "resumed", "one to look up", "all"],
)
def test_time_is_left_as_long_as_points_are(points, has_more, tmp_path):
    writer, profile = SimpleNamespace(parent_id=None, backlog=0), SweepProfile(whole_process=False)
    with SweepProgress(tmp_path, "key", "name", tmp_path, writer, profile) as progress:
        progress.total = 10
        for number, point in enumerate(points):
            progress.planned(point, is_to_run=number < 2)
            progress.result({"point": point, "status": "ok", "cached": number >= 2})
    assert (status.status_of(tmp_path, "key").seconds_left > 0) == has_more
