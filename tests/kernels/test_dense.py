"""matmul, layernorm, softmax and conv2d in each back end, against torch in float64."""

import dataclasses

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from orchestrator.backends.library.backend import Library
from orchestrator.backends.numpy.backend import Numpy
from orchestrator.backends.torch.backend import Torch
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.patterns import Absent
from orchestrator.ops.norm import Softmax
from orchestrator.planning.planners import Tiles
from tests import dense, support
from tests.dense import CASES, MATMULS, ROWS, agrees

TRITON = Triton(interpret=True)
FEW = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}


@settings(max_examples=60, **FEW)
@given(dense.ops)
def test_any_reference_equals_torch(op):
    random = np.random.default_rng(0)
    inputs = {name: random.normal(size=shape) for name, shape in op.input_shapes().items()}
    matrices, m, n = op.output_shape()
    rows, columns = np.arange(m // 2, m), np.arange(0, n, 2)
    reference = op.reference(op.problem(Absent(), "float32"), inputs, np.asarray)
    reference = reference["O"] if op.name == "layernorm" else reference
    expected = dense.oracle(op, *inputs.values())[matrices - 1 :, rows][:, :, columns]
    found = reference.at(slice(matrices - 1, matrices), rows, columns)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_the_libraries_are_right(name, device):
    for backend in (Library(), Torch(), *([Numpy()] if device.kind == "cpu" else [])):
        for dtype in support.dtypes_of(device):
            agrees(CASES[name], device, dtype, backend)


def test_without_torch_the_baseline_says_that_it_is_numpy():
    bare = dataclasses.replace(support.cpu(), versions={})
    notes = [Library().note(CASES[name].problem(Absent(), "float32"), bare) for name in CASES]
    assert [note is None for note in notes] == [name in MATMULS for name in CASES]
    agrees(CASES["softmax, ragged"], bare, "float32", Library())


@pytest.mark.parametrize("name", CASES)
def test_tvm_is_right(name, device):
    for dtype in support.dtypes_of(device):
        agrees(CASES[name], device, dtype)


@pytest.mark.parametrize("name", MATMULS | ROWS)
def test_triton_is_right(name, device):
    for dtype in support.dtypes_of(device):
        support.with_triton(device, agrees, CASES[name], device, dtype, TRITON)


@pytest.mark.parametrize("name", ["TN, ragged", "3 x 3", "layernorm, ragged", "softmax, ragged"])
def test_the_default_schedule_of_each_op_s_expression_is_right(name, device):
    for dtype in support.dtypes_of(device):
        agrees(CASES[name], device, dtype, schedule="default")


@pytest.mark.parametrize("backend", [Tvm(), TRITON], ids=["tvm", "triton"])
@settings(max_examples=8, **FEW)
@given(dense.ops, st.integers(0, 10**6))
def test_any_op_is_right_anywhere_in_the_space(device, backend, op, number):
    dtype = support.dtypes_of(device)[0]
    problem = op.problem(Absent(), dtype)
    assume(backend is not TRITON or op.name != "conv2d")
    configs = list(backend.space(problem, device, Tiles()))
    run = support.with_triton if backend is TRITON else lambda _, f, *a, **k: f(*a, **k)
    run(device, agrees, op, device, dtype, backend, **configs[number % len(configs)])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_the_copy_engine_takes_every_layout(layout):
    op = dense.matmul(1800, 1304, 200, layout)
    for params in (
        {"tile_rows": 128, "tile_cols": 256, "num_warps": 8},
        {"tile_rows": 64, "tile_cols": 64},
    ):
        agrees(op, support.gpu(), "float16", TRITON, bulk=1, **params)


@pytest.mark.gpu
def test_a_long_row_s_rounding_to_subnormals_is_no_wrong_result():
    problem = Softmax(shape=[2, 2**19]).problem(Absent(), "float16")
    entry = support.library(problem, support.gpu())
    assert 1e-3 < support.checked(problem, support.gpu(), entry) < 1e-2


@pytest.mark.parametrize(
    ("backend", "name", "arch", "dtype"),
    [
        (Tvm(), "TN, ragged", "sm_90", "float16"),
        (Tvm(), "3 x 3", "sm_75", "float32"),
        (Tvm(), "layernorm, ragged", "sm_90", "bfloat16"),
        (Tvm(), "softmax, long", "sm_90", "float16"),
        (TRITON, "NN, deep", "sm_90", "float16"),
        (TRITON, "layernorm, ragged", "gfx90a", "bfloat16"),
    ],
)
def test_it_compiles_without_a_gpu(backend, name, arch, dtype):
    entry = support.runnable(CASES[name].problem(Absent(), dtype), support.gpu_model(arch), backend)
    buffers = {name for launch in entry.build.manifest.launches for name in launch.buffers}
    assert buffers >= {*CASES[name].input_shapes(), "O"}
    assert all(use["registers"] > 0 for use in entry.build.manifest.resources.values())


@pytest.mark.parametrize("name", ["layernorm, stats", "softmax, ragged"])
def test_a_gpu_s_thread_divides_once_for_its_row(name):
    entry = support.runnable(CASES[name].problem(Absent(), "float32"), support.gpu_model("sm_90"))
    assert entry.build.files["kernel.cu"].count(b"/*1.000000e+00*/ / ") == 1
