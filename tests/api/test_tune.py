"""`orchestrator.tune` and `orchestrator.portfolio`, on the workers that stay warm."""

import os
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import orchestrator
from orchestrator.cli import export
from orchestrator.masks.patterns import Absent
from orchestrator.ops.custom.op import Custom
from orchestrator.util import caches
from orchestrator.util.callables import pickled
from tests.e2e.project import QUICK, ROOT, Project
from tests.export.test_folders import imported

BRIEF = (*QUICK[:3], "cluster.cpus=1", "tuning.finalists=2", "measure.max_time=0.05")
STATS = """
void stats(const float* x, const long* rows, float* mean, int* hits, int n) {
#if WAY == 1
  *(volatile int*)0 = 0;
#elif WAY == 2
  no such code;
#elif WAY == 3
  for (volatile int ever = 1; ever;) {}
#endif
  for (int i = 0; i < n - (WAY == 4); i++) {
    mean[i] = (x[rows[i]] + x[rows[i] + 8]) / 2;
    hits[rows[i]] += 1;
  }
}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("tune"), lean=True)


@pytest.fixture(scope="module")
def tune(project):
    return lambda kernel, **keys: orchestrator.tune(
        kernel, **{"overrides": BRIEF, "workdir": project.folder} | keys
    )


def stats_args(seed=0):
    rng = np.random.default_rng(seed)
    x, rows = rng.standard_normal((2, 8), np.float32).T, rng.integers(0, 8, 6)
    mean, hits = np.full(6, time.time(), np.float32), np.zeros(8, np.int32)  # As by np.empty.
    return {"x": x, "rows": rows, "mean": mean, "hits": hits, "n": np.int32(6)}


def stats_reference(x, rows):
    return {"mean": x[rows].mean(1), "hits": np.bincount(rows, minlength=8)}


@pytest.fixture(scope="module")
def stats(project, tune):
    (path := project.folder / "stats.c").write_text(STATS)
    keys = {"outputs": ["mean", "hits"], "reference": stats_reference, "second": stats_args(1)}
    return lambda ways, **more: tune(
        path, **keys | {"args": stats_args()} | more, space={"WAY": ways}
    )


def test_a_crash_a_hang_and_a_compiler_error_cost_one_trial_each(stats):
    args = stats_args()
    before = {name: np.array(value) for name, value in args.items()}
    tuning = stats([1, 2, 0, 3, 4], args=args, overrides=[*BRIEF, "timeout.measure=1"])
    trials = tuning.trials.set_index("WAY").sort_index()
    failures = ["runtime_error", "compile_error", "timeout", "wrong_result"]
    assert (tuning.best, trials.status.tolist()) == ({"WAY": 0}, ["ok", *failures])
    for way, cause in enumerate(["Segmentation", "stats.c:6", "took over", "mean[5] is nan"], 1):
        assert cause in trials.error[way]
    assert trials.time_us.notna().tolist() == [True, *[False] * 4]
    assert all((before[name] == args[name]).all() for name in args)


def test_the_winner_is_logged_cached_loaded_and_exported(project, stats):
    first = stats([0, 5], baseline=stats_reference)
    assert first.speedup > 1
    assert first.note is None
    row = orchestrator.results(workdir=project.folder).iloc[0]
    assert (row.run_id, row.backend, row.kernel_params) == (first.run_id, "c", first.best)
    again = stats([0, 5], baseline=stats_reference, args=stats_args() | {"mean": np.ones(6, "f")})
    assert (again.time_us, again.results.cached[0]) == (first.time_us, True)
    assert again.run_id == first.run_id

    args = stats_args(2)
    right = stats_reference(args["x"], args["rows"])
    first.kernel(*args.values())
    mean, hits = orchestrator.load(first.run_id, project.folder)(
        args["x"], args["rows"], args["hits"]
    )
    assert args["mean"].tolist() == mean.tolist() == pytest.approx(right["mean"])
    assert hits.tolist() == (2 * right["hits"]).tolist()

    folder, here = project.folder / "exported", f"--workdir={project.folder}"
    export.main([first.run_id, "--to=torch", "--name=own_stats", f"-o{folder}", here])
    subprocess.run(["make", "-j2"], cwd=folder, check=True, capture_output=True)
    x, hits = torch.tensor(np.ascontiguousarray(args["x"])), torch.zeros(8, dtype=torch.int32)
    mean = imported(folder, "own_stats").run(x, torch.tensor(args["rows"]), hits)
    assert (mean.tolist(), hits.tolist()) == (args["mean"].tolist(), right["hits"].tolist())
    assert "with strides of [1, 8] elements" in (folder / "own_stats.h").read_text()


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        (
            {"args": stats_args() | {"n": 6.5}, "second": None},
            ValueError,
            "takes int as argument 5",
        ),
        ({"reference": lambda x: x.nothing}, ValueError, "reference raised AttributeError"),
        ({"outputs": ["mean", "hit"]}, ValueError, "stats.c: outputs or scratch has hit"),
        ({"restrictions": []}, TypeError, "no keyword restrictions. It has args, outputs"),
        (
            {"args": lambda batch=6: stats_args() | {"n": batch + 0.5}, "second": None},
            ValueError,
            "6.5",
        ),
        ({"strategy": "best"}, ValueError, "tuning.strategy=best"),
        ({"ways": [2]}, RuntimeError, "with WAY=2: compile_error: .*stats.c:6"),
    ],
)
def test_bad_input_and_a_kernel_that_never_works_raise(stats, keys, error, message):
    with pytest.raises(error, match=message):
        stats(**{"ways": [0, 5]} | keys)


def test_a_callable_without_a_reference_within_a_budget(project, tune, device):
    def scale(x, config):
        x *= 2 if config["HOW"] != "wrong" else 3

    x = torch.arange(6.0, device=device.kind)
    space = [{"HOW": how} for how in ("right", "wrong", "${also} right", "untried")]
    tuning = tune(scale, args={"x": x}, outputs="x", space=space, trials=3, strategy="exhaustive")
    assert tuning.trials.status.tolist() == ["ok", "wrong_result", "ok"]
    assert "there is no reference, so the outputs of HOW=right stand in" in tuning.note
    assert x.sum() == 15
    assert orchestrator.load(tuning.run_id, project.folder)(x) is x
    assert x.sum() == 30
    with pytest.raises(Exception, match="a Python callable, which only load takes"):
        export.main([tuning.run_id, "--to=c", f"--workdir={project.folder}"])


def test_a_job_carries_neither_the_arrays_nor_what_the_functions_capture():
    x = np.zeros(2**18)
    names = {"kernel": lambda out: x, "args": {"out": x}, "OUTPUTS": "out"}
    op = Custom(path="it", callable=pickled(names, "it"), seq_len=1, batch=1, heads=1, head_dim=1)
    problem = op.problem(Absent(), "float32")
    assert len(pickle.dumps(problem)) < 2**13 < x.nbytes < len(problem.op.attachment.content)


LOCKED = """
import threading

