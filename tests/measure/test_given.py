"""The check on a user's own arguments: their types, strides and values, and what a kernel reads."""

import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.custom.function import Baseline
from orchestrator.masks.patterns import Window
from orchestrator.measure.records import Runnable, Timing
from orchestrator.ops.base import ITEM_BYTES
from orchestrator.ops.custom.arguments import Alias, normalised
from orchestrator.planning.planners import Tiles
from orchestrator.util.errors import Status, UsageError
from tests import support
from tests.own import native, own

EACH = "for (int i = 0; i < 40; i++)"
FLOATS = """
OUTPUTS = ["out"]
args = lambda rng: {"x": rng.standard_normal(40, np.float32), "out": np.zeros(40, np.float32)}
"""
ON_FLOATS = "float *x, float *out"


def on(device, array):
    return torch.tensor(array).cuda() if device.kind == "cuda" else array


@pytest.mark.parametrize(
    ("body", "start", "reference", "is_read"),
    [
        ("out[i] = x[i];", 0, "x", False),
        ("out[i] += x[i];", 0, "x", True),
        ("if (i) out[i] = x[i];", 0, "x * (np.arange(40) > 0)", True),
        ("out[i] = out[i] > x[i] ? out[i] : x[i];", "-np.inf", "x", True),
        ("out[i] = x[i] + 1e9f; if (out[i] < 0) out[i] = 0;", "np.nan", "x + 1e9", False),
    ],
)
def test_an_output_starts_from_the_users_values_only_if_the_kernel_reads_it(
    tmp_path, device, body, start, reference, is_read
):
    text = FLOATS.replace("zeros(40", f"full(40, {start}") + f"reference = lambda x: {reference}"
    it = native(tmp_path, device, ON_FLOATS, f"{EACH} {{ {body} }}", text)
    assert it.workload().updates == ("out",) * is_read
    assert it.passes()
    assert list(it.kernel().inputs) == ["x", "out"][: 1 + is_read]


def test_a_counter_that_gives_indices_never_gets_a_wild_value(tmp_path, device):
    text = """
    OUTPUTS = ["count", "kept"]
    args = {"x": np.arange(40) % 3, "count": np.zeros(1, int), "kept": np.zeros(14, int)}
    reference = lambda x: {"count": (x == 0).sum(), "kept": np.flatnonzero(x == 0)}
    """
    body = f"{EACH} if (!x[i]) kept[count[0]++] = i;"
    it = native(tmp_path, device, "long *x, long *count, long *kept", body, text)
    assert (it.workload().updates, it.passes()) == (("count",), True)


def test_an_output_that_holds_an_earlier_result_hides_nothing(tmp_path):
    text = """
    OUTPUTS, SPACE, x = ["out"], {"BAD": [1, 0]}, np.arange(40, dtype=np.float32)
    args = {"x": x, "out": x.copy()}
    reference = lambda x: x
    """
    it = native(tmp_path, support.cpu(), ON_FLOATS, f"{EACH} if (i || !BAD) out[i] = x[i];", text)
    assert "out holds its result before the call" in it.checked().message


FAULTS = {
    # The answer there is zero, as the user's array is.
    "if (i < 39 || !BAD) out[i] = 0 * x[i];": "out[39] is nan, and should be",
    "out[i] = 0 * x[i] + (BAD && i == 7);": "out[7] is 1, and should be",
    "out[i] = 0; if (BAD) out[40] = 0;": "wrote outside its output",
    "out[i] = 0 * x[i + BAD];": "out[39] is nan",
    "out[i] = 0; if (BAD) x[3] = 1;": "changed its input x",
    "out[i] = 0; if (BAD) x[-1] = 1;": "wrote outside its input x",
}


@pytest.mark.parametrize("reference", ["reference = lambda x: 0 * x", ""])
@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_shows_with_a_reference_and_with_the_first_configuration(
    tmp_path, device, body, reference
):
    text = f"{FLOATS}{reference}\nSPACE = {{'BAD': [0, 1]}}"
    failure = native(tmp_path, device, ON_FLOATS, f"{EACH} {{ {body} }}", text).checked(BAD=1)
    assert failure.status is Status.WRONG_RESULT
    assert FAULTS[body] in failure.message


