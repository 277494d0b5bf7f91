"""Expressions under their schedules, and the files that are handed over with them."""

import dataclasses
import json
import math
import runpy
import shutil

import numpy as np
import pytest

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.engine.point import Options, Point, Request
from orchestrator.engine.result import Result
from orchestrator.export.standalone import standalone_files
from orchestrator.masks.patterns import Absent
from orchestrator.search.base import Verdict
from orchestrator.search.steps import Trial
from orchestrator.util.errors import Status
from tests import support
from tests.expressions import EXAMPLE, FACTORS, PRODUCT, expr, problem, relative_error, through_nvcc

INTEGERS = {"shape": [16, 16], "dtype": "int8"}
WIDE = """\
k = te.reduce_axis((0, 256))
wide = lambda value: value.astype("float32")
C = te.compute((128, 192), lambda i, j: te.sum(wide(A[i, k]) * wide(B[j, k]), k))
topi.nn.relu(C).astype(dtype)
"""
# Two reductions along different axes can't be one kernel.
STAGES = "Y = X - topi.max(X, 0, keepdims=True)\ntopi.sum(topi.exp(Y.astype('float32')), 1) * gain"
CASES = {
    "product": (PRODUCT, FACTORS),
    "wide product": (WIDE, {"A": [128, 256], "B": [192, 256]}),
    "primes": (PRODUCT, {"A": [37, 53], "B": [53, 1031]}),
    "stages": (STAGES, {"X": [40, 300], "gain": {"shape": [40], "dtype": "float32"}}),
    "scalar": ("topi.sum(A.astype('float32') * A.astype('float32'))", {"A": [70, 90]}),
    "range": ("topi.log(A)", {"A": {"shape": [999], "range": [2, 3]}}),
    "gather": (
        "topi.take(A, at, axis=0)",
        {"A": [50, 8], "at": {"shape": [7], "dtype": "int64", "range": [0, 50]}},
    ),
    "integers": (
        "topi.matmul(A.astype('int32'), B.astype('int32'))",
        {"A": INTEGERS, "B": INTEGERS},
    ),
    "pool": ("topi.nn.pool2d(A, (3, 3), (2, 2), (1, 1), (1,) * 4, 'max')", {"A": [2, 3, 9, 9]}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_default_schedule_passes_the_check(name, device):
    for dtype in support.dtypes_of(device):
        posed = problem(*CASES[name], dtype)
        error = support.checked(posed, device, support.runnable(posed, device))
        assert isinstance(error, float), error


@pytest.mark.parametrize("stride", [2, 4])
def test_the_example_is_torch_s_transposed_convolution(stride, device):
    posed = problem(path=str(EXAMPLE), side=5, channels=6, filters=4, stride=stride)
    for entry in (support.runnable(posed, device), support.library(posed, device)):
        assert support.checked(posed, device, entry) < 1e-6


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("A @ B", None, ""),
        ("A @ B + 0.01", Status.WRONG_RESULT, "relative error"),
        ("A", Status.RUNTIME_ERROR, "should give an array of (32, 64), and gave (32, 48)"),
        ("A @ A", Status.RUNTIME_ERROR, "op.text, line 4: ValueError"),
        ("A @ B * np.nan", Status.RUNTIME_ERROR, "the reference has NaN"),
    ],
)
def test_the_user_s_reference_is_what_counts(body, status, message, device):
    posed = problem(f"{PRODUCT}def reference(B, A):\n    return {body}", FACTORS)
    outcome = support.checked(posed, device, support.runnable(posed, device))
    assert getattr(outcome, "status", None) == status
    assert message in getattr(outcome, "message", "")


def handed_over(posed, device):
    build = support.runnable(posed, device).build
    return standalone_files(posed, build, 12.5, [(build, 13.0), (build, math.inf)])


def test_a_cpu_kernel_runs_from_its_files_and_tvm_reads_its_records(tmp_path):
    posed = problem(PRODUCT, {"B": FACTORS["B"], "A": FACTORS["A"]})
    for name, content in handed_over(posed, support.cpu()).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert f"# {PRODUCT.splitlines()[1]}\n" in (tmp_path / "kernel.tvm.py").read_text()
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in FACTORS.values())
    assert relative_error(runpy.run_path(str(tmp_path / "launch.py"))["launch"](b, a), a @ b) < 1e-6

    from tvm.s_tir.meta_schedule.database import JSONDatabase

    database = JSONDatabase(work_dir=str(tmp_path / "records"), allow_missing=False)
    best, failed = database.get_all_tuning_records()
    assert [float(record.run_secs[0]) for record in (best, failed)] == [13e-6, 1e10]
    assert (
        "T.parallel" in database.query_schedule(best.workload.mod, best.target, "main").mod.script()
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_launch_code_has_every_kernel_and_builds_with_nvcc(tmp_path):
    gpu = support.gpu()
    device = gpu or support.gpu_model("sm_90")
    files = handed_over(problem(STAGES + "  # ends in \\", CASES["stages"][1], "float16"), device)
    summary, source = json.loads(files["summary.json"]), files["kernel.cu"].decode()
    assert (summary["time_us"], [o["name"] for o in summary["operands"][:2]]) == (
        12.5,
        ["X", "gain"],
    )
    assert source.startswith("// Y = X - topi.max")
    assert len(summary["launches"]) > 1
    assert summary["workspace_bytes"] >= 600
    for launch in summary["launches"]:
        assert f"__launch_bounds__({math.prod(launch['block'])}) {launch['kernel']}(" in source
        sizes = f"grid{tuple(launch['grid'])}, block{tuple(launch['block'])}"
        assert sizes in files["launch.cu"].decode()
    call = through_nvcc(tmp_path, files, device.arch)
    if gpu:
        import torch

        x, (gain, out) = torch.randn(40, 300).half().cuda(), torch.randn(2, 48).cuda()[:, :40]
        call(x, gain, out)
        assert torch.allclose(out, (x - x.amax(0)).float().exp().sum(1) * gain, rtol=1e-4)


def test_float16_products_reach_the_tensor_cores():
    entry = support.runnable(problem(*CASES["wide product"], "float16"), support.gpu_model("sm_90"))
    assert b"wmma.mma" in entry.build.files["kernel.ptx"]


def test_without_torch_the_code_s_baseline_is_left_out_with_a_note():
    options = Options.model_construct(dtype="auto", baseline="library")
    request = Request(options, expr(path=str(EXAMPLE)), {}, {"mask": Absent()}, Tvm(), *[None] * 5)
    bare = dataclasses.replace(support.cpu(), versions={})
    with_torch, without = (Point(0, request, device) for device in (support.cpu(), bare))
    assert (with_torch.baseline is None, without.baseline) == (False, None)
    (note,) = Result(without, Verdict(Trial(None)), cached=False)._notes()
    assert "torch is not installed" in note
