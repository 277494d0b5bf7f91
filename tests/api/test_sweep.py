"""`orchestrator.sweep`, on the workers that it keeps warm."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import psutil
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from torch.nn.attention.flex_attention import create_block_mask

import orchestrator
from orchestrator.cli import export
from tests import packages
from tests.e2e.project import QUICK, ROOT, Project
from tests.export.test_folders import imported
from tests.nn.reference import defined
from tests.support import is_alive, wait_for

SMALL = {"seq_len": 32, "head_dim": 8, "heads": 2, "device": "cpu", "overrides": QUICK[:3]}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, lean=True)


@pytest.fixture
def sweep(project):
    return lambda **keys: orchestrator.sweep(**SMALL | keys, workdir=project.folder)


def product(w, i):
    return w @ i.mT


def test_a_list_is_an_axis_and_the_frame_is_that_of_results(project, sweep):
    frame = sweep(op="softmax", backend=["tvm", "numpy"], **{"op.shape": (4, 24)})
    assert frame[["backend", "status"]].to_numpy().tolist() == [["tvm", "ok"], ["numpy", "ok"]]
    assert frame["op.shape"].tolist() == [[4, 24]] * 2
    logged = orchestrator.results(workdir=project.folder)
    assert (frame.equals(logged), frame.attrs) == (True, logged.attrs)
    assert project.statuses() == {"FINISHED": 3}
    assert len(list(project.folder.glob("multirun/*/*/results.csv"))) == 1
    x = np.ones((4, 24), np.float32)
    assert orchestrator.load(frame.run_id[0], project.folder)(x) == pytest.approx(x / 24)


def test_masks_are_arrays_functions_paths_and_names(project, sweep):
    np.save(path := project.folder / "lower.npy", np.tri(32))
    width = 3
    masks = [np.tri(32) > 0, torch.eye(32), lambda _, i, j: abs(i - j) < width, path, "causal"]
    frame = sweep(mask=masks, backend=product)
    assert frame["mask"].tolist() == ["array", "array_2", "lambda", "file", "causal"]
    assert set(frame.status) == {"ok"}
    assert ((1 - frame.sparsity) * 32**2).round().tolist() == [528, 32, 154, 528, 528]
    width = 1  # The same lambda now gives the second mask.
    assert sweep(mask=masks[2], backend=product).time_us[0] == frame.time_us[1]


def test_flex_attentions_masks_and_planning_in_the_call(project, sweep):
    lengths = torch.tensor([32, 5])

    def unpadded(b, h, q_idx, kv_idx):
        return kv_idx < lengths[b]

    kept = (torch.arange(32) < lengths[:, None]).view(2, 1, 1, 32)
    masks = [unpadded, create_block_mask(unpadded, 2, None, 32, 32, "cpu", BLOCK_SIZE=8), kept]
    frame = sweep(op="attention", batch=2, mask=masks, plan="device", backend=["tvm", "numpy"])
    assert frame["mask"].unique().tolist() == ["unpadded", "BlockMask", "array"]
    assert frame.status.tolist() == ["ok", "unsupported"] * 3
    assert set(frame.sparsity) == {1 - 37 / 64}
    kernel, (q, k, v) = (
        orchestrator.load(frame.run_id[0], project.folder),
        torch.randn(3, 2, 2, 32, 8),
    )
    assert (kernel.mask == kept.numpy()).all()
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, kept)
    torch.testing.assert_close(kernel(q, k, v), expected)


def test_attentions_backward_pass_is_tuned_loaded_and_exported(project, sweep):
    keys = {"op": "attention", "mask": "causal", "op.pass": "backward", "plan": "tiles"}
    frame = sweep(**keys, tuning="full", **{"tuning.trials": 2})
    assert frame[["name", "status", "trials"]].to_numpy().tolist() == [
        ["attention_backward causal seq_len=32", "ok", 2]
    ]
    *qkv, weights = (torch.randn(1, 2, 32, 8, requires_grad=True) for _ in range(4))
    out, lse = defined(*qkv, torch.ones(32, 32, dtype=torch.bool).tril())
    inputs = [x.detach().float() for x in (*qkv, out, lse, weights)]
    wanted = torch.autograd.grad(out, qkv, weights.double())
    torch.testing.assert_close(orchestrator.load(frame.run_id[0], project.folder)(*inputs), wanted)
    folder = project.folder / "it"
    export.main([frame.run_id[0], f"--workdir={project.folder}", "--to=torch", f"-o{folder}"])
    packages.run("make", "-j2", cwd=folder)
    torch.testing.assert_close(imported(folder, "attention_backward").run(*inputs), wanted)


def test_a_callable_is_checked_timed_and_cached_by_what_it_captures(project, sweep):
    keep = np.tri(32, dtype=np.float32)

    def masked(w, i):
        return (w * keep) @ i.mT

    def in_torch(w, i):
        return torch.matmul(w.tril(), i.mT)

    keys = {"op": "spmm", "mask": keep > 0}
    backends = [masked, in_torch, product, lambda w, i: os.abort(), lambda w, i: 1 / 0]
    frame = sweep(backend=backends, **keys)
    assert frame.backend.tolist() == ["masked", "in_torch", "product", "lambda", "lambda_2"]
    assert frame.status.tolist() == ["ok", "ok", "wrong_result", *["runtime_error"] * 2]
    assert (frame.speedup[:2] > 0).all()
    assert ("Aborted" in frame.error[3], "ZeroDivisionError" in frame.error[4]) == (True, True)
    assert "def masked" in (project.artifacts(frame.run_id[0]) / "kernel/call.py").read_text()

    assert sweep(backend=masked, **keys).cached[0]
    keep[0, 0] = 0
    assert sweep(backend=masked, **keys).status[0] == "wrong_result"


def test_workers_stay_warm_until_a_module_that_they_import_is_edited(project, sweep, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    log = project.folder / "pids"

    def kernel(w, i):
        import own

        log.write_text(str(os.getpid()))
        return w @ i.mT * own.GAIN

    def run(gain, seq_len):
        (project.folder / "own.py").write_text(f"GAIN = {gain}")
        return sweep(backend=kernel, seq_len=seq_len).status[0], log.read_text()

    first, second, edited = run(1, 16), run(1, 24), run(22, 24)
    assert first == second == ("ok", first[1])
    assert (edited[0], is_alive(int(first[1]))) == ("wrong_result", False)


def test_it_runs_under_a_notebooks_loop_and_beside_the_callers_hydra(sweep, tmp_path):
    (tmp_path / "mine.yaml").write_text("seq_len: mine")

    async def cell():
        return sweep(backend=product)

    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        callers = GlobalHydra.instance().hydra
        assert asyncio.run(cell()).status.tolist() == ["ok"]
        assert GlobalHydra.instance().hydra is callers
        assert OmegaConf.to_container(hydra.compose("mine")) == {"seq_len": "mine"}


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"seqlen": 4}, ValueError, r"Did you mean seq_len\?"),
        ({"block": [16, 0]}, ValueError, "block=0: should be greater than 0"),
        ({"block": []}, ValueError, r"block=\[\] gives no values"),
        ({"block": {1, 2}}, ValueError, "a config cannot hold"),
        ({"backend": 3}, TypeError, "backend should be a back end's name or a callable"),
        ({"mask": 3}, TypeError, "mask should be a pattern's name, a path, a function"),
        ({"mask": lambda _, i, j: 1 / 0}, ValueError, r"lambda, line \d+: ZeroDivisionError"),
        ({"overrides": "block=4"}, TypeError, "overrides should be a list"),
        ({"cluster": "nowhere"}, ValueError, "cluster=nowhere: choose from"),
    ],
)
def test_bad_input_is_named_before_anything_is_logged(project, sweep, keys, error, message):
    with pytest.raises(error, match=message):
        sweep(**keys)
    assert not (project.folder / "mlartifacts").exists()


def test_layernorms_stats_reach_load_and_the_exports(project, sweep, device):
    keys = {"op.stats": True, "op.shape": (6, 40), "dtype": "float32", "device": device.kind}
    frame = sweep(op="layernorm", backend=["tvm", "torch"], **keys)
    assert (frame.status.tolist(), (frame.speedup > 0).all()) == (["ok", "ok"], True)
    x, gamma, beta = (torch.randn(shape, device=device.kind) for shape in ((6, 40), 40, 40))
    out, mean, rstd = torch.native_layer_norm(x, [40], gamma, beta, 1e-5)
    kernel = orchestrator.load(frame.run_id[0], project.folder)
    assert list(kernel.outputs) == ["O", "mean", "rstd"]

    folder, source = project.folder / "it", (frame.run_id[0], f"--workdir={project.folder}")
    export.main([*source, "--to=torch", f"--name=stats_{device.kind}", f"-o{folder}"])
    packages.run("make", "-j2", cwd=folder)
    for call in (kernel, imported(folder, f"stats_{device.kind}").run):
        torch.testing.assert_close(call(x, gamma, beta), (out, mean[:, 0], rstd[:, 0]))
    export.main([*source, "--to=c", f"-o{folder}_c"])
    assert "the norm of rstd is" in packages.run("make", "-j2", "run", cwd=f"{folder}_c")


APP = """
import sys, time, hydra, orchestrator
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base="1.3")
def main(config):
    keys = {"mask": lambda _, i, j: j <= i, "device": "cpu", "overrides": list(config.quick)}
    def kernel(w, i):
        time.sleep(config.sleep and open("started", "w").close() or config.sleep)
        return w @ i.mT
    frame = orchestrator.sweep(seq_len=[16, 24], backend=kernel, cluster=config.cluster, **keys)
    print(*frame.status, frame.run_id.notna().all(), HydraConfig.get().job.name)
    print(*{"ray", "mlflow", "tvm"} & sys.modules.keys())

