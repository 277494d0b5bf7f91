"""What a user's code becomes, when two are the same, and what a faulty one is told."""

import re
import subprocess
import sys

import numpy as np
import pytest

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.planning.planners import Tiles
from orchestrator.util.errors import UsageError
from tests import support
from tests.expressions import EXAMPLE, FACTORS, PRODUCT, expr, problem

RESPELT = """\
from tvm import te

SIZES = {"depth": 48}

def expression(depth):
    right = te.placeholder((depth, 64), name="right")
    left = te.placeholder((32, depth), name="left")
    r = te.reduce_axis((0, depth), name="r")
    return [right, left, te.compute((32, 64), lambda y, x: te.sum(left[y, r] * right[r, x], r), "out")]
"""
WITH_REFERENCE = PRODUCT + "def reference(A, B):\n    return A @ B\n"


def test_equal_expressions_are_one_problem_and_one_build():
    first, second = problem(PRODUCT, FACTORS), problem(RESPELT, dtype="float16", seq_len=5)
    assert (first.key, first.dtype) == (second.key, second.dtype)
    builds = (Tvm().generate(p, support.cpu(), Tiles(), {}).build_key for p in (first, second))
    assert len(set(builds)) == 1
    order = second.op.expression.user_order
    assert [second.op.expression.inputs[name].name for name in order] == ["right", "left"]
    assert (first.op.flops(first), first.op.bytes_moved(first)) == (2 * 32 * 48 * 64, 26624)


def test_whatever_changes_the_answer_changes_the_key():
    others = [
        problem(PRODUCT, FACTORS),
        problem(PRODUCT, FACTORS, "float16"),
        problem(PRODUCT, FACTORS | {"A": [16, 48]}),
        problem(PRODUCT, FACTORS | {"A": {"shape": [32, 48], "range": [0, 1]}}),
        problem(PRODUCT.replace("*", "+"), FACTORS),
        problem(PRODUCT.replace("B[k, j]", "B[47 - k, j]"), FACTORS),
        problem(PRODUCT + "TOLERANCE = 0.1", FACTORS),
        problem(WITH_REFERENCE, FACTORS),
        problem(WITH_REFERENCE.replace("A @ B", "-A @ B"), FACTORS),
        problem(RESPELT, depth=40),
        problem("te.compute((8, 8), lambda i, j: A[i, j] - A[j, i])", {"A": [8, 8]}),
        problem("te.compute((8, 8), lambda i, j: A[j, i] - A[i, j])", {"A": [8, 8]}),
    ]
    assert len({other.key for other in others}) == len(others)
    assert problem(WITH_REFERENCE + "# a comment", FACTORS).key == others[7].key


def test_another_process_finds_the_same_key():
    code = "from tests.expressions import *; print(problem(PRODUCT, FACTORS).key)"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=EXAMPLE.parents[1], text=True)
    assert found.strip() == problem(PRODUCT, FACTORS).key


def test_shapes_follow_the_sizes_and_types_follow_the_key():
    inputs = {"X": ["seq_len", "width"], "at": {"shape": [5], "dtype": "int32", "range": [0, 24]}}
    op = problem("topi.take(X, at, axis=0) * scale", inputs, "float16", width=3, scale=2).op
    assert sorted(op.expression.inputs.values()) == [
        ("X", (24, 3), "float16", None),
        ("at", (5,), "int32", (0, 24)),
    ]
    assert (op.output_shape(), op.operands("float16")["O"].dtype) == ((1, 5, 3), "float16")


def test_the_unscheduled_expression_is_evaluated_in_float64():
    posed = problem(PRODUCT, FACTORS, "float16")
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in FACTORS.values())
    reference = posed.op.reference(posed, {"in0": a, "in1": b}, np.asarray)
    whole = reference.at(slice(0, 1), np.arange(32), np.arange(64))
    np.testing.assert_allclose(whole[0], a @ b, atol=1e-13)
    assert "sums 48 terms in float16" in posed.op.note()
    assert 1e-3 < posed.op.tolerance("float16") < 3e-3
    assert problem("topi.max(A, 1)", {"A": [4, 900]}, "float16").op.tolerance("float16") == 1e-3


