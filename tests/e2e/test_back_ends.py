import pytest

from orchestrator.util.files import write_files
from tests.e2e.project import ROOT, Project

EXAMPLE = (ROOT / "examples/rmsnorm.py").read_text()
HELPER = "import triton\nimport triton.language as tl\n@triton.jit\ndef signed(v):\n    return v\n"
OWN = ("op=custom", "backend.interpret=true", "+op.rows=4", "+op.cols=48")


def test_all_back_ends_in_one_sweep_and_what_cannot_run_does_not_end_it(tmp_path, device):
    axes = ("op=attention", "backend=tvm,triton,torch,numpy", "plan=dense,cubes", "seq_len=65")
    project = Project(tmp_path, lean=True)
    outcome = project.sweep(*axes, "mask=causal", "op.kv_heads=1", device=device.kind)
    runs = {"tvm", "torch", "numpy"} if device.kind == "cpu" else {"triton", "torch"}
    runs |= {"tvm"} if device.arch == "sm_90" else set()
    assert (outcome.code, outcome.stderr) == (0, "")
    for row in outcome.rows:
        if row["backend"] in runs and row["plan"] == "dense":
            assert (row["status"], row["speedup"] > 0, row["rel_error"] < 1e-3) == (
                "ok",
                True,
                True,
            )
        else:
            assert (row["status"], len(row["error"]) > 20) == ("unsupported", True)
    plots = project.artifacts(project.parent_of(outcome).info.run_id) / "plots"
    assert (plots / "speedup_vs_point.png").exists()


def test_an_own_kernel_needs_no_file_on_the_workers_and_an_edit_is_measured_anew(tmp_path, device):
    project, path = Project(tmp_path, lean=True), tmp_path / "mine/own.py"
    # The driver is the first to run it.
    vanishing = EXAMPLE.replace("values * scale", "signed(values) * scale") + (
        f"from helper import signed\nimport shutil\nshutil.rmtree({str(path.parent)!r}, True)\n"
    )
    files = {"own.py": vanishing.encode(), "helper.py": HELPER.encode()}
    write_files(path.parent, files)
    first = project.sweep(*OWN, "op.path=mine/own.py", device=device.kind)
    assert (first.stderr, first.column("status"), path.exists()) == ("", ["ok"], False)
    kept = (project.artifacts(first.rows[0]["run_id"]) / "kernel/kernel.py").read_text()
    assert (kept.startswith(vanishing), "def signed" in kept) == (True, True)
    assert first.rows[0].items() >= {"name": "own.py", "op.rows": 4, "op.eps": 1e-6}.items()

    write_files(tmp_path / "twin", {n: text.replace(b"\n", b"\r\n") for n, text in files.items()})
    write_files(path.parent, files | {"helper.py": HELPER.replace("return ", "return -").encode()})
    paths = "op.path=mine/own.py,twin/own.py"
    second = project.sweep(*OWN, paths, device=device.kind)
    assert second.column("status") == ["wrong_result", "ok"]
    assert second.column("cached") == [False, True]


@pytest.mark.gpu
def test_an_illegal_access_costs_one_point(tmp_path):
    (tmp_path / "good.py").write_text(EXAMPLE)
    (tmp_path / "wild.py").write_text(EXAMPLE.replace("tl.store(out +", "tl.store(out + 2**40 +"))
    axes = ("op.path=wild.py,good.py",)  # With one builder, they reach the device in this order.
    outcome = Project(tmp_path, lean=True).sweep(*OWN, *axes, device="cuda")
    assert outcome.column("status") == ["runtime_error", "ok"]
    assert "illegal memory access" in outcome.rows[0]["error"]


def test_the_peers_experiment_has_each_case_for_both_back_ends(tmp_path):
    rows = Project(tmp_path, lean=True).sweep("+experiment=peers", "dtype=float16").rows
    assert [row["backend"] for row in rows].count("triton") == len(rows) / 2 == 32
    windows = [row for row in rows if row["mask"] == "window"]
    assert {(row["mask.local"] - 1) * row["block"] for row in windows} == {256}
    assert {row["mask.sparsity"] for row in windows} == {None}
    products = {(row["op.m"], row["op.n"], row["op.k"]) for row in rows if row["op"] == "spmm"}
    assert products == {(4096,) * 3}
