"""Sweeps on a CPU that other work keeps busy."""

import pytest

from tests import support
from tests.e2e.project import Simulated


@pytest.mark.skipif(support.machine().cpu.units < 2, reason="it takes two cores")
def test_a_busy_cpu_gives_fewer_threads_or_no_time_and_the_next_run_measures_again(tmp_path):
    project = Simulated(tmp_path)
    command = ("cluster.cpus=2", "seq_len=32", "roofline=true", "measure.threads=null,2")
    project.env["SIMULATED_FREE_THREADS"] = "1"
    busy = project.sweep(*command)
    lowered, fixed = busy.rows
    assert (busy.code, busy.column("disturbed"), busy.column("threads")) == (0, [True] * 2, [1, 2])
    assert (lowered["speedup"], lowered["baseline_name"]) == (90 / 89, "scripted dense")
    assert "timed on 1 of 2 threads" in lowered["note"]
    assert lowered["roofline_share"] > 0
    assert [fixed[key] for key in ("time_us", "speedup", "roofline_share")] == [None] * 3
    assert (fixed["status"], fixed["rel_error"] > 0) == ("ok", True)
    assert "stayed busy: the CPU is simulated as busy" in fixed["error"]
    assert fixed["error"] in busy.stdout
    assert {path.name for path in (tmp_path / "kernelsweep-cache/v1").iterdir()} == {"builds"}

    del project.env["SIMULATED_FREE_THREADS"]
    idle = project.sweep(*command)
    assert (idle.column("cached"), idle.column("disturbed")) == ([False] * 2, [False] * 2)
    assert (idle.column("threads"), idle.column("note")) == ([2, 2], [fixed["note"]] * 2)
    assert len(project.children_of(project.parent_of(idle))) == 2