main()
"""


def app(folder, cluster, sleep=0):
    (folder / "app.py").write_text(APP)
    quick = ",".join(f"'{text}'" for text in (*QUICK, "cluster.cpus=1"))
    keys = f"+cluster={cluster}", f"+sleep={sleep}", f"+quick=[{quick}]"
    env = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}"}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    try:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "app.py", *keys], cwd=folder, env=env, **pipes)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_hydra_app_sends_its_callables_to_ray_and_imports_none_of_it(project):
    stdout, stderr = app(project.folder, "local").communicate(timeout=200)
    assert (stderr, stdout.splitlines()[-2:]) == ("", ["ok ok True app", ""])
    assert project.statuses() == {"FINISHED": 3}


def test_an_interrupted_script_ends_with_all_of_its_processes(project):
    with app(project.folder, "none", sleep=600) as script:
        try:
            wait_for(Path(project.folder, "started").exists)
            family = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in script.communicate(timeout=60)[1]
    wait_for(lambda: not any(is_alive(one.pid) for one in family), 10)
    assert project.statuses()["RUNNING"] == 0


def test_attention_finds_the_order_of_a_mask_that_has_no_empty_block(tmp_path):
    tokens = np.random.default_rng(0).permutation(512)
    kept = abs(tokens[:, None] - tokens) < 20
    overrides = ["plan.reorder=auto,never", "measure.max_time=0.01"]
    keys = {"op": "attention", "mask": kept, "heads": 2, "plan": "tiles", "device": "cpu"}
    frame = orchestrator.sweep(**keys, overrides=overrides, workdir=tmp_path)
    assert list(frame.status) == ["ok", "ok"]
    assert list(frame.reordered_parts) == [1, 0]
    assert ["no empty" in str(note) for note in frame.note] == [False, True]
