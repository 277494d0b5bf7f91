import sys

from tests.e2e.project import Project, Simulated

MASK = """
import numpy as np
from orchestrator.masks.base import Pattern

class Columns(Pattern):
    columns: list[int]

    def keeps(self, i, j):
        return np.isin(j, self.columns)
"""
# It is right where GAIN is 1.
SOFTMAX = """
#include "{{ header }}"
size_t workspace_bytes(const Args&) { return 0; }
void launch(const Args& a) {
  for (int64_t at = 0; at < a.rows * a.cols; ++at) {
    const float* row = a.X + at / a.cols * a.cols;
    double sum = 0;
    for (int64_t col = 0; col < a.cols; ++col) sum += exp(double(row[col]) - a.X[at]);
    a.O[at] = GAIN / sum;
  }
}
"""


def test_sharing_refreshing_editing_and_damage(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    project = Simulated(tmp_path)
    (tmp_path / "my_masks.py").write_text(MASK)
    command = ("mask=columns", "seq_len=64", "plan=tiles,dense", "+twin=1,2")
    first = project.sweep(*command)
    assert (first.code, first.column("sparsity")) == (0, [0.5] * 4)
    assert first.column("plan_used") == ["tiles", "tiles", "dense", "dense"]
    # Equal candidates are built and measured once: the dense plan is also the baseline.
    assert (len(project.events("compile")), len(project.events("timed"))) == (2, 2)
    cache = tmp_path / "kernelsweep-cache" / "v1"
    builds = {path: path.stat().st_ino for path in cache.glob("builds/*/*")}
    assert len(builds) == 2

    refreshed = project.sweep(*command, "cache=refresh")
    assert refreshed.column("cached") == [False] * 4
    assert len(project.events("timed")) == 4
    assert {path: path.stat().st_ino for path in builds} == builds

    # What was built can be built again, and the measurements still stand.
    for path in builds:
        path.write_bytes(path.read_bytes()[:100])
    rebuilt = project.sweep(*command)
    assert "is damaged" in rebuilt.stderr
    assert (rebuilt.column("cached"), len(project.events("timed"))) == ([True] * 4, 4)
    for field in ("time_us", "run_id"):
        assert rebuilt.column(field) == refreshed.column(field)

    (tmp_path / "my_masks.py").write_text(MASK.replace("np.isin(j, self.columns)", "j == 0"))
    del sys.modules["my_masks"]
    edited = project.sweep(*command)
    assert (edited.column("sparsity"), edited.column("cached")) == ([0.75] * 4, [False] * 4)
    assert len({project.parent_of(run).info.run_id for run in (first, refreshed, edited)}) == 3


def test_an_edited_header_is_searched_anew_and_the_other_points_stay_cached(tmp_path):
    project = Project(tmp_path, lean=True)
    (tmp_path / "it.cpp.j2").write_text(SOFTMAX)
    (tmp_path / "lib").mkdir()
    for name in ("edited", "kept"):
        (tmp_path / f"lib/{name}.tpp").write_text("#define GAIN (PARAMETER == 1 ? 1 : 2)")
    command = ["op=softmax", "op.shape=[8,8]", "backend=template", "backend.path=it.cpp.j2"]
    command += ["backend.flags=[-Ilib]", "+backend.space.header=[edited.tpp],[kept.tpp]"]
    command += ["+backend.space.PARAMETER=[1,2]", "tuning=full"]

    def winners():
        rows = project.sweep(*command).rows
        return [(row["kernel_params"]["PARAMETER"], row["cached"]) for row in rows]

    assert winners() == [(1, False), (1, False)]
    (tmp_path / "lib/edited.tpp").write_text("#define GAIN (PARAMETER == 2 ? 1 : 2)")
    assert winners() == [(2, False), (1, True)]
