"""From a real sweep's run to a kernel in the caller's hands."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import orchestrator
from orchestrator.api.call import SweepCall
from orchestrator.cli import export as command
from tests import packages
from tests.e2e.project import QUICK, ROOT, Project

torch = pytest.importorskip("torch")
LOAD_ALONE = """
import sys, orchestrator
print(orchestrator.load(sys.argv[1], workdir=sys.argv[2]))
assert not {"ray", "hydra", "tvm", "triton"} & sys.modules.keys()
"""


def normal(device, *shape):
    dtype = torch.float32 if device.kind == "cpu" else torch.float16
    return torch.randn(shape, generator=torch.manual_seed(sum(shape))).to(device.kind, dtype)


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= 2e-3 * expected.norm()


def test_a_run_outlives_its_cache_and_its_place(tmp_path, device):
    (old := tmp_path / "old").mkdir()
    project = Project(old, lean=True)
    axes = "op=spmm", "seq_len=64", "head_dim=32", "plan=tiles", "backend=tvm,numpy"
    first = project.sweep(*axes, "mask=causal", "sweep.kernels=true", device=device.kind)
    ours, peer = first.column("run_id")
    shutil.rmtree(old / "kernelsweep-cache/v1/tables")
    again = project.sweep(*axes, "mask=causal", "mlflow_experiment=other", device=device.kind)
    assert again.rows[0]["cached"]
    assert again.rows[0]["time_us"] == first.rows[0]["time_us"]
    shutil.rmtree(old / "kernelsweep-cache")
    workdir = old.rename(tmp_path / "new")

    w, i = normal(device, 3, 64, 64), normal(device, 3, 32, 64)
    for name in (ours, again.rows[0]["run_id"], workdir / "out1/kernels/0"):
        kernel = orchestrator.load(name, workdir=workdir)
        assert (kernel.mask == np.tri(64)).all()
        assert_close(kernel(w, i), w.double().tril() @ i.double().mT)
    done = subprocess.run(
        [sys.executable, "-c", LOAD_ALONE, ours, workdir], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.stderr, done.stdout[:12]) == ("", "<spmm(W: flo")
    command.main([ours, "--to=c", f"workdir={workdir}", f"-o{tmp_path}/c"])
    assert "spmm: the norm of out" in packages.run("make", "run", cwd=tmp_path / "c")

    refusals = {
        peer: "only calls that library" if device.kind == "cpu" else "ended as unsupported",
        "0" * 32: "has no run or sweep 000",
        str(tmp_path / "c"): "has neither results.jsonl nor mlflow.db",
    }
    if device.kind == "cpu":
        refusals["latest~1"] = f"2 logged kernels, so name one run:\n  {ours}"
    for name, message in refusals.items():
        with pytest.raises(ValueError, match=message):
            orchestrator.load(name, workdir=workdir)
    with pytest.raises(ValueError, match=r"there is no .*mlflow\.db"):
        orchestrator.load(ours, workdir=tmp_path)
    (workdir / "mlartifacts" / ours / "artifacts/kernel/signature.json").unlink()
    with pytest.raises(ValueError, match="has no kernel to take: backend=tvm gives none"):
        orchestrator.load(ours, workdir=workdir)


def test_tuned_sweeps_once_for_a_shape_and_keeps_the_callers_axes(
    tmp_path, device, monkeypatch, capsys
):
    (workdir := tmp_path / "it's ${here}").mkdir()
    project, mask = Project(workdir, lean=True), np.random.default_rng(0).random((40, 24)) < 0.3
    quick = [*QUICK[:3], "cluster.cpus=1"]
    scores = orchestrator.tuned(
        "sddmm", mask, workdir=workdir, block=8, tuning="none", overrides=quick
    )
    w, i = normal(device, 2, 3, 40, 16), normal(device, 24, 16)
    expected = w.double() @ i.double().mT * torch.tensor(mask, device=device.kind)
    assert_close(scores.to_dense(scores(w, i)), expected)
    said = capsys.readouterr()
    assert (said.out, "is tuning a kernel" in said.err, "[1/1] sddmm: " in said.err) == (
        "",
        True,
        True,
    )
    assert project.statuses() == {}  # It is logged once somebody asks, or the process ends.
    assert orchestrator.results(workdir=workdir).status.tolist() == ["ok"]
    assert project.statuses() == {"FINISHED": 2}
    orchestrator.tuned("sddmm", mask, workdir=workdir, block=8, tuning="none", overrides=quick)(
        w, i
    )
    assert capsys.readouterr() == ("", "")  # From the cache.

    monkeypatch.setattr(SweepCall, "run", lambda call: 1 / 0)  # A second sweep would fail.
    assert_close(scores.to_dense(scores(-w, i)), -expected)
    if device.kind == "cpu":
        assert scores.kernel(w.numpy(), i.numpy()) is scores.kernel(w, i)
    with pytest.raises(ZeroDivisionError):
        scores(w[0], i)
    for arrays, error, message in [
        ((w,), TypeError, "sddmm takes the arrays W, I, and got 1"),
        ((w, i[:, 1:]), ValueError, r"and got W \(2, 3, 40, 16\), I \(24, 15\)"),
        ((w, i.double()), TypeError, "should all be one of float32, float16, bfloat16"),
        ((w, [1]), TypeError, "array 2 should be a NumPy, torch or other DLPack array"),
    ]:
        with pytest.raises(error, match=message):
            scores(*arrays)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"Did you mean stride\?"):
        orchestrator.tuned(mask="strid", workdir=workdir)(w, i)


@pytest.mark.gpu
def test_tuned_attention_and_an_own_kernel_on_a_gpu(tmp_path):
    gpu, keys = packages.support.gpu(), {"workdir": tmp_path, "overrides": QUICK[:3]}
    q, k = normal(gpu, 2, 4, 200, 64), normal(gpu, 2, 2, 200, 64)
    attention = orchestrator.tuned("attention", "causal", tuning="none", **keys)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    expected = sdpa(q.double(), k.double(), k.double(), is_causal=True, enable_gqa=True)
    assert_close(attention(q, k, k), expected)
    keys |= {"op.path": ROOT / "examples/rmsnorm.py"}
    sizes = lambda x, _: {"+op.rows": len(x), "+op.cols": x.shape[1]}  # noqa: E731
    x, weight = normal(gpu, 100, 300), normal(gpu, 300)
    found = orchestrator.tuned("custom", sizes=sizes, **keys)(x, weight)
    assert_close(found, torch.rms_norm(x.double(), [300], weight.double(), 1e-6))
