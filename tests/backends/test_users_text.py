"""A user's names and text stay text in the source that a back end generates."""

import ast
import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.template.backend import Template
from orchestrator.export.rendering import one_line
from orchestrator.export.standalone import standalone_files
from orchestrator.masks.patterns import Absent
from orchestrator.ops.norm import Softmax
from orchestrator.planning.planners import Tiles
from tests import support
from tests.expressions import problem

TEXTS = ["x\nimport os", "x\rimport os", "x\\", "x\\\t", "x??/", '"""*/\f\u2028\u202e']
EXPRESSION = """\
# {first}
x = te.placeholder((8, 16), dtype, name={text!r})
k = te.reduce_axis((0, 16), name={text!r})
y = te.compute((8,), lambda i: te.sum(x[i, k], k), name={text!r} + "y")  # {last}
te.compute((8,), lambda i: y[i] * min(1, len(label)), name="out" + {text!r})
"""


def c_code(source):
    """What a compiler sees of it, but for the headers."""
    lines = (line for line in source.split(b"\n") if not line.lstrip().startswith(b"#include"))
    command = ["g++", "-E", "-P", "-w", "-trigraphs", "-x", "c++", "-"]
    done = subprocess.run(command, input=b"\n".join(lines), capture_output=True, check=True)
    return done.stdout.split()


def code_of(device, text, first="", last=""):
    source = EXPRESSION.format(text=text, first=first, last=last)
    posed = problem(source, label=text)
    files = standalone_files(posed, support.runnable(posed, device).build, 1.0, [])
    assert json.loads(files["summary.json"])["operands"][0]["name"] == text
    readers = {"py": lambda content: ast.dump(ast.parse(content)), "cu": c_code}
    return {name: readers[name[-2:]](files[name]) for name in files if name[-2:] in readers}


@pytest.mark.parametrize("arch", ["cpu", "sm_90"])
def test_the_names_in_an_expression_change_no_code(arch):
    device = support.cpu() if arch == "cpu" else support.gpu_model(arch)
    plain = code_of(device, "x")
    assert {"launch.py" if arch == "cpu" else "launch.cu", "kernel.tvm.py"} <= plain.keys()
    assert code_of(device, "".join(TEXTS) + "\\", "\\\t", "??/") == plain


def test_a_tensor_may_have_the_name_of_tvm_s_outermost_block():
    posed = problem("te.compute((13,), lambda i: A[i] * 3, name='root')", {"A": [13]})
    assert support.checked(posed, support.cpu(), support.runnable(posed, support.cpu())) < 1e-6


def test_a_comment_in_an_expression_sets_no_encoding():
    assert code_of(support.cpu(), "x", first="encoding=one_hot") == code_of(support.cpu(), "x")


@given(st.lists(st.sampled_from(TEXTS) | st.text(st.characters(codec=None))).map("".join))
def test_any_text_is_one_comment(text):
    line = one_line(text)
    assert ast.unparse(ast.parse(f"a\nb\n# {line}\nc".encode())) == "a\nb\nc"
    assert len(line.splitlines()) <= 1
    assert not line.rstrip().endswith(("\\", "??/"))


def test_a_template_s_folders_and_parameters_change_no_code_of_the_profiler(tmp_path, monkeypatch):
    path = tmp_path / "own.cpp.j2"
    path.write_text("{% if label %}void launch(const Args&) {}{% endif %}")
    posed = Softmax(shape=[2, 8]).problem(Absent(), "float32")

    def code(text):
        (folder := tmp_path / text).mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(folder)
        backend = Template(path=str(path), includes=["."], space={"label": [text]})
        return c_code(backend.generate(posed, support.cpu(), Tiles(), {}).source.encode())

    assert all(code(text) == code("x") for text in TEXTS)