def test_a_kernel_that_remembers_fails_on_the_second_set(tmp_path):
    body = f"static float old[40]; {EACH} out[i] = old[i] = old[i] ? old[i] : x[i];"
    text = FLOATS + "reference = lambda x: x"
    it = native(tmp_path, support.cpu(), ON_FLOATS, body, text)
    (outcome,) = support.outcomes(it.problem, it.device, it.runnable())
    assert outcome.message.startswith("after timing, with new inputs: out[")


def test_every_call_gets_the_users_values_and_the_timed_ones_are_the_first(tmp_path):
    text = """
    import os
    OUTPUTS = ["total"]
    args = {"order": np.arange(5), "total": np.ones(5)}
    second = {"order": np.arange(5)[::-1].copy()}
    def kernel(order, total):
        os.environ["SEEN"] += f"{order[0]}{total.sum():.0f} "
        total[order] += 1
    reference = lambda total: total + 1
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEEN", "")
        it = own(tmp_path, text)
        (outcome,) = support.outcomes(it.problem, it.device, it.runnable())
        *timed, last = os.environ["SEEN"].split()
    assert isinstance(outcome, Timing)
    assert (set(timed), last) == ({"05"}, "45")


def test_integers_count_to_their_last_bit_and_limits_go_by_output(tmp_path, device):
    text = """
    OUTPUTS, SPACE = ["big", "near"], {"OFF": [0, 1, 2]}
    TOLERANCE = {"near": 0.01}
    args = {"big": np.zeros(1, np.uint64), "near": np.zeros(1, np.float32), "seed": 2**63 + 5}
    reference = lambda seed: (np.array([seed], np.uint64), 1.0)
    """
    body = "*big = seed + (OFF == 1); *near = OFF == 2 ? 1.03f : 1.005f;"
    it = native(tmp_path, device, "unsigned long *big, float *near, unsigned long seed", body, text)
    assert it.checked() == pytest.approx(0.005, rel=0.01)
    assert it.checked(OFF=1).message == f"big[0] is {2**63 + 6}, and should be {2**63 + 5}"
    assert it.checked(OFF=2).message.startswith("near[0] is 1.03, and should be 1: ")


def test_nan_and_infinity_are_values_like_any_other(tmp_path, device):
    text = """
    OUTPUTS, SPACE = ["out"], {"BAD": [0, 1]}
    args = {"x": np.resize(np.float32([1, np.nan, -np.inf]), 40), "out": np.zeros(40, np.float32)}
    reference = lambda x: x
    """
    it = native(tmp_path, device, ON_FLOATS, f"{EACH} out[i] = BAD && i == 4 ? 0 : x[i];", text)
    assert it.passes()
    assert it.checked(BAD=1).message.startswith("out[4] is 0, and should be nan")


STRIDED = """
OUTPUTS, SPACE = ["out"], {"BAD": [0, 1]}
def args(rng):
    row = np.broadcast_to(rng.standard_normal(4), (3, 4))
    return {"x": rng.standard_normal((4, 3)).T, "row": row, "out": np.zeros((3, 8))[:, ::2]}
