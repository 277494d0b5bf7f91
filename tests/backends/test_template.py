"""The shipped templates, their profilers as programs, and a user's own."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from orchestrator.backends.template.backend import Template
from orchestrator.backends.template.rendering import UserTemplate
from orchestrator.export.standalone import standalone_files
from orchestrator.masks.patterns import Absent
from orchestrator.planning.planners import Tiles
from orchestrator.util.errors import StageError, Status, UsageError
from tests import dense, products, support
from tests.dense import ROWS

ROOT = Path(__file__).parents[2]
TEMPLATE = Template()
SDDMMS = {
    name: case
    for name, case in products.CASES.items()
    if not TEMPLATE.unsupported(case.problem("float32"), support.cpu())
}
COPY = """\
size_t workspace_bytes(const Args&) { return 8; }
void launch(const Args& a) {
  BODY
}
"""


def posed(op, dtype="float32"):
    return op.problem(Absent(), dtype)


@pytest.mark.parametrize("name", ROWS)
def test_layernorm_and_softmax_are_right(name, device):
    dtypes = support.dtypes_of(device)
    dense.agrees(ROWS[name], device, dtypes[list(ROWS).index(name) % len(dtypes)], TEMPLATE)


@pytest.mark.parametrize("name", SDDMMS)
def test_sddmm_is_right(name, device):
    number, dtypes = list(SDDMMS).index(name), support.dtypes_of(device)
    configs = list(TEMPLATE.space(SDDMMS[name].problem("float32"), device, Tiles()))
    plan, params = ("tiles", "dense")[number % 4 == 3], configs[7 * number % len(configs)]
    products.agrees(SDDMMS[name], plan, device, dtypes[number % len(dtypes)], TEMPLATE, **params)


def profiler(folder, problem, device, backend=TEMPLATE):
    """Built by the command in its first comment. Returns the arguments in its second."""
    source = backend.generate(problem, device, Tiles(), {}).source
    build, run = (line.partition(":")[2] for line in source.splitlines()[:2])
    (name,) = (word for word in shlex.split(build) if word.startswith("profiler."))
    (folder / name).write_text(source)
    subprocess.run(["env", *shlex.split(build)], cwd=folder, check=True)
    return run.split()[1:]


def started(folder, *arguments):
    return subprocess.run([folder / "profiler", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["layernorm", "sddmm"])
def test_a_profiler_prints_its_figures_and_refuses_bad_arguments(name, device, tmp_path):
    dtype = support.dtypes_of(device)[0]
    problem = (
        support.problem(dtype=dtype) if name == "sddmm" else posed(ROWS["layernorm, ragged"], dtype)
    )
    first, *others = profiler(tmp_path, problem, device)
    found = [started(tmp_path, size, *others).stdout for size in (first, "600")]
    (few, short), (many, long) = (
        re.fullmatch(r"WS:(\d+)\nTIME:(\S+)\n", text).groups() for text in found
    )
    assert min(float(short), float(long)) > 0
    packs = (name, device.kind) == ("sddmm", "cpu")
    assert (int(few), int(many)) == ((3 * 128 * 64 * 4, 600 * 128 * 64 * 4) if packs else (0, 0))
    bad = [[], others, ["0", *others], ["-3", *others], ["1x", *others], ["", *others]]
    bad += [[str(2**30)] * (1 + len(others)), [first, *others, "1"]]
    for arguments in bad + ([[first, "64", *others[1:]]] if name == "sddmm" else []):
        done = started(tmp_path, *arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert re.fullmatch(r"usage: \S+ (ROWS COLS|BATCH M N K)  \(.+\)\n", done.stderr)


@pytest.mark.parametrize(
    ("compiler", "arch", "name", "dtype"),
    [
        ("nvcc", "sm_90", "layernorm, ragged", "bfloat16"),
        ("nvcc", "sm_90", "softmax, long", "float32"),
        ("nvcc", "sm_90", "sddmm", "float16"),
        pytest.param("hipcc", "gfx90a", "layernorm, stats", "bfloat16", marks=pytest.mark.full),
        pytest.param("hipcc", "gfx90a", "softmax, long", "float16", marks=pytest.mark.full),
    ],
)
def test_a_gpu_s_profiler_builds_and_checks_its_calls(compiler, arch, name, dtype, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    problem = support.problem(dtype=dtype) if name == "sddmm" else posed(ROWS[name], dtype)
    done = started(tmp_path, *profiler(tmp_path, problem, support.gpu_model(arch)))
    assert "TIME:" in done.stdout or re.match(r"error: (cuda|hip)GetDevice.*: \w", done.stderr)
    assert done.returncode == (not done.stdout)


def own(tmp_path, body="", text=None, name="it.cpp.j2", **keys):
    (tmp_path / name).write_text(text or COPY.replace("BODY", body))
    return Template(path=str(tmp_path / name), **keys)


def test_the_example_s_instances_are_checked_or_decline(monkeypatch):
    monkeypatch.chdir(ROOT)
    backend = Template(**yaml.safe_load(Path("experiments/instances.yaml").read_text())["backend"])
    problem, device = posed(dense.matmul(16, 32, 9)), support.cpu()
    first, *_, last = backend.space(problem, device, Tiles())
    assert first == backend.generate(problem, device, Tiles(), {}).params
    dense.agrees(problem.op, device, "float32", backend, **first)
    declined = support.checked(problem, device, support.runnable(problem, device, backend, **last))
    assert (declined.status, "must divide" in declined.message) == (Status.UNSUPPORTED, True)
    assert "takes .cu" in backend.unsupported(problem, support.gpu_model("sm_90"))


def test_a_convolution_s_template_gets_its_sizes(tmp_path):
    op = dense.conv((1, 1), (9, 12), kernel=1, stride=[2, 3], padding=0)
    body = """for (int at = 0; at < a.batch * a.out_height * a.out_width; ++at) {
      const int x = at % a.out_width, y = at / a.out_width % a.out_height;
      const int b = at / a.out_width / a.out_height;
      a.O[at] = a.W[0] * a.X[(b * a.height + y * {{ op.stride[0] }}) * a.width + x * {{ step }}];
    }"""
    dense.agrees(op, support.cpu(), "float32", own(tmp_path, body, space={"step": [3]}))


def test_writing_past_the_workspace_is_a_wrong_result(tmp_path):
    problem, device = posed(ROWS["softmax, short"]), support.cpu()
    backend = own(tmp_path, "static_cast<char*>(a.workspace)[8] = 0;")
    failure = support.checked(problem, device, support.runnable(problem, device, backend))
    assert (failure.status, "outside its workspace" in failure.message) == (
        Status.WRONG_RESULT,
        True,
    )


def test_values_reach_the_compiler_as_they_are(tmp_path):
    nasty = tmp_path / f"a b; $(touch {tmp_path}/ran)`touch ran`'".replace("/", "_")
    nasty.mkdir()
    (nasty / "own.h").write_text('static_assert(sizeof WORDS == sizeof "$HOME; x");')
    text = '#include "own.h"\n' + COPY.replace("BODY", "")
    backend = own(tmp_path, text=text, includes=[str(nasty)], flags=['-DWORDS="$HOME; x"'])
    problem = posed(ROWS["softmax, short"])
    build = support.runnable(problem, support.cpu(), backend).build
    summary = standalone_files(problem, build, 1.0, [])["summary.json"]
    assert json.loads(summary)["dimensions"] == {"rows": 300, "cols": 3}
    command = shlex.split(build.files["profiler.cpp"].decode().splitlines()[0])
    assert {f"-I{nasty}", '-DWORDS="$HOME; x"'} <= set(command)
    for arch in ("sm_90", "gfx90a"):  # These compilers have a shell inside.
        with pytest.raises(UsageError, match="through a shell"):
            Template(flags=["-DX=$(touch ran)"]).unsupported(problem, support.gpu_model(arch))


def test_an_edited_included_template_is_another_back_end(tmp_path):
    keys = []
    for part in "112":
        (tmp_path / "part.j2").write_text(part)
        UserTemplate.read.cache_clear()
        keys.append(own(tmp_path, "{% include 'part.j2' %}").key)
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("body", "keys", "message"),
    [
        ("{% if %}", {}, "it.cpp.j2, line 3: Expected an expression"),
        ("\n{{ tile }}", {}, "it.cpp.j2, line 4: UndefinedError: 'tile' is undefined; there is op"),
        ("{% include 'gone.j2' %}", {}, "includes gone.j2: cannot read it"),
        ("", {"includes": ["/no/such"]}, "backend.includes has /no/such, which is not a folder"),
        ("", {"space": {"dtype": [1]}}, "backend.space has dtype"),
    ],
)
def test_a_faulty_template_is_bad_input(body, keys, message, tmp_path):
    with pytest.raises(UsageError, match=re.escape(message)):
        own(tmp_path, body, **keys).unsupported(posed(ROWS["softmax, short"]), support.cpu())


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({}, Status.COMPILE_ERROR, r"it\.cpp\.j2:3:\d+: error: .*nothing"),
        ({"compiler": "no-such-cc"}, Status.UNSUPPORTED, "no-such-cc was not found"),
    ],
)
def test_a_failed_build_names_its_cause(keys, status, message, tmp_path):
    with pytest.raises(StageError, match=message) as raised:
        support.runnable(
            posed(ROWS["softmax, short"]), support.cpu(), own(tmp_path, "nothing;", **keys)
        )
    assert (raised.value.failure.status, raised.value.failure.transient) == (status, bool(keys))