class Compiled:
    def __init__(self, function):
        self.function, self.lock = function, threading.Lock()
    def __call__(self, *arrays):
        return self.function(*arrays)

@Compiled
def double(x):
    return 2 * x
"""


def test_what_cannot_be_pickled_is_imported_from_its_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "locked.py").write_text(LOCKED)
    double = imported(tmp_path, "locked").double
    first = pickled(lambda x: double(x), "it")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(4))"
    done = subprocess.run(
        [sys.executable, "-c", code], input=first.payload, cwd=tmp_path, stdout=-1
    )
    assert (done.stdout, [module.name for module in first.imports]) == (b"8\n", ["locked"])
    (tmp_path / "locked.py").write_text(LOCKED.replace("2 *", "3 *"))
    caches.forget()
    assert pickled(lambda x: double(x), "it").key != first.key
    lock = threading.Lock()
    with pytest.raises(Exception, match="cannot be sent to a worker"):
        pickled(lambda: lock, "it")


# Each way is 30 times as slow outside its range, and the second is wrong at 77.
BY_SIZE = """
void add(const float* x, float* out, int n) {
  for (volatile int spin = (n < 50) == BIG ? 90000 : 3000; spin; spin--) {}
  for (int i = 0; i < n; i++) out[i] = x[i] + 1 + (BIG && n == 77);
}
"""
SIZED = """
import numpy as np
kernel, SIZES, SPACE, OUTPUTS = "add.c", {"n": 8}, {"BIG": [0, 1]}, ["out"]
args = lambda n, rng: {"x": rng.random(n, np.float32), "out": np.empty(n, np.float32), "n": n}
reference = lambda x: x + 1
"""


def test_a_sweep_of_sizes_gives_a_portfolio_through_both_doors(project, tune):
    (project.folder / "add.c").write_text(BY_SIZE)
    (project.folder / "add.py").write_text(SIZED)
    exec(SIZED, names := {})
    keys = {"args": names["args"], "reference": names["reference"], "space": names["SPACE"]}
    tuning = tune(project.folder / "add.c", outputs=["out"], sizes={"n": [8, 16, 128]}, **keys)
    own = f"op.path={project.folder / 'add.py'}", "+op.n=8,16,128", "tuning=full", *BRIEF
    assert project.sweep("op=custom", *own).column("backend") == ["c"] * 3
    assert tuning.best == {"BIG": 0}
    assert tuning.trials[["n", "BIG"]].to_numpy().tolist()[-1] == [128, 1]
    for found in (tuning.kernel, orchestrator.portfolio(workdir=project.folder)):
        assert found.configs == [{"BIG": 0}, {"BIG": 1}]
        assert found.table[["config", "loss"]].to_numpy().tolist() == [[0, 0], [0, 0], [1, 0]]
        assert found.table.held_out_loss.tolist() == [0, 0, found.held_out_loss]
        assert found.held_out_loss > 2
        assert found.config(n=77) == {"BIG": 1}
        x, out = np.ones((2, 77), np.float32)
        assert found(x).tolist() == found(x, out, 77).tolist() == out.tolist() == [2] * 77
    with pytest.raises(ValueError, match="the sizes are n, and not m"):
        found.kernel(m=3)


def test_a_users_sparse_kernel_lands_on_the_curve_beside_ours(project):
    (project.folder / "examples").symlink_to(ROOT / "examples")
    small = "seq_len=64", "mask.sparsity=0.5,0.75", "tuning=none", "heads=1"
    outcome = project.sweep("+experiment=own_spmm", *small)
    assert (outcome.code, outcome.column("backend")) == (0, ["c", "tvm"] * 2)
    assert outcome.column("sparsity") == [0.5, 0.5, 0.75, 0.75]
    assert all(outcome.column("speedup"))
    with pytest.raises(ValueError, match="should be a logged sweep of op=custom"):
        orchestrator.portfolio(workdir=project.folder)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("stats", marks=pytest.mark.full),
        pytest.param("row_max", marks=pytest.mark.full),
        pytest.param("stencil", marks=pytest.mark.gpu),
    ],
)
def test_the_examples_run(tmp_path, name):
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ['PYTHONPATH']}"}
    command = [sys.executable, ROOT / f"examples/tune/{name}.py"]
    assert b"Tuning(best={" in subprocess.check_output(command, cwd=tmp_path, env=env)


@pytest.mark.gpu
def test_a_wild_cuda_kernel_costs_one_trial_and_the_winner_is_exported(project, tune):
    source = """template <int FAR> __global__ void twice(const float* x, float* out, double by) {
      out[threadIdx.x + ((long)FAR << 38)] = x[2 * threadIdx.x] * by; }"""
    (path := project.folder / "twice.cu").write_text(source)
    x = torch.randn(64, device="cuda")[::2]
    args, keys = {"x": x, "out": torch.empty(32), "by": 2}, {"grid": 1, "block": 32}
    tuning = tune(
        path, args=args, outputs="out", space={"FAR": [1, 0]}, reference=lambda x: 2 * x, **keys
    )
    assert tuning.trials.set_index("FAR").status.to_dict() == {0: "ok", 1: "runtime_error"}
    assert torch.equal(tuning.kernel(x), 2 * x)
    folder, here = project.folder / "twice", f"--workdir={project.folder}"
    export.main([tuning.run_id, "--to=torch", "--name=own_twice", f"-o{folder}", here])
    subprocess.run(["make", "cubins", "all"], cwd=folder, check=True)
    assert torch.equal(imported(folder, "own_twice").run(x.contiguous()), 2 * x)
