"""The modules that a user's Python file imports: whose they are, their keys, and their travel."""

import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.triton.backend import Triton
from orchestrator.masks.patterns import Absent
from orchestrator.ops.custom.op import Custom
from orchestrator.ops.expr import Expr
from orchestrator.ops.user import KernelFile
from orchestrator.util import sources, working_dir
from orchestrator.util.errors import UsageError
from orchestrator.util.files import write_files
from orchestrator.util.sources import bundle
from orchestrator.util.sources.bundle import ModuleText
from tests import support

SIZES = {"seq_len": 8, "batch": 1, "heads": 1, "head_dim": 8}
# Each gives `value()`, which is 7 by way of a module that has `N = 7`.
WAYS = {
    "beside": ("from helper import N\nvalue = lambda: N", "helper.py"),
    "in a function": ("def value():\n import helper\n return helper.N", "helper.py"),
    "package": ("import pkg.outer\nvalue = lambda: pkg.outer.inner.N", "pkg/inner.py"),
    "namespace": ("def value():\n from space import part\n return part.N", "space/part.py"),
    "relative": ("from . import helper\nvalue = lambda: helper.N", "helper.py"),
    "by name": (
        "import importlib\nvalue = lambda: importlib.import_module('hel' + 'per').N",
        "helper.py",
    ),
    "own path": (
        "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/lib')\n"
        "def value():\n import far\n return far.N",
        "lib/far.py",
    ),
}


def written(folder, files):
    write_files(folder, {name: text.encode() for name, text in files.items()})
    return str(folder / next(iter(files)))


def read(path):
    KernelFile.read.cache_clear()
    return KernelFile.read(path).with_modules()


def project(folder, way, value):
    main, module = WAYS[way]
    package = {"pkg/__init__.py": "", "pkg/outer.py": "from . import inner"}
    return written(folder, {"own.py": main, module: f"N = {value}"} | package)


@pytest.mark.parametrize("way", WAYS)
def test_each_file_has_its_own_modules_and_an_edit_changes_its_text(way, tmp_path):
    before = list(sys.path)
    first, other = (read(project(tmp_path / str(n), way, n)) for n in (7, 8))
    edited = read(project(tmp_path / "7", way, 9))
    assert [file.call("value", {}) for file in (first, other, edited)] == [7, 8, 9]
    assert len({first.source, other.source, edited.source}) == 3
    assert read(project(tmp_path / "7", way, 7)).source == first.source
    assert (sys.path, "helper" in sys.modules) == (before, False)


def test_modules_run_in_a_process_that_cannot_read_them(tmp_path):
    files = [read(project(tmp_path / str(n), way, n)) for n, way in enumerate(WAYS)]
    for path in tmp_path.rglob("*.py"):
        path.unlink()
    code = "import pickle, sys; print([f.call('value', {}) for f in pickle.load(sys.stdin.buffer)])"
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(files))
    assert printed.decode().strip() == str(list(range(len(WAYS))))


def test_libraries_and_unimported_files_stay_out(tmp_path, monkeypatch):
    site = {"kit/__init__.py": "", "kit-1.dist-info/RECORD": "kit/__init__.py,,\n", "mine.py": ""}
    written(tmp_path / "site", site)
    monkeypatch.syspath_prepend(tmp_path / "site")
    text = "import json, numpy, yaml, mine\ndef later():\n import kit, absent\nvalue = yaml.dump"
    beside = {"yaml.py": text, "json.py": "1 / 0", "other.py": ""}
    files = [read(written(tmp_path / folder, beside)) for folder in "ab"]
    assert list(bundle.split(files[0].source)[1]) == ["mine"]
    assert files[0].source == files[1].source


def test_a_module_finds_the_data_beside_it(tmp_path):
    helper = "import pathlib\nN = pathlib.Path(__file__).with_name('n.txt').read_text()"
    path = written(tmp_path, {"own.py": WAYS["beside"][0], "helper.py": helper, "n.txt": "7"})
    assert sources.Importer(read(path).source).module().value() == "7"


