import multiprocessing
import subprocess
import sys
import zipfile

import pytest
import yaml

from tests.e2e.forked import command_in
from tests.e2e.project import HERE, ROOT, Project


@pytest.fixture(scope="module")
def forks():
    """A new interpreter for each message would take a minute in all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.e2e.forked"])
    return context


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seq_len=-1", "seq_len=-1: should be greater than 0"),
        ("-m seq_len=128,abc", "seq_len=abc: should be a valid integer"),
        ("-m block=16,0", "block=0: should be greater than 0"),
        ("mask=nope", "mask=nope: choose from bigbird, causal, columns, deepspeed, dense,"),
        ("-m mask=fixed,strid", "Did you mean stride?"),
        ("device=cuda", "device=cuda: no NVIDIA GPU was found"),
        ("op=expr", "op.path or op.text needs a value"),
        ("op=conv2d op.groups=5", "groups=5 should divide both the 3 and 64 channels"),
        ("device=tpu", "device=tpu: should be 'auto', 'cpu', 'cuda' or 'rocm'"),
        ("seqlen=4", "Did you mean seq_len?"),
        ("-m seqlen=4,8", "Did you mean seq_len?"),
        ("-m mask=random,fixed mask.seed=0,1", "mask.seed: mask=fixed has local, global"),
        ("-m mask=random mask.sparsity=0.5,50", "mask.sparsity=50: should be less than or equal"),
        ("+mask.colour=red", "unknown key mask.colour"),
        ("seq_len=1,2", "--multirun"),
        ("-m seq_len=range(8,4)", "gives no values"),
        ("-m seq_len=interval(1,9)", "does not support sweep type"),
        ("-m cache=use,refresh", "cache holds for the whole sweep"),
        ("seq_len=${nothing}", "nothing"),
        ("seq_len=1000000 block=1", "the limit is 67,108,864"),
        ("measure.threads=9999", "measure.threads=9999"),
        ("mask._target_=no.Such", "mask._target_=no.Such: cannot be imported"),
        ("mask._target_=os.system", "should be a complete MaskSource class"),
        ("workdir=/dev/null/x", "cannot make workdir"),
        ("cluster=ray cluster.address=nonsense", "expected the head's HOST:PORT"),
        ("nonsense", "nonsense"),
        ("-m hydra.job.env_copy=[NO_SUCH]", "env_copy has NO_SUCH, which is not set"),
        ("-m --cfg=job", "Only one of --run, --multirun, --cfg"),
        ("--cfg=job --info", "Only one of --run, --multirun, --cfg"),
        ("--resolve", "in conjunction with --cfg"),
        ("device_model=H100", "device_model=H100: no node has that; there is "),
        ("-m seq_len=range(1,1000000000000)", "sweep.max_points is 100,000"),
        ("-m seq_len=shuffle(range(1,1000000000000))", "sweep.max_points is 100,000"),
        ("-m seq_len=range(1,999) block=range(1,999)", "the sweep has 996,004 points"),
        ("-m seq_len=range(999,-1,-1)", "seq_len=0: should be greater than 0"),
        ("-m seq_len=1,2 block=1,2,3 sweep.zip=[seq_len,block]", "seq_len has 2, block has 3"),
        ("-m seq_len=1,2 sweep.zip=[seq_len,blok]", "sweep.zip has blok, which is not swept"),
        ("sweep.zip=[seq_len,block]", "sweep.zip needs a sweep"),
        ("-m +experiment=large +model=bert", "model=bert: sweep.named.model has bert_large,"),
        ("-m seq_len=1,2 sweep.where=seq_len>2", "sweep.where rules out every one"),
        ("-m seq_len=1,2 sweep.where=mask==fixed", "has no key fixed (a text needs quotes)"),
        ("-m seq_len=1,2 sweep.seconds=1,2", "sweep.seconds holds for the whole sweep"),
        ("sweep.seconds=soon", "sweep.seconds: should be seconds, or a time such as"),
        ("-m sweep.search.trials=3 sweep.search.maximize=joy", "joy is no figure"),
        ("-m sweep.search.maximize=speedup", "a search needs sweep.search.trials"),
        ("-m mask=file,fixed", "mask.path needs a value"),
        ("mask=file mask.path=no.npy", "mask file no.npy: cannot read"),
        ("weight_mask=random", "op=sddmm has no weight_mask: use op=masked_matmul"),
        ("op=attention op.kv_heads=2", "op.kv_heads=2: should divide the 3 query heads"),
        ("op=custom op.path=no.py", "op.path=no.py: cannot read it"),
        ("tuning=full tuning.strategy=best", "should be 'auto', 'exhaustive', 'random',"),
        ("plan=cubes plan.granularity=0", "plan.granularity=0: should be 'auto' or 'search', or"),
    ],
)
def test_bad_input_gets_one_message_before_ray_starts(forks, tmp_path, arguments, message):
    conf = f"--config-dir={HERE / 'conf'}"
    flags, keys = ([a for a in arguments.split() if (a == "-m") == f] for f in (True, False))
    command = forks.Process(target=command_in, args=(tmp_path, [conf, *flags, "heads=3", *keys]))
    command.start()
    command.join()
    stdout, stderr = ((tmp_path / name).read_text() for name in ("1", "2"))
    assert (command.exitcode, stdout, "Traceback" in stderr) == (2, "", False)
    assert stderr.startswith("error: ")
    assert message in stderr
    assert not (tmp_path / "mlflow.db").exists()


def test_help_and_cfg(tmp_path):
    project = Project(tmp_path)
    assert "mask: bigbird, causal, columns, deepspeed, dense," in project.run("--help").stdout
    shown = project.run("mask=fixed", "seq_len=77", "--cfg", "job", "--resolve")
    config = yaml.safe_load(shown.stdout)
    assert (config["op"]["m"], config["mask"]["global"], shown.notes) == (77, 1, [])


def test_the_sweep_grammar_with_values_that_need_no_device(tmp_path):
    axes = ("mask=glob(*,exclude=[columns])", "seq_len=range(32,96,32)", "+k=choice(8,9)")
    outcome = Project(tmp_path, lean=True).sweep("dtype=float16", *axes, "op.k=${k}")
    needs_a_value = {"deepspeed", "file", "function"}
    assert "glob leaves out mask=deepspeed (needs mask.path), mask=file" in outcome.stderr
    assert [(row["mask"], row["op.n"], row["op.k"]) for row in outcome.rows] == [
        (mask, n, k)
        for mask in sorted({path.stem for path in (ROOT / "conf/mask").iterdir()} - needs_a_value)
        for n in (32, 64)
        for k in (8, 9)
    ]


def test_the_wheel_runs_an_experiment_from_an_empty_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site, folder = tmp_path / "site", tmp_path / "empty"
    folder.mkdir()
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    (points,) = site.glob("*.dist-info/entry_points.txt")
    assert "kernelsweep = orchestrator.cli:main" in points.read_text()
    code = f"import orchestrator.cli as c; assert c.__file__.startswith('{site}'); c.main()"
    script = tmp_path / "kernelsweep"
    script.write_text(code)
    project = Project(folder, command=(sys.executable, script), path=site, lean=True)
    project.env["PYTHONDONTWRITEBYTECODE"] = ""  # As after an install.
    keys = "cluster=local", "seq_len=128", "block=16", "plan=tiles"
    outcome = project.run("+experiment=sparsity_curve", *keys)
    assert outcome.column("status") == ["ok"] * 6
    assert outcome.column("sparsity")[:4] == [0, 0.25, 0.5, 0.75]
    plots = project.artifacts(project.parent_of(outcome).info.run_id) / "plots"
    assert (plots / "speedup_vs_sparsity.png").exists()
