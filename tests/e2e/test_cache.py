from tests.e2e.project import Simulated

MASK = """
import numpy as np
from orchestrator.masks.base import Pattern

class Columns(Pattern):
    columns: list[int]

    def keeps(self, i, j):
        return np.isin(j, self.columns)
"""


def test_sharing_refreshing_editing_and_damage(tmp_path):
    project = Simulated(tmp_path)
    (tmp_path / "my_masks.py").write_text(MASK)
    command = ("mask=columns", "seq_len=64", "plan=tiles,dense", "+twin=1,2")
    first = project.run(*command)
    assert (first.code, first.column("sparsity")) == (0, [0.5] * 4)
    assert first.column("plan_used") == ["tiles", "tiles", "dense", "dense"]
    # Equal candidates are built and measured once: the dense plan is also the baseline.
    assert (len(project.events("compile")), len(project.events("timed"))) == (2, 2)
    cache = tmp_path / "kernelsweep-cache" / "v1"
    builds = {path: path.stat().st_ino for path in cache.glob("builds/*/*")}
    assert len(builds) == 2

    refreshed = project.run(*command, "cache=refresh")
    assert refreshed.column("cached") == [False] * 4
    assert len(project.events("timed")) == 4
    assert {path: path.stat().st_ino for path in builds} == builds

    # What was built can be built again, and the measurements still stand.
    for path in builds:
        path.write_bytes(path.read_bytes()[:100])
    rebuilt = project.run(*command)
    assert "is damaged" in rebuilt.stderr
    assert (rebuilt.column("cached"), len(project.events("timed"))) == ([True] * 4, 4)
    for field in ("time_us", "run_id"):
        assert rebuilt.column(field) == refreshed.column(field)

    (tmp_path / "my_masks.py").write_text(MASK.replace("np.isin(j, self.columns)", "j == 0"))
    edited = project.run(*command)
    assert (edited.column("sparsity"), edited.column("cached")) == ([0.75] * 4, [False] * 4)
    assert len({project.parent_of(run).info.run_id for run in (first, refreshed, edited)}) == 3