@pytest.mark.parametrize(("text", "kind"), [("\nN = (", "SyntaxError"), ("\n1 / 0", "ZeroDiv")])
def test_a_fault_in_a_module_names_both_places(text, kind, tmp_path):
    with pytest.raises(UsageError, match=rf"own\.py, line 1: module helper, line 2: {kind}"):
        read(written(tmp_path, {"own.py": WAYS["beside"][0], "helper.py": text}))


def test_a_mask_s_file_imports_the_one_beside_it(tmp_path):
    rules = [sources.run_file(project(tmp_path / str(n), "in a function", n)) for n in (7, 8)]
    assert [rule["value"]() for rule in rules] == [7, 8]
    assert rules[0]["value"].__code__.co_filename == str(tmp_path / "7/own.py")


lines = st.text("#:|{} \\\n\x0c\u2028é", max_size=12)
modules = st.builds(ModuleText, lines, st.booleans(), st.none() | st.text(min_size=1, max_size=3))


@given(lines, st.dictionaries(st.sampled_from(["a", "a.b", "é"]), modules))
def test_a_bundle_gives_back_its_texts_and_adds_only_comments(text, parts):
    whole = bundle.join(ModuleText(text), parts)
    assert bundle.split(whole) == (ModuleText(text), parts)
    assert all(line[0] == "#" for line in whole.removeprefix(text).split("\n") if line)


def test_a_triton_kernel_compiles_with_the_function_of_its_own_module(tmp_path):
    head = "import triton\nimport triton.language as tl\n"
    own = f"""{head}import helper
@triton.jit
def kernel(x, out):
    tl.store(out, helper.scaled(tl.load(x)))
shapes, grid, reference = lambda: {{"x": (1,), "out": (1,)}}, lambda: 1, lambda x: 2 * x
"""
    problems = []
    for factor in (12345, 54321):
        helper = f"{head}@triton.jit\ndef scaled(v):\n    return v * {factor}"
        path = written(tmp_path / str(factor), {"own.py": own, "helper.py": helper})
        problems.append(Custom(path=path, **SIZES).problem(Absent(), "float32"))
    builds = [support.runnable(p, support.gpu_model("sm_90"), Triton()).build for p in problems]
    assert [b"1.2345" in build.files["kernel.ttgir"] for build in builds] == [True, False]
    assert problems[0].key != problems[1].key


def test_an_expression_s_key_has_the_modules_of_its_reference(tmp_path):
    own = """from sizes import N
A = te.placeholder((N,), name="A")
te.compute((N,), lambda i: 2 * A[i])
def reference(A):
    from check import twice
    return twice(A)
"""
    problems = []
    for at, (size, factor) in enumerate([(4, 2), (4, 2), (5, 2), (4, 3)]):
        beside = {"sizes.py": f"N = {size}", "check.py": f"twice = lambda x: {factor} * x"}
        path = written(tmp_path / str(at), {"own.py": own} | beside)
        problems.append(Expr(path=path, **SIZES).problem(Absent(), "float32"))
    keys = [problem.key for problem in problems]
    assert (keys[0] == keys[1], len(set(keys))) == (True, 3)
    sent = pickle.loads(pickle.dumps(problems[3].op))
    assert sent.bound("reference", {"in0": 5})() == 15


def test_a_plugin_s_modules_are_in_its_key_and_travel(tmp_path, monkeypatch):
    plugin = """from orchestrator.extend import Pattern
class Mine(Pattern):
    def keeps(self, i, j):
        from far_away import rule
        return rule.keeps(i, j)
"""
    written(tmp_path / "near", {"my_plugin.py": plugin})
    code = "import my_plugin; print(my_plugin.Mine().key)"
    for folder in ("near", "far"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    keys = set()
    for text in ("keeps = max", "keeps = min"):
        written(tmp_path / "far", {"far_away/__init__.py": "", "far_away/rule.py": text})
        keys.add(subprocess.check_output([sys.executable, "-c", code]))
    assert len(keys) == 2
    names = [module.name for module in __import__("my_plugin").Mine().user_modules()]
    working_dir.pack(tmp_path / "working_dir", names, {}, pytest.fail)
    del sys.modules["my_plugin"]
    assert (tmp_path / "working_dir/far_away/rule.py").read_text() == "keeps = min"
