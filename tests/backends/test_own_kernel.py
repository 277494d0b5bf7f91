"""A user's file: the example, and what may be wrong with one."""

import pickle
import re
from pathlib import Path

import pytest

from orchestrator.backends.triton.backend import Triton
from orchestrator.masks.patterns import Absent
from orchestrator.measure.records import Timing
from orchestrator.ops.custom.op import Custom
from orchestrator.planning.planners import Tiles
from orchestrator.util.errors import StageError, Status, UsageError
from tests import support

EXAMPLE = (Path(__file__).parents[2] / "examples/rmsnorm.py").read_text()
TRITON = Triton(interpret=True)
# One axis, a helper, an output named O, defaults, and scalars of each kind.
FLAT = """
import triton
import triton.language as tl

SIZES = {"n": 1000}
SPACE = {"BLOCK": [64, 128, 256], "TWICE": [True, False]}

@triton.jit
def double(x):
    return x + x

@triton.jit
def kernel(X, O, n, one, far, low, BLOCK: tl.constexpr, TWICE: tl.constexpr, shift=0.5):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) * one
    x = tl.maximum(tl.load(X + at, at < n), low)
    tl.store(O + at, (double(x) if TWICE else 2 * x) + shift + far // 2**33, at < n)

shapes = lambda n: {"X": (n,), "O": (n,)}
arguments = lambda: {"one": 1, "far": 2**34, "low": -float("inf")}
grid = lambda n, BLOCK: triton.cdiv(n, BLOCK)
allows = lambda n, BLOCK: BLOCK > 64
flops = lambda n: 2 * n
reference = lambda X: 2 * X + 2.5
"""
DESCRIPTORS = """
import triton
import triton.language as tl

@triton.jit
def twice(x, out):
    source = tl.make_tensor_descriptor(x, [256, 64], [64, 1], [64, 64])
    target = tl.make_tensor_descriptor(out, [256, 64], [64, 1], [64, 64])
    target.store([tl.program_id(0) * 64, 0], 2 * source.load([tl.program_id(0) * 64, 0]))

shapes = lambda: {"x": (256, 64), "out": (256, 64)}
grid = lambda: (4,)
reference = lambda x: 2 * x
"""


def problem_of(folder, text, name="own.py", dtype="float32", **sizes):
    """It is validated as the driver does it."""
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    op = Custom(path=str(path), seq_len=256, batch=1, heads=8, head_dim=64, **sizes)
    op.fitted({"mask": Absent()})
    problem = op.problem(Absent(), dtype)
    assert TRITON.unsupported(problem, support.cpu()) is None
    return problem


def outcomes(problem, device, **params):
    entries = [support.runnable(problem, device, TRITON, **params)]
    entries += [support.library(problem, device)] if problem.op.has_library else []
    return support.outcomes(problem, device, *entries)


def test_the_example_is_right_in_a_process_that_cannot_read_it(tmp_path, device):
    problem = problem_of(tmp_path, EXAMPLE, rows=5, cols=100)
    (tmp_path / "own.py").unlink()
    found = support.with_triton(device, outcomes, problem, device, ROWS=4, num_warps=2)
    assert [type(outcome) for outcome in found] == [Timing, Timing], found


def test_scalars_constraints_and_no_baseline(tmp_path, device):
    problem = problem_of(tmp_path, FLAT)
    assert len(list(TRITON.space(problem, device, Tiles()))) == 4
    assert TRITON.generate(problem, device, Tiles(), {}).params == {"BLOCK": 128, "TWICE": True}
    assert problem.op.flops(problem) == 2000
    (outcome,) = support.with_triton(device, outcomes, problem, device)
    assert outcome.rel_error < 1e-6


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_scalars_are_specialised_as_by_tritons_jit(tmp_path, arch):
    build = support.runnable(problem_of(tmp_path, FLAT), support.gpu_model(arch), TRITON).build
    (launch,) = build.manifest.launches
    assert launch.args[:6] == ("X", "O", "n", "far", "low", "shift")
    assert [launch.scalars[name][0] for name in launch.args[2:6]] == ["i32", "i64", "fp32", "fp32"]


def test_an_annotation_sets_a_scalars_type(tmp_path):
    problem = problem_of(tmp_path, FLAT.replace("O, n, one,", "O, n: tl.int64, one: tl.int32,"))
    (launch,) = support.runnable(
        problem, support.gpu_model("sm_90"), TRITON
    ).build.manifest.launches
    assert (launch.scalars["n"], launch.scalars["one"]) == (("i64", "1000"), ("i32", "1"))


