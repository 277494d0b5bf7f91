"""Dense ops, templates and expressions through the command and the Python call."""

import json
import subprocess
import sys

import pytest

import orchestrator
from tests.e2e.project import QUICK, ROOT, Project
from tests.expressions import FACTORS, PRODUCT

SWEEP = """\
# @package _global_
hydra:
  sweeper:
    grids:
      - {op: "matmul,conv2d"}
      - {op: layernorm, backend: template, op.shape: "[6,40]"}
      - {op: softmax, mask: causal}
"""


def test_dense_ops_get_a_roofline_and_templates_a_profiler(tmp_path, device):
    project = Project(tmp_path, lean=True)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/it.yaml").write_text(SWEEP)
    command = "+experiment=it", f"hydra.searchpath=[file://{tmp_path}/conf]", "seq_len=24"
    done = project.sweep(*command, device=device.kind)
    assert (done.code, done.stderr) == (0, "")
    product, convolution, layernorm, masked = done.rows
    for row in (product, convolution, layernorm):
        shares = row["tflops"] / row["peak_tflops"], row["gbps"] / row["peak_gbps"]
        assert row["roofline_share"] == pytest.approx(max(shares))
        assert (row["peak_gbps"], row["speedup"] > 0) == (product["peak_gbps"], True)
    assert product["tflops"] == pytest.approx(2 * 3 * 24 * 24 * 64 / product["time_us"] / 1e6)
    assert project.mlflow().get_run(product["run_id"]).data.metrics["roofline_share"] > 0

    name = {"cpu": "profiler.cpp", "cuda": "profiler.cu"}[device.kind]
    logged = (project.artifacts(layernorm["run_id"]) / "kernel" / name).read_text()
    assert logged.splitlines()[1].endswith("./profiler 6 40")
    assert logged == (project.out / "kernels/2" / name).read_text()
    assert (masked["status"], masked["error"][:24]) == ("unsupported", "op=softmax takes no mask")


@pytest.mark.full
def test_a_kernel_for_amd_is_built_and_not_run(tmp_path):
    project = Project(tmp_path, lean=True)
    (row,) = project.sweep("op=softmax", "backend=template", "seq_len=24", device="rocm").rows
    assert (row["status"], row["time_us"]) == ("unsupported", None)
    if "was not found" in row["error"]:
        pytest.skip("no hipcc")
    assert "built for gfx90a" in row["error"]
    assert (project.artifacts(row["run_id"]) / "kernel/profiler.hip").exists()


def test_the_python_call_tunes_and_equal_expressions_share_the_result(tmp_path, device):
    Project(tmp_path, lean=True)
    options = {"dtype": "float32", "device": device.kind, "trials": 3, "workdir": tmp_path}
    options["overrides"] = [*QUICK, "cluster.cpus=1", "tuning.finalists=2"]
    kernel = orchestrator.tune_expression(PRODUCT + "# ${no} \\${no}", FACTORS, **options)
    assert (kernel.row["trials"], kernel.row["cached"], kernel.time_us > 0) == (3, False, True)
    assert PRODUCT.splitlines()[1] in kernel.source
    assert "# ${no} \\${no}" in kernel.source
    (launch,) = kernel.launches
    assert launch.kernel in kernel.launch_code
    assert (launch.grid is None) == (device.kind == "cpu")
    assert json.loads(kernel.files["summary.json"])["time_us"] == kernel.time_us
    assert len(kernel.files["records/database_tuning_record.json"].splitlines()) == 3

    from tvm import te

    x, y = te.placeholder((32, 48), name="x"), te.placeholder((48, 64), name="y")
    r = te.reduce_axis((0, 48))
    same = te.compute((32, 64), lambda a, b: te.sum(x[a, r] * y[r, b], r))
    again = orchestrator.tune_expression(same, **options)
    assert (again.row["cached"], again.time_us, again.launches) == (True, kernel.time_us, (launch,))
    assert "in1 is y: float32 (48, 64)" in again.source

    with pytest.raises(ValueError, match=r"^op\.text, line 2: SyntaxError"):
        orchestrator.tune_expression("x = 1\n)", **options)


def test_the_doctor_tries_the_back_ends_and_says_what_to_install(tmp_path):
    """With no compiler in reach, and no Triton."""
    code = """if True:
        import sys
        from orchestrator.util import devices
        from orchestrator.cli import main
        known = devices.version
        absent = "triton", "torch", "flash-attn-4"
        devices.version = lambda name: "absent" if name in absent else known(name)
        sys.argv[1:] = ["doctor"]
        main()
    """
    bare = {"PATH": str(tmp_path), "PYTHONPATH": ":".join([str(ROOT), *sys.path])}
    text = subprocess.check_output([sys.executable, "-c", code], env=bare, text=True)
    lines = {line[2:25].strip(): line[25:].split(None, 1) for line in text.splitlines()}
    assert lines["tvm on cpu"] == lines["numpy on cpu"] == ["works"]
    assert lines["template on cpu"] == ["missing", "g++ was not found: install g++"]
    assert lines["flash-attn-4"] == ["missing", "for backend=flash: pip install '.[peers]'"]
    assert lines["triton on cuda"] == ["missing", "pip install '.[triton]'"]
