from tests.e2e.project import Project

MASK = """
import numpy as np
from orchestrator.masks.base import Pattern

class Columns(Pattern):
    columns: list[int]

    def keeps(self, i, j):
        return np.isin(j, self.columns)
"""


def test_sharing_refreshing_editing_and_damage(tmp_path):
    project = Project(tmp_path, lean=True)
    (tmp_path / "my_masks.py").write_text(MASK)
    command = ("-m", "mask=columns", "seq_len=64", "plan=tiles,dense", "+twin=1,2", "baseline=own")
    first = project.run(*command)
    assert (first.code, first.column("sparsity")) == (0, [0.5] * 4)
    assert first.column("plan_used") == ["tiles", "tiles", "dense", "dense"]
    # Equal candidates are built and measured once: the dense plan is also the baseline.
    assert first.rows[0]["time_us"] == first.rows[1]["time_us"]
    cache = tmp_path / "kernelsweep-cache" / "v1"
    builds = {path: path.stat().st_ino for path in cache.glob("builds/*/*")}
    assert len(builds) == 2

    refreshed = project.run(*command, "cache=refresh")
    assert refreshed.column("cached") == [False] * 4
    assert refreshed.rows[0]["time_us"] != first.rows[0]["time_us"]
    assert {path: path.stat().st_ino for path in builds} == builds

    # What was built can be built again, and the measurements still stand.
    for path in builds:
        path.write_bytes(path.read_bytes()[:100])
    rebuilt = project.run(*command)
    assert "is damaged" in rebuilt.stderr
    assert rebuilt.column("cached") == [True] * 4
    for field in ("time_us", "run_id"):
        assert rebuilt.column(field) == refreshed.column(field)

    (tmp_path / "my_masks.py").write_text(MASK.replace("np.isin(j, self.columns)", "j == 0"))
    edited = project.run(*command)
    assert (edited.column("sparsity"), edited.column("cached")) == ([0.75] * 4, [False] * 4)
    assert len({project.parent_of(run).info.run_id for run in (first, refreshed, edited)}) == 3