A = {"A": [8, 8]}


@pytest.mark.parametrize(
    ("text", "inputs", "message"),
    [
        ("x = 1\ny = (", A, "op.text, line 2: SyntaxError"),
        ("x = 1\n\ntopi.exp(Z)", A, "line 3: NameError: name 'Z' is not defined"),
        ("def f(i):\n    return A[i]\nte.compute((8,), f)", A, "line 3: ValueError: Need to provide 2"),
        ("k = te.reduce_axis((0, 8))\nte.compute((8,), lambda i: te.sum(A[i, k], k) + 1)", A, "line 2: InternalError: Check failed: (0 == level_) is false: Reductions are only allowed"),
        ("B = te.compute((8, 8), lambda i, j: A[i + 1, j], 'B')\ntopi.exp(B)", A, "line 1: B reads A at index 8 of axis 0, which has 8"),
        ("B = topi.exp(A)\nte.compute((9,), lambda i: B[0, i])\n", A, "line 2: compute reads compute at index 8 of axis 1"),
        ("k = te.reduce_axis((0, 8), 'k')\nte.compute((8,), lambda i: A[i, k], 'B')", A, "line 2: B uses k outside of a reduction"),
        ("n = te.var('n')\nX = te.placeholder((n,), name='X')\ntopi.exp(X)", {}, "line 2: X should have fixed, positive sizes"),
        ("\nte.compute((8,), lambda i: A[i, i] > 0, 'B')", A, "line 2: B is bool: choose from"),
        ("k = te.reduce_axis((0, 8))\nte.compute((8,), lambda i: te.sum(A[i, k], k, where=k < i))", A, "line 2: TVM drops a reduction's where"),
        ("raise SystemExit(3)", A, "line 1: SystemExit: 3"),
        ("def expression(A):\n    topi.exp(A)", A, "its function expression should give a tensor"),
        ("", A, "one of its statements should give a tensor"),
        ("A", A, "its last tensor is an input"),
        ("[topi.exp(A), topi.log(A)]", A, "the inputs and then one output"),
        ("topi.exp(A)", A | {"B": [1]}, "op.inputs has B, which the output doesn't depend on"),
        ("def expression(depth):\n    pass", A, "expression takes depth, and there is only"),
        ("topi.exp(A)\ndef reference(X):\n    pass", A, "reference takes X, and there is only"),
        ("SIZES = dict(a=1)", A, "line 1: SIZES should be a dict of plain values"),
        ("topi.exp(A)", {"A": [0]}, "op.inputs.A.shape=[0]: should have positive sizes"),
        ("topi.exp(A)", {"A": ["rows"]}, "op.inputs.A.shape=['rows']"),
        ("topi.exp(A)", {"A": {"shape": [1], "dtype": "half"}}, "op.inputs.A.dtype=half: choose from"),
        ("topi.exp(A)", {"A": {"shape": [1], "range": [1, 0]}}, "its end should be above its start"),
        ("A + 1", {"A": {"shape": [1], "dtype": "int8", "range": [0, 999]}}, "values of int8"),
    ],
)  # fmt: skip
def test_a_fault_is_told_with_its_line_and_cause(text, inputs, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        problem(text, inputs)


@pytest.mark.parametrize(
    "text",
    [
        "te.compute((8, 8), lambda i, j: A[i - i % 4, j])",
        "te.compute((9, 8), lambda i, j: te.if_then_else(i > 0, A[i - 1, j], 0.0))",
    ],
)  # fmt: skip
def test_an_index_that_stays_inside_is_not_refused(text):
    assert problem(text, A).op.input_shapes() == {"in0": (8, 8)}


def test_the_code_comes_from_one_place_and_knows_its_keys():
    with pytest.raises(UsageError, match=r"either op\.path or op\.text"):
        expr(PRODUCT, path=str(EXAMPLE))
    with pytest.raises(UsageError, match=r"unknown key op\.strid: SIZES in .* has side"):
        expr(path=str(EXAMPLE), strid=4)
    assert (
        expr(path=str(EXAMPLE), stride=4).model_dump().items() >= {"stride": 4, "side": 16}.items()
    )