reference = lambda x, row: x + row
"""
ON_STRIDED = (
    "double *x, double *row, double *out",
    "for (int i = 0; i < 3; i++) for (int j = 0; j < 4; j++)"
    "out[8 * i + 2 * j] = x[i + 3 * j] + row[j]; if (BAD) out[1] = 0;",
)


def test_arrays_keep_their_strides_and_their_gaps_are_guarded(tmp_path, device):
    it = native(tmp_path, device, *ON_STRIDED, STRIDED)
    assert it.passes()
    assert "wrote outside its output" in it.checked(BAD=1).message
    x, row, kernel = on(device, np.arange(12.0).reshape(3, 4)), on(device, np.ones(4)), it.kernel()
    rows = row.expand(3, 4) if device.kind == "cuda" else np.broadcast_to(row, (3, 4))
    whole = on(device, np.zeros((3, 8)))
    assert (kernel(x, rows) == x + 1).all()
    kernel(x, rows, whole[:, ::2])
    assert (whole[:, ::2] == x + 1).all()
    assert not whole[:, 1::2].any()
    with pytest.raises(ValueError, match="row should be a broadcast view"):
        kernel(x, x)


@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_every_type_reaches_a_callable_and_comes_back(tmp_path, device, dtype):
    text = f"""
    import torch
    OUTPUTS, SPACE = ["out"], {{"BAD": [0, 1]}}
    def args(rng):
        x = torch.tensor(rng.integers(0, 4, (6, 10))).to(torch.{dtype})
        return {{"x": x[:, ::2], "out": torch.empty(6, 10, dtype=x.dtype)[:, ::2]}}
    def kernel(x, out, BAD):
        assert x.dtype == torch.{dtype} and x.stride() == (10, 2)
        out.copy_(x.float().flip(0) if BAD else x)
    reference = lambda x: x
    """
    it = own(tmp_path, text, device)
    assert it.passes()
    assert it.checked(BAD=1).status is Status.WRONG_RESULT
    x = torch.ones(6, 5).to(device.kind, getattr(torch, dtype))
    assert it.kernel()(x).double().sum() == 30


def test_one_array_may_be_an_input_and_the_output_and_scratch_is_not_checked(tmp_path, device):
    text = """
    OUTPUTS, SCRATCH = ["out"], ["spare"]
    def args(rng):
        x = rng.standard_normal(40, np.float32)
        return {"x": x, "out": x, "spare": np.empty(40, np.float32), "by": 0.1, "none": None}
    reference = lambda x, by: x * by
    """
    body = f"if (x == out && !none) {EACH} out[i] = spare[i] = x[i] * by;"
    it = native(tmp_path, device, f"{ON_FLOATS}, float *spare, float by, int *none", body, text)
    assert it.passes()
    kernel, (x, spare) = it.kernel(), on(device, np.ones((2, 40), np.float32))
    kernel(x, x, spare, np.float32(0.1), None)
    kernel(x=x, out=x, spare=spare, by=0.1, none=None)
    assert x.tolist() == pytest.approx([0.01] * 40)
    for values, error, message in (
        ((x, x, spare, 0.2, None), ValueError, "built for by=0.1, not 0.2"),
        ((x + 0, x, spare, 0.1, None), ValueError, "x should be the same array as out"),
        ((x, x, spare), TypeError, "all of its arguments (x, out, spare, by, none)"),
    ):
        with pytest.raises(error, match=re.escape(message)):
            kernel(*values)


views = st.tuples(st.integers(0, 11), st.integers(1, 12), st.integers(1, 3))


@given(views, views, st.booleans())
def test_an_output_is_refused_just_where_it_overlaps_another_array(one, other, as_tensors):
    memory = torch.arange(24) if as_tensors else np.arange(24)
    a, b = (memory[start : start + length : step] for start, length, step in (one, other))
    args = {"out": a, "x": b}
    if a.tolist() == b.tolist():
        assert normalised(args, ["out"])["x"] == Alias("out")
    elif set(a.tolist()) & set(b.tolist()):
        with pytest.raises(UsageError, match="out shares memory with x"):
            normalised(args, ["out"])
    else:
        assert normalised(args, ["out"])["x"].array.tolist() == b.tolist()


COPY = FLOATS + "def kernel(x, out): out[:] = x\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("OUTPUTS = []", "OUTPUTS should name the arrays"),
        ("OUTPUTS = ['y']", "has y, and the arrays in args are x, out"),
        ("args = [1]", "args should be a dict by name"),
        ("args = {'x': [1], 'out': np.ones(1)}", "args has x as a list"),
        ("args = {'x': np.ones(2)[::-1], 'out': np.ones(2)}", "x has a stride that is negative"),
        ("args = {'x': np.ones(2, complex), 'out': np.ones(2)}", "pass a view of it as floats"),
        ("args = {'x': 1, 'out': np.broadcast_to(1, 2)}", "out is written, so it can't be"),
        ("second = {'x': np.ones(3)}", "x is float32[40] in one set of arguments and float64[3]"),
        ("TOLERANCE = {'x': 0.1}", "TOLERANCE has x, which is not in OUTPUTS"),
        ("TOLERANCE = 1", "TOLERANCE should be from 0"),
        ("reference = lambda x, y: x", "reference takes y, and there is only x, out"),
        ("reference = np.ones(3)", "reference should be a function"),
        ("SPACE = {'A': [1]}", "the kernel should take x, out, and then its parameters (A)"),
        ("UPDATES = ['x']", "x should be in OUTPUTS"),
    ],
)
def test_a_fault_in_the_arguments_is_named_before_any_work(tmp_path, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        own(tmp_path, COPY + text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reference = lambda x: x[1:]", "should give out as [40], and gave float64[39]"),
        ("reference = lambda x: {'y': x}", "should give out, as a dict or in that order"),
        ("reference = lambda x: 1 // 0", "line 6: ZeroDivisionError"),
        (
            "args = lambda rng: dict.fromkeys(['out'], np.ones(rng.integers(9, 999))) | {'x': 1}",
            "only the values",
        ),
    ],
)
def test_what_only_a_call_shows_is_bad_input_too(tmp_path, text, message):
    failure = own(tmp_path, COPY + text).checked()
    assert failure.is_usage
    assert message in failure.message


@pytest.mark.parametrize(
    "kernel",
    [
        "def kernel(x, out, K): out[:] = x * K",
        "def kernel(out, K, x): out[:] = x * K",
        "kernel = lambda a, b, cfg: np.multiply(a, cfg['K'], out=b)",
        "kernel = lambda x, out, config=None: x * config['K']",
        "kernel = lambda *arrays, **params: {'out': arrays[0] * params['K']}",
        "def kernel(x, out, K): out[:] = x * K; return 'a handle'",
    ],
)
def test_a_callable_takes_its_configuration_and_writes_or_returns(tmp_path, kernel):
    it = own(tmp_path, f"{FLOATS}SPACE = {{'K': [2, 3]}}\nreference = lambda a: 2 * a\n{kernel}")
    assert it.passes()
    assert it.checked(K=3).status is Status.WRONG_RESULT
    assert it.kernel()(np.ones(40, np.float32)).tolist() == [2] * 40


@pytest.mark.parametrize("factor", [1, 2])
def test_the_baseline_is_checked_too(tmp_path, device, factor):
    text = f"{FLOATS}reference = lambda x: x\nbaseline = lambda x: {factor} * x"
    it = native(tmp_path, device, ON_FLOATS, f"{EACH} out[i] = x[i];", text)
    candidate = Baseline().generate(it.problem, device, Tiles(), {})
    baseline = Runnable(Baseline(), candidate.plan, Baseline().compile(candidate), True)
    outcomes = support.outcomes(it.problem, device, it.runnable(), baseline)
    assert [isinstance(outcome, Timing) for outcome in outcomes] == [True, factor == 1]


def test_a_mask_comes_as_elements_blocks_and_lists(tmp_path):
    text = """
    OUTPUTS, mask_shape = ["out"], lambda seq_len: (seq_len, 40)
    def args(mask, block_mask, block_starts, block_columns, mask_block):
        assert (mask == np.kron(block_mask, np.ones((mask_block,) * 2))).all()
        out = np.zeros(block_mask.shape, bool)
        return {"starts": block_starts, "columns": block_columns, "out": out, "_dense": block_mask}
    def kernel(starts, columns, out):
        out[:] = False
        out[np.repeat(range(4), np.diff(starts)), columns] = True
    reference = lambda _dense: _dense
    """
    it = own(tmp_path, text, mask=Window(local=2), mask_block=8)
    assert it.passes()
    assert it.problem.density == 11 / 20
    assert list(it.kernel().inputs) == ["starts", "columns"]
    with pytest.raises(UsageError, match="give args a parameter for it"):
        own(tmp_path, COPY, mask=Window(local=2))
