"""The main job and what follows it in one folder. Each test builds on the first run alone."""

import csv
import json
import re

import pytest
import yaml

from orchestrator.sweeps.settings import SpaceSettings
from tests.e2e.project import ROOT, Project

MAIN_JOB = ("-m", "seq_len=128,256,512")
CONTRACT = (
    "op seq_len mask block backend plan tuning device dtype status error time_us time_ci_us "
    "baseline_time_us speedup time_saved tflops sparsity block_sparsity rel_error trials cached "
    "run_id"
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("main job"))


@pytest.fixture(scope="module")
def first(project):
    return project.run(*MAIN_JOB)


def test_rows_are_whole_and_agree_with_themselves(project, first):
    assert first.code == 0
    assert first.column("seq_len") == [128, 256, 512]
    assert first.column("sparsity") == [1 - 55 / 64, 1 - 157 / 256, 1 - 457 / 1024]
    for row in first.rows:
        assert set(CONTRACT.split()) <= row.keys()
        assert (row["status"], row["error"], row["cached"], row["trials"]) == ("ok", None, False, 2)
        assert row["baseline_name"] in ("numpy matmul", "torch matmul")
        assert (row["sparse_baseline"], row["disturbed"]) == (False, False)
        assert (row["op"], row["device"], row["dtype"]) == ("sddmm", "cpu", "float32")
        assert row["speedup"] == pytest.approx(row["baseline_time_us"] / row["time_us"])
        assert row["time_saved"] == pytest.approx(1 - 1 / row["speedup"])
        flops = 2 * 3 * row["seq_len"] ** 2 * 64 * (1 - row["sparsity"])
        assert row["tflops"] == pytest.approx(flops / row["time_us"] / 1e6)
        assert 0 < row["rel_error"] < 1e-6
    with (project.folder / "out1" / "results.csv").open() as file:
        assert [float(row["time_us"]) for row in csv.DictReader(file)] == first.column("time_us")


def test_the_docs_name_every_field_and_key(project, first):
    config = yaml.safe_load(
        (project.artifacts(first.rows[0]["run_id"]) / "config.yaml").read_text()
    )
    keys = [f"{k}.{s}" for k, v in config.items() if isinstance(v, dict) for s in v]
    keys = [key for key in (*config, *keys) if not key.endswith(("_target_", ".kind"))]
    fields = [field for field in first.rows[0] if "." not in field]
    keys += [f"sweep.{key}" for key in SpaceSettings.model_fields]
    for pages, names in (("configuration clusters sweeps", keys), ("results", fields)):
        text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages.split())
        assert [name for name in names if not re.search(rf"`{name}[`.]", text)] == []


def test_the_terminal_has_progress_a_table_and_no_noise(first):
    assert first.stderr == ""
    assert "\x1b" not in first.stdout
    lines = first.stdout.splitlines()
    assert [line[:5] for line in lines[1:4]] == ["[1/3]", "[2/3]", "[3/3]"]
    assert any(line.split()[:3] == ["512", "ok", "55.4%"] for line in lines)
    assert "mlflow ui --backend-store-uri" in lines[-1]


def test_a_child_run_holds_the_point(project, first):
    row = first.rows[1]
    run = project.mlflow().get_run(row["run_id"])
    assert (run.info.run_name, run.info.status) == ("seq_len=256 (sddmm stride)", "FINISHED")
    assert run.data.tags["kernelsweep.name"] == row["name"] == "sddmm stride seq_len=256"
    assert run.data.metrics["seq_len"] == 256
    assert (
        run.data.params.items() >= {"seq_len": "256", "mask": "stride", "mask.global": "1"}.items()
    )
    assert run.data.metrics["speedup"] == row["speedup"]
    assert {"registers", "spill_instructions", "shared_bytes", "tiles"} <= run.data.metrics.keys()
    assert {"version.apache-tvm", "version.blas", "version.ray"} <= run.data.tags.keys()
    assert ("mlflow.source.git.commit" in run.data.tags) == (ROOT / ".git").exists()
    files = project.artifacts(row["run_id"])
    samples = json.loads((files / "samples.json").read_text())
    assert len(samples["kernel"]["samples_us"]) == len(samples["baseline"]["samples_us"]) >= 3
    assert "@T.prim_func" in (files / "kernel/kernel.tvm.py").read_text()
    assert "sddmm" in (files / "kernel/kernel.s").read_text()
    assert json.loads((files / "kernel/launch.json").read_text())["launches"][0]["args"][0] == "W"
    assert yaml.safe_load((files / "config.yaml").read_text())["op"]["m"] == 256
    assert json.loads((files / "device.json").read_text())["model"] == row["device_model"]
    for picture in ("mask.png", "plan.png"):
        assert (files / picture).read_bytes().startswith(b"\x89PNG")


