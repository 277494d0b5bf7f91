"""C, C++ and CUDA files as users have them, and arguments that don't fit their signatures."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from orchestrator.backends.custom.sources import declared_name, functions_in
from orchestrator.export.folder import export_files
from orchestrator.util.errors import StageError, Status, UsageError
from orchestrator.util.files import write_files
from tests import support
from tests.own import own

H100 = support.gpu_model("sm_90")
ADD = """
SPACE = {"STEP": [2, 4]}
OUTPUTS = ["out"]
args = lambda rng: {"x": rng.random(9, np.float32), "out": np.empty(9, np.float32), "n": 9}
reference = lambda x: x + 1
"""
LOOP = "for (int i = 0; i < n; i++) out[i] = x[i] + (STEP > 0);"
C = f"void add(const float *x, float *out, int n) {{\n  {LOOP}\n}}\n"
ON_GPU = 'kernel, grid, block = "add.cu", 1, 1\n'


def add(folder, source=C, name="add.c", text="", further=None, device=None):
    is_cuda = name.endswith(".cu")
    head = ON_GPU if is_cuda else f"kernel = {name!r}\n"
    device = device or (H100 if is_cuda else None)
    return own(folder, head + ADD + text, device, files={name: source} | (further or {}))


AS_WRITTEN = {
    "typedefs, a static function and a main": (
        "add.c",
        "#include <stdint.h>\ntypedef float real;\n"
        f"static int add(const real x[restrict], real *restrict out, /* (a, b) */ uint64_t n)"
        f"{{ {LOOP} return 0; }}\nint main(void) {{ return 1; }}",
        "",
    ),
    "a macro that defines it": (
        "add.c",
        f"#define MAKE(f) void f(const float *x, float *out, short n) {{ {LOOP} }}\nMAKE(plus)",
        'NAME = "plus"',
    ),
    "its own value of the parameter, in a pragma": (
        "add.c",
        "#define STEP \\\n 0 /* it gives\n way */\n"
        + C.replace("\n", "\n#pragma GCC unroll STEP\n", 1),
        "",
    ),
    "Windows' marks and line ends": (
        "add.c",
        b"\xef\xbb\xbf" + C.replace("\n", "\r\n").encode(),
        "",
    ),
    "carriage returns alone": ("add.c", "// It adds.\r" + C.replace("\n", "\r"), ""),
    "a comment in Latin-1, and an odd name": ("a b'$.c", b"// caf\xe9\n" + C.encode(), ""),
    "a template in a namespace": (
        "add.cpp",
        "namespace n { template <class T, int S> void add(const T* __restrict__ x, T* out, long n)"
        f" noexcept {{ {LOOP.replace('STEP', 'S')} }} }}",
        'NAME = "n::add<float, STEP>"',
    ),
    "a template whose arguments are the parameters": (
        "add.cc",
        f"#include <vector>\ntemplate <int STEP, bool B = true>\n{C}",
        "",
    ),
}


@pytest.mark.parametrize("case", AS_WRITTEN)
def test_a_file_works_as_it_is(tmp_path, case):
    name, source, text = AS_WRITTEN[case]
    assert add(tmp_path, source, name, text).passes(STEP=4)


@pytest.mark.parametrize(
    "case", ["typedefs, a static function and a main", "a template in a namespace"]
)
def test_an_export_for_c_builds_and_computes_the_same(tmp_path, case):
    name, source, text = AS_WRITTEN[case]
    write_files(
        tmp_path / "c", export_files(add(tmp_path, source, name, text).package(), "c", "it")
    )
    np.arange(9, dtype=np.float32).tofile(tmp_path / "c/x")
    for command in (["make", "-j2"], ["./example", "x", "out"]):
        subprocess.run(command, cwd=tmp_path / "c", check=True, capture_output=True)
    assert np.fromfile(tmp_path / "c/out", np.float32).tolist() == list(range(1, 10))


CUDA = {
    "plain": "\ufeff#include <stdint.h>\r\n#include <math.h>\r\n__global__ "
    + C.replace("int n", "int32_t n").replace("\n", "\n#pragma unroll STEP\n", 1),
    "template": f"template <int STEP> __global__ {C.replace('*x', '* __restrict__ x')}",
    "host": f"#include <vector>\ntemplate <int STEP> __global__ {C}"
    "int main() { std::vector<int> v(1); add<7><<<1, 1>>>(0, 0, v[0]); }",
}


@pytest.mark.parametrize("case", CUDA)
def test_a_cuda_file_is_built_and_launched_by_its_signature(tmp_path, case):
    if case == "host" and not shutil.which("nvcc"):
        with pytest.raises(StageError, match="put nvcc on PATH"):
            add(tmp_path, CUDA[case], "add.cu").runnable()
        return
    it = add(tmp_path, CUDA[case], "add.cu", device=support.gpu())
    build = it.runnable(STEP=4).build
    (launch,) = build.manifest.launches
    assert (launch.args, launch.scalars) == (("x", "out", "n"), {"n": ("i32", "9")})
    assert f".entry {launch.kernel}(".encode() in build.files["kernel.ptx"]
    assert ("Li4E" in launch.kernel) == (case != "plain")
    assert not support.gpu() or it.passes(STEP=4)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ("block = (64, 32)", "2,048 threads in a block"),
        ("grid = (1, 70000)", "70,000 along y of the grid"),
        ("shared_memory = lambda STEP: STEP * 2**17", "262,144 bytes of shared memory"),
    ],
)
def test_a_launch_that_cannot_start_never_reaches_the_device(tmp_path, launch, message):
    with pytest.raises(StageError, match=message) as raised:
        add(tmp_path, f"__global__ {C}", "add.cu", launch).runnable()
    assert raised.value.failure.status is Status.UNSUPPORTED


def test_other_sizes_and_thread_blocks_share_a_binary(tmp_path):
    text = 'SPACE["THREADS"] = [1, 2]\nblock = lambda meta: meta["THREADS"]\n'
    it = add(tmp_path, f"__global__ {C}", "add.cu", text)
    found = [it.candidate(STEP=step, THREADS=threads) for step, threads in ((2, 1), (2, 2), (4, 1))]
    other = add(
        tmp_path,
        f"__global__ {C}",
        "add.cu",
        text + "args = lambda f=args: f(np.random.default_rng()) | {'n': 3}",
    )
    found.append(other.candidate(STEP=2, THREADS=1))
    parts = [one.assembly.parts["add"].build_key for one in found]
    assert parts[0] == parts[1] == parts[3] != parts[2]
    assert len({one.build_key for one in found}) == 4


@pytest.mark.parametrize("name", ["add.c", "add.cpp", "add.cu"])
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("float *x, float *out", "takes 2 arguments (x, out), and args has 3 (x, out, n)"),
        ("float *out, float *x, int n", "takes out, x, n, and args should be in that order"),
        ("const double *x, float *out, int n", "takes double* as argument 1, and x is float32[9]"),
        ("float *x, int *out, int n", "takes int* as argument 2, and out is float32[9]"),
        ("float *x, float *out, int *n", "takes int* as argument 3, and n is 9"),
        ("float x, float *out, int n", "takes float as argument 1, and x is float32[9]"),
        ("float **x, float *out, int n", "a pointer to pointers"),
    ],
)
def test_arguments_that_do_not_fit_are_named(tmp_path, name, parameters, message):
    source = f"{'__global__' * name.endswith('.cu')} void add({parameters}) {{ (void)STEP; }}"
    with pytest.raises(UsageError, match=re.escape(message)):
        add(tmp_path, source, name).runnable()


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [("int", "2**31", "to 2147483647"), ("unsigned", "-1", "from 0"), ("long", "9.0", "integer")],
)
def test_a_scalar_that_its_type_cannot_hold_is_refused(tmp_path, kind, value, message):
    text = f"args = lambda rng, f=args: f(rng) | {{'n': {value}}}"
    with pytest.raises(UsageError, match=message):
        add(tmp_path, C.replace("int n", f"{kind} n"), text=text).runnable()


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        (C, 'NAME = "ad"', "add.c has no ad. It has add"),
        (C.replace("add", "a") + C.replace("add", "b"), "", "which function of add.c to tune"),
        (C, 'SPACE["STPE"] = [1]', "SPACE has STPE, which neither the code nor its launch uses"),
        (C, 'SPACE["STEP"] = ["1\\n#include <x>"]', "a macro's value should be one line"),
        (C, 'SPACE["n"] = [1]', "n is both an argument and a parameter"),
        (C, "grid = lambda: 1", "grid is for a GPU's kernel"),
        (C, 'kernel = "add.txt"', "the path of a file that ends in .c"),
        (C, 'kernel = "absent.c"', "absent.c: No such file"),
        (C.encode("utf-16"), "", "save it as UTF-8"),
        (f"template <class T, int STEP> {C}", "", "give NAME as add<T, STEP>"),
    ],
)
def test_a_fault_is_named_before_any_work(tmp_path, source, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        add(tmp_path, source, text=text)


@pytest.mark.parametrize("name", ["add.c", "add.cu"])
def test_a_compile_error_has_the_users_file_and_line(tmp_path, name):
    source = "__global__ " * name.endswith(".cu") + C.replace("x[i]", "y[i]")
    with pytest.raises(StageError, match=rf": {name}[:(]2\b.*\by\b"):
        add(tmp_path, source, name).runnable()


def test_the_key_follows_every_header_and_not_the_place(tmp_path):
    def keyed(folder, inner="#define ONE 1\n"):
        (folder := tmp_path / folder).mkdir()
        files = {"lib/a.h": '#include "b.h"\n', "lib/b.h": inner, "src/near.h": "#include <a.h>\n"}
        source = '#include "near.h"\n' + C.replace("(STEP > 0)", "ONE * (STEP > 0)")
        it = add(folder, source, "src/add.c", 'FLAGS = ["-I", "lib"]', files)
        assert it.passes() == ("1" in inner)
        return it.candidate().assembly.parts["add"].build_key

    assert keyed("here") == keyed("there") != keyed("edited", "#define ONE 1.f\n")


def test_a_library_of_the_users_is_linked_and_is_part_of_the_key(tmp_path):
    keys = set()
    for value in ("1", "1.0f + 0"):
        source = f"float one(void) {{ return {value}; }} char* text = {value!r};".replace("'", '"')
        library = str(tmp_path / "libone.so")
        subprocess.run(
            ["gcc", "-xc", "-", "-fPIC", "-shared", "-o", library], input=source.encode()
        )
        calling = "float one(void);\n" + C.replace("(STEP > 0)", "one() * (STEP > 0)")
        it = add(tmp_path, calling, text=f'FLAGS = ["-L{tmp_path}", "-lone"]')
        keys.add(it.candidate().build_key)
    assert it.passes()
    assert len(keys) == 2


def test_declarations_are_read_through_brackets_and_attributes():
    code = """
    void declared(int a);
    template <typename T = std::pair<int, int>, int N = 4>
    __global__ void __launch_bounds__(128, 2) it(float (*restrict m)[n + 1], T x[static 3],
        std::array<int, 2> *p, int k __attribute__((unused)), int d = f(1, 2)) { if (k) { g(k); } }
    """
    (found,) = functions_in(code)
    assert (found.name, found.is_global) == ("it", True)
    assert list(map(declared_name, found.parameters)) == ["m", "x", "p", "k", "d"]
    assert list(map(declared_name, found.template)) == ["T", "N"]
