"""What a template's build reads: its keys, the cache's answers after an edit, and its macros."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.template import compilers, flags
from orchestrator.backends.template.backend import Template
from orchestrator.backends.template.rendering import headers_in
from orchestrator.masks.patterns import Absent
from orchestrator.planning.planners import Tiles
from orchestrator.search.base import Verdict
from orchestrator.search.steps import Trial
from orchestrator.store.store import Store, TrialRecord
from orchestrator.store.winners import Winner
from orchestrator.util import working_dir
from orchestrator.util.errors import Failure, StageError, Status, UsageError
from tests import support
from tests.dense import ROWS

SOFTMAX = ROWS["softmax, short"].problem(Absent(), "float32")
FUNCTIONS = "\nsize_t workspace_bytes(const Args&) { return 0; }\nvoid launch(const Args& a) {}\n"


@pytest.fixture(autouse=True)
def _in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("inc", "lib $#", "real"):
        os.mkdir(folder)
    os.symlink("../real", "inc/sub")


def write(path, text=""):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w") as file:
        file.write(text)


def template(text, **keys):
    path = os.path.abspath(f"{len(os.listdir())}.j2")
    write(path, text + FUNCTIONS)
    return Template(path=path, **{"includes": ["inc"]} | keys)


def candidate(backend, device=None, problem=SOFTMAX, **params):
    assert backend.unsupported(problem, device or support.cpu()) is None
    return backend.generate(problem, device or support.cpu(), Tiles(), params)


def remembered(made):
    """Stores a search with this candidate. Gives a call that says what a later sweep finds."""
    store = Store(Path("cache"), pytest.fail)
    key = made.dependencies.key
    trial = Trial(Failure(Status.COMPILE_ERROR, "no"), dependencies_key=key)
    store.put_dependencies(made.dependencies)
    store.put_verdict("aa", Verdict(Trial(trial.outcome), (trial,)))
    store.put_study("aa", [TrialRecord("planner", {}, trial)])
    store.put_winner("aa", "bb", Winner({}, {}, dependencies_key=key))

    def found():
        later = Store(Path("cache"), pytest.fail)
        return {bool(later.verdict("aa")), bool(later.study("aa")), bool(later.winners("aa"))}

    return found


def retarget():
    write("other/linked.h", "// another")
    os.unlink("inc/sub")
    os.symlink("../other", "inc/sub")


@pytest.mark.parametrize(
    "change",
    [
        *(
            functools.partial(write, path, "// edited")
            for path in ("inc/a.tpp", "lib $#/flag.h", "real/linked.h", "up.c", "forced.h", "x.cpp")
        ),
        functools.partial(write, "inc/flag.h"),  # It hides the one in a later folder.
        functools.partial(write, "inc/optional.h"),
        functools.partial(write, "real/libown.a", "!<arch>\n"),
        retarget,
    ],
)
def test_a_change_to_what_the_compiler_reads_reaches_every_level(change):
    for path in ("lib $#/flag.h", "real/linked.h", "up.c", "forced.h", "x.cpp"):
        write(path, f"// {path}")
    write("inc/a.tpp", '#include "../up.c"\n#if __has_include("optional.h")\n#endif')
    text = '#include "a.tpp"\n#define NAME <flag.h>\n#include NAME\n#include "sub/linked.h"'
    words = ["-isystem", "lib $#", "-include", "forced.h", "x.cpp", "-Lreal", "-lown", "-MMD"]
    backend = template(text, flags=words)
    found = remembered(first := candidate(backend))
    write("inc/unread.h")
    assert (found(), candidate(backend).key) == ({True}, first.key)
    change()
    assert found() == {False}
    assert candidate(backend).build_key != first.build_key


@pytest.mark.parametrize(
    ("compiler", "arch"),
    [("nvcc", "sm_90"), pytest.param("hipcc", "gfx90a", marks=pytest.mark.full)],
)
def test_a_gpu_s_compiler_lists_the_headers_of_host_and_device(compiler, arch):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    for side in ("host", "device"):
        write(f"inc/{side}.x", "static_assert(TILE == 4);")
    text = "#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)\n"
    text += '#include "device.x"\n#else\n#include "host.x"\n#endif'
    made = candidate(template(text, space={"TILE": [4]}), support.gpu_model(arch))
    read = {path for path, content in made.dependencies.files.items() if content}
    assert read >= {os.path.abspath(f"inc/{side}.x") for side in ("host", "device")}
    assert any(path.endswith("/stdio.h") for path in read)


def test_a_failure_lasts_only_as_long_as_its_header():
    backend = template('#include "own.h"')
    with pytest.raises(StageError, match=r"own\.h: No such file") as raised:
        candidate(backend)
    assert raised.value.failure.transient
    write("inc/own.h", "#error broken")
    found = remembered(broken := candidate(backend))
    with pytest.raises(StageError, match="broken") as raised:
        backend.compile(broken)
    assert (raised.value.failure.transient, found()) == (False, {True})
    write("inc/own.h")
    assert (found(), candidate(backend).build_key == broken.build_key) == ({False}, False)
    with pytest.raises(StageError, match="edited during the build") as raised:
        backend.compile(broken)
    assert raised.value.failure.transient


def test_a_verdict_whose_list_of_files_is_pruned_is_a_miss():
    found = remembered(candidate(Template()))
    shutil.rmtree("cache/v1/dependencies")
    assert found() == {False}


def test_the_compiler_s_environment_is_part_of_the_key(monkeypatch):
    before = Template().key
    monkeypatch.setenv("CPATH", os.path.abspath("inc"))
    assert Template().key != before


def test_a_node_builds_from_copies_under_the_driver_s_key(tmp_path, monkeypatch):
    write("inc/a.tpp", '#include "../.hidden/up.h"\n#include "sub/linked.h"\n#include <flag.h>')
    write("own.cpp", "int own() { return 1; }")
    subprocess.run("g++ -c -fPIC own.cpp && ar rc real/libown.a own.o", shell=True, check=True)
    for path in (".hidden/up.h", "real/linked.h", ".venv/flag.h"):
        write(path, f"// {path}")
    os.symlink("..", "inc/loop")
    text = '#include "{{ header }}"\nint own();\nint mine = own();'
    words = ["-I.venv", "-Lreal", "-lown", "-Wl,--no-undefined"]
    backend = template(text, flags=words, space={"header": ["a.tpp"]})
    here, node = candidate(backend), tmp_path / "node"
    working_dir.pack(node, [], backend.paths(), pytest.fail)
    for folder in ("inc", ".hidden", "real", ".venv"):
        shutil.rmtree(folder)
    monkeypatch.setattr(working_dir, "PACKAGE", node / "orchestrator")
    monkeypatch.setattr(working_dir, "_index", working_dir._index.__wrapped__)
    there = candidate(backend)
    assert there.dependencies.files == here.dependencies.files
    assert json.loads(backend.compile(there).files["call.json"])["buffers"] == ["X", "O"]


def test_an_export_gets_headers_of_any_suffix_and_of_linked_folders():
    write("inc/a.h", '#include "table.xyz"')
    for path in ("inc/table.xyz", "real/linked.h", "inc/notes.txt"):
        write(path)
    root = Path("inc").absolute()
    names = [str(path.relative_to(root)) for path in headers_in(root)]
    assert names == ["a.h", "sub/linked.h", "table.xyz"]


@given(st.lists(st.text("ab/.$# é", min_size=1), max_size=4))
def test_rules_for_make_are_read_back(paths):
    escaped = [re.sub("([ #])", r"\\\1", path).replace("$", "$$") for path in paths]
    rule = "it.o: " + " \\\n  ".join(escaped) + "\n"
    assert compilers.prerequisites(rule * 2) == paths * 2


def test_only_paths_in_flags_are_made_whole():
    write("inc/own.h")
    same = ["-O2", "-DX=a.c", "-lm", "-lineinfo", "-include", "own.h", "-I-", "gone.o"]
    words = flags.absolute([*same, "-Ia", "-I", "a", "--include-path=a"], ["inc"])
    whole = os.path.abspath("a")
    assert words == (*same, f"-I{whole}", "-I", whole, f"--include-path={whole}")


def test_parameters_that_jinja_does_not_read_are_macros():
    write("inc/first.h", '#include "second.tpp"')
    write("inc/second.tpp", "#ifndef TILE\n#define TILE 1\n#endif\nstatic_assert(TILE == 8);")
    text = """#include "first.h"
    template <class A, int B> struct Pair { static constexpr int size = sizeof(A) * B; };
    using Mine = TYPE;
    static_assert(Mine::size == 6 && FAST && sizeof WORDS == sizeof "a // $b" && message == .5);
    constexpr int step = {{ step }}, range = {{ range }};"""
    space = {"TILE": [4, 8], "TYPE": ["Pair<short, 3>"], "FAST": [True], "WORDS": ['"a // $b"']}
    # The profiler has a variable `message`, and the template has two that Jinja fills in.
    backend = template(text, space=space | {"message": [0.5], "step": [2], "range": [1]})
    assert backend.compile(candidate(backend, TILE=8)).files["kernel.so"]
    with pytest.raises(StageError, match="static assertion failed"):
        backend.compile(candidate(backend))


def test_the_sizes_of_an_sddmm_s_tiles_are_no_macros():
    backend = template("", space={"rows": [1, 2], "span": [64]})
    assert "#define rows" not in candidate(backend, problem=support.problem()).source


def test_code_that_overrides_a_macro_fails():
    backend = template("#define TILE 8", space={"TILE": [4]})
    with pytest.raises(StageError, match=r"\.j2:1: TILE is a parameter, so define it only under"):
        backend.compile(candidate(backend))


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("int TILES;", {"space": {"TILE": [1, 2]}}, "backend.space has TILE, which"),
        ('// TILE\n/* TILE */ {# TILE #} "TILE"', {"space": {"TILE": [1]}}, "has TILE, which"),
        ("{% set TILE = 2 %}{{ TILE }}", {"space": {"TILE": [1]}}, "has TILE, which"),
        ('#include "{{ h }}"', {"space": {"h": ["a.h"], "TILE": [1]}}, "has TILE, which"),
        ("#include <vector>", {"space": {"vector": [1], "size": [1]}}, "has size, vector, which"),
        ("", {"instances": ["A", "B"]}, "backend.instances has instance, which"),
        ("cols", {"space": {"cols": [1]}}, "would hide the cols"),
        ("", {"space": {"a-b": [1]}}, "no name for a macro"),
        *(
            ("X1", {"space": {"X1": [1, value]}}, "should be one line")
            for value in ("1\n#error", "1 \\", "1 /*", "1 // 2", '"open')
        ),
    ],
)
def test_a_parameter_that_cannot_work_is_refused(text, keys, message):
    write("inc/a.h", "// TILE")
    write("inc/not_included.h", "int x = TILE;")
    with pytest.raises(UsageError, match=re.escape(message)):
        candidate(template(text, **keys))