def test_tensor_descriptors_get_their_scratch_memory(tmp_path, device):
    problem = problem_of(tmp_path, DESCRIPTORS)
    manifest = support.runnable(problem, support.gpu_model("sm_90"), TRITON).build.manifest
    assert manifest.launches[0].args[:3] == ("x", "O", "global_scratch")
    assert manifest.workspace["global_scratch"].size == 4 * 2 * 128
    assert support.with_triton(device, outcomes, problem, device)[0].rel_error == 0


def test_a_wrong_kernel_fails_the_check_unless_the_file_allows_for_it(tmp_path):
    off, cpu = FLAT.replace("shift=0.5", "shift=0.501"), support.cpu()
    (strict,) = support.with_triton(cpu, outcomes, problem_of(tmp_path, off), cpu)
    lenient = problem_of(tmp_path, off + "TOLERANCE = 0.01", "lenient.py")
    assert strict.status is Status.WRONG_RESULT
    assert support.with_triton(cpu, outcomes, lenient, cpu)[0].rel_error > 1e-4


def test_the_key_follows_the_text_and_not_the_place_or_the_line_ends(tmp_path):
    windows = b"\xef\xbb\xbf" + FLAT.replace("\n", "\r\n").encode()
    texts = FLAT, windows, FLAT.replace("2.5", "2.50")
    keys = [problem_of(tmp_path, text, f"{n}.py").key for n, text in enumerate(texts)]
    assert keys[0] == keys[1] != keys[2]
    assert pickle.loads(pickle.dumps(problem_of(tmp_path, FLAT, n=9).op)).sizes["n"] == 9


def test_autotune_and_heuristics_take_the_place_of_space_and_arguments(tmp_path):
    decorators = (
        "@triton.autotune([triton.Config({'BLOCK': b}) for b in (128, 256)], key=[])\n"
        "@triton.heuristics({'TWICE': lambda args: args['X'].numel() > 4 * args['BLOCK']})\n"
    )
    text = FLAT.replace("@triton.jit\ndef kernel", f"{decorators}@triton.jit\ndef kernel")
    problem, cpu = problem_of(tmp_path, text.replace("SPACE =", "UNUSED =")), support.cpu()
    found = [TRITON.generate(problem, cpu, Tiles(), p) for p in TRITON.space(problem, cpu, Tiles())]
    assert [one.recipe.constants["TWICE"] for one in found] == [True, False]


def test_a_size_that_the_file_lacks_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"unknown key op\.m: SIZES in .* has n"):
        problem_of(tmp_path, FLAT, m=3)


def test_a_compile_error_has_its_line(tmp_path):
    problem = problem_of(tmp_path, FLAT.replace("return x + x", "return x + y"))
    with pytest.raises(StageError, match=r"line 10: .*y is not defined") as raised:
        support.runnable(problem, support.gpu_model("sm_90"), TRITON)
    assert raised.value.failure.status is Status.COMPILE_ERROR


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SIZES = {", "SIZES = {{", "own.py, line 5: SyntaxError"),
        ("import triton\n", "import tritn\n", "own.py, line 2: ModuleNotFoundError"),
        ('{"n": 1000}', '{"n": 1000, "heads": 2}', "SIZES has heads, which the config"),
        ('{"n": 1000}', '{"n": 0}', "should be a tuple of positive sizes"),
        ('{"n": 1000}', '{"m": 1}', "shapes takes n, and there is only"),
        ("[64, 128, 256]", "128", "SPACE has 'BLOCK': 128, which should be a list"),
        ('"TWICE": [', '"num_warps": [0], "TWICE": [', "num_warps in SPACE should have positive"),
        ('"TWICE": [', '"n": [1], "TWICE": [', "n is both a size and a parameter"),
        ("[64, 128, 256]", "range(1, 600001)", "1,200,000 configurations, and the limit"),
        ("BLOCK > 64", "False", "allows refuses every configuration"),
        ("BLOCK > 64", "1 // (BLOCK - 256)", "own.py, line 21: ZeroDivisionError"),
        ("reference =", "ref =", "it has no function reference"),
        ("lambda X:", "lambda X, O:", "all tensors but the output, and it leaves out none"),
        ("triton.cdiv(n, BLOCK)", "(n / BLOCK,)", "grid should give one to three positive sizes"),
        ('"one": 1, ', "", "kernel takes one, which is in none of"),
        ('"O": (n,)', '"Y": (n,)', "shapes has Y, which is no argument of kernel"),
        ("def kernel", "def other", "or one named kernel; it has double, other"),
        ("flops = lambda n: 2 * n", "flops = lambda: 'many'", "flops should give a number"),
        ("flops =", "TOLERANCE = 1\nflops =", "TOLERANCE should be over 0"),
    ],
)
def test_a_fault_in_the_file_is_named_before_any_work(tmp_path, old, new, message):
    assert old in FLAT
    with pytest.raises(UsageError, match=re.escape(message)):
        problem_of(tmp_path, FLAT.replace(old, new))