def test_the_parent_run_holds_the_table_and_the_plots(project, first):
    parent = project.parent_of(first)
    assert parent.info.run_name == "sweep sddmm stride seq_len=128,256,512"
    assert (parent.info.status, parent.data.metrics["points_ok"]) == ("FINISHED", 3)
    files = project.artifacts(parent.info.run_id)
    assert (files / "results.csv").read_text() == (project.folder / "out1/results.csv").read_text()
    plots = {path.name for path in (files / "plots").iterdir()}
    assert plots == {"time_vs_seq_len.png", "speedup_vs_seq_len.png"}


def test_a_childs_run_gives_its_row_back(project, first):
    from orchestrator.tracking.sweeps import row_of

    for row in first.rows:
        found = row_of(project.mlflow().get_run(row["run_id"]), ["seq_len"])
        assert found | {"op.by_entry": None} == row  # A null key is no param.


def test_the_same_command_again_does_no_work_and_adds_no_runs(project, first):
    again = project.run(*MAIN_JOB, env={"OPENBLAS_CORETYPE": "Nehalem"})  # It has no effect.
    assert again.code == 0
    assert "import ray" in first.notes
    assert again.notes == []
    assert again.rows == [row | {"cached": True} for row in first.rows]
    assert len(project.children_of(project.parent_of(again))) == 3


def test_a_single_run_reuses_the_sweeps_measurement_under_its_own_parent(project, first):
    single = project.run("seq_len=256")
    assert (single.code, single.notes, single.column("cached")) == (0, [], [True])
    assert single.column("time_us") == [first.rows[1]["time_us"]]
    assert project.parent_of(single).info.run_id != project.parent_of(first).info.run_id


def test_unsupported_points_need_no_ray_and_fail_a_sweep_only_alone(project, first):
    mixed = project.run("-m", "seq_len=128", "dtype=float32,float16")
    assert (mixed.code, mixed.notes, mixed.column("status")) == (0, [], ["ok", "unsupported"])
    assert "float32 only" in mixed.stdout
    assert project.run("dtype=bfloat16").code == 1


def test_results_outlive_a_broken_mlflow_and_reach_it_later(project, first):
    blocked = project.folder / "blocked.db"
    blocked.write_text("not a database, " * 100)
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{blocked}"}
    broken = project.run(*MAIN_JOB, env=env)
    assert broken.code == 0
    assert broken.stderr.count("MLflow failed") == 1
    assert broken.column("run_id") == [None] * 3
    assert broken.column("time_us") == first.column("time_us")
    blocked.unlink()
    mended = project.run(*MAIN_JOB, env=env)
    assert all(mended.column("run_id"))
    assert not set(mended.column("run_id")) & set(first.column("run_id"))


@pytest.mark.gpu
def test_the_main_job_on_a_gpu(tmp_path):
    project = Project(tmp_path)
    outcome = project.run(*MAIN_JOB, device="auto")
    assert (outcome.code, outcome.stderr) == (0, "")
    assert {(r["device"], r["dtype"], r["timer"]) for r in outcome.rows} == {
        ("cuda", "float16", "trace")
    }
    files = project.artifacts(outcome.rows[0]["run_id"]) / "kernel"
    assert "mma.sync" in (files / "kernel.ptx").read_text()
    assert json.loads((files / "launch.json").read_text())["launches"][0]["grid"][0] > 1
    assert project.mlflow().get_run(outcome.rows[0]["run_id"]).data.metrics["registers"] > 16
    assert project.run(*MAIN_JOB, device="auto").notes == []
