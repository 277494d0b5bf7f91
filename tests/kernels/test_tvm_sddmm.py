import dataclasses
import re
import shutil

import numpy as np
import pytest

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.patterns import Dense, Random
from orchestrator.measure import harness
from orchestrator.measure.records import Timing
from orchestrator.planning import planners
from tests import support
from tests.support import gpu_model

HALF = Random(sparsity=0.5, seed=1)
SHAPES = {
    "whole": {"m": 256},
    "one token": {"m": 1, "k": 1},
    "ragged": {"m": 100, "n": 203, "k": 48},
    "odd everything": {"m": 67, "n": 45, "k": 37, "block": (5, 7), "pattern": HALF},
    "block 1": {"m": 23, "k": 8, "block": 1, "pattern": HALF},
    "block 2": {"m": 51, "k": 6, "block": 2, "pattern": HALF},
    "block 12": {"m": 150, "k": 20, "block": 12},
    "block 17": {"m": 90, "k": 16, "block": 17, "pattern": HALF},
    "block 24": {"m": 200, "k": 80, "block": 24, "pattern": HALF},
    "block 64": {"m": 500, "k": 128, "block": 64},
    "block 80 by 300": {"m": 240, "n": 700, "k": 32, "block": (80, 300), "pattern": HALF},
    "block over the matrix": {"m": 10, "block": 128, "pattern": Dense()},
    "nearly deep": {"m": 64, "k": 250},
    "deep": {"m": 64, "k": 1000},
    "empty rows": {"m": 320, "pattern": Random(sparsity=0.97, seed=0)},
    "empty": {"m": 64, "pattern": Random(sparsity=1, seed=0)},
}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def passes(problem, device, **options):
    (outcome,) = support.outcomes(problem, device, support.runnable(problem, device, **options))
    assert isinstance(outcome, Timing), outcome
    return outcome


@shapes
def test_float32_is_right(shape, device):
    assert passes(support.problem(**shape), device).rel_error < 2e-6


@pytest.mark.gpu
@shapes
@pytest.mark.parametrize(("dtype", "limit"), [("float16", 5e-4), ("bfloat16", 4e-3)])
def test_tensor_cores_are_right(shape, dtype, limit):
    problem = support.problem(**shape, dtype=dtype)
    deep = problem.sizes["k"] >= 256
    large = {"cta_rows": 128, "cta_cols": 128} if deep else {"warp_rows": 64, "span": 256}
    for params in ({}, large):
        assert passes(problem, support.gpu(), **params).rel_error < limit


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 32, 64])
@pytest.mark.parametrize("mma_k", [8, 16])
@pytest.mark.parametrize("name", ["ragged", "odd everything", "block 64"])
def test_every_warp_tile_is_right(name, rows, mma_k):
    problem = support.problem(**SHAPES[name], dtype="float16")
    assert passes(problem, support.gpu(), warp_rows=rows, span=128, mma_k=mma_k).rel_error < 5e-4


def test_the_short_list_is_right(device):
    problem = support.problem(**SHAPES["ragged"])
    shortlist = Tvm().shortlist(problem, device, planners.Tiles())
    assert len(shortlist) > 1
    for params in shortlist:
        passes(problem, device, **params)


def test_the_corners_of_the_space_are_right(device):
    problem = support.problem(**SHAPES["ragged"])
    configs = list(Tvm().space(problem, device, planners.Tiles()))
    for params in configs[0], configs[-1]:
        passes(problem, device, **params)


def test_the_dense_plan_computes_every_block(device):
    problem = support.problem(m=100)
    assert Tvm().generate(problem, device, planners.Dense(), {}).plan.layout.shape(problem) == (
        3,
        49,
        16,
        16,
    )
    passes(problem, device, planner=planners.Dense())


def test_packed_blocks_are_in_row_major_order(device):
    """Independent of the harness's own reading of the layout."""
    problem = support.problem(m=40, k=8, heads=2, pattern=HALF)
    entry = support.runnable(problem, device)
    bench = harness.open_bench(device, support.QUICK)
    w, i = np.random.default_rng(0).integers(-4, 5, (2, 2, 40, 8)).astype(np.float32)
    arrays = {"W": w, "I": i, "O": np.ones(entry.plan.layout.shape(problem), np.float32)}
    buffers = {
        name: bench.host.upload(array) for name, array in (arrays | entry.plan.tables).items()
    }
    bench.run(entry.backend.prepare(entry.build, problem, device, buffers))
    dense = np.pad(w @ i.swapaxes(1, 2), [(0, 0), (0, 8), (0, 8)])
    kept = np.argwhere(problem.masks["output"].blocks[0]) * 16
    expected = np.stack([dense[:, r : r + 16, c : c + 16] for r, c in kept], axis=1)
    assert buffers["O"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("x86-64-v4", r"vfmadd\w+ps.*zmm"),
        ("x86-64-v3", r"vfmadd\w+ps.*ymm"),
        ("x86-64", r"mulps.*xmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_cpu_kernels_use_the_targets_vectors(arch, instruction, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)  # This linker knows one target.
    device = dataclasses.replace(support.cpu(), arch=arch)
    build = support.runnable(support.problem(), device).build
    assert re.search(instruction, build.files["kernel.s"].decode())
    assert b"TVMBackendParallelLaunch" in build.files["kernel.s"]
    assert build.manifest.resources["sddmm"]["registers"] >= 8


def test_narrower_vectors_are_right():
    assert passes(support.problem(**SHAPES["ragged"]), support.cpu(), lanes=4, reg_strips=3)


def test_a_machine_without_a_c_compiler_works(monkeypatch):
    monkeypatch.setenv("PATH", "")
    problem, device = support.problem(), support.cpu()
    entry = support.runnable(problem, device)
    assert entry.build.manifest.binary == "kernel.ll"
    assert isinstance(support.outcomes(problem, device, entry)[0], Timing)


@pytest.mark.parametrize(
    ("arch", "dtype", "name", "instruction"),
    [
        ("sm_90", "float16", "whole", "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
        ("sm_90", "float16", "odd everything", "mma.sync.aligned.m16n8k16"),
        ("sm_90", "bfloat16", "deep", "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
        ("sm_75", "float16", "block 12", "mma.sync.aligned.m16n8k8"),
        ("sm_90", "float32", "ragged", "fma.rn.f32"),
    ],
)
def test_cuda_compiles_without_a_gpu(arch, dtype, name, instruction):
    problem = support.problem(**SHAPES[name], dtype=dtype)
    build = support.runnable(problem, gpu_model(arch)).build
    (launch,) = build.manifest.launches
    assert instruction in build.files["kernel.ptx"].decode()
    assert build.files["kernel.cubin"].startswith(b"\x7fELF")
    assert b"cuda/std/type_traits" not in build.files["kernel.cu"]  # It is slow to parse.
    assert {"W", "I", "O", "rows", "cols", "slots"} <= set(launch.args)
    assert launch.block[0] % 32 == 0
    resources = build.manifest.resources[launch.kernel]
    assert resources["registers"] > 16
    assert resources["spill_store_bytes"] == resources["stack_bytes"] == 0
    assert (resources["shared_bytes"] > 0) == (dtype == "float32")
    assert (launch.dynamic_shared_bytes > 0) == (name == "deep")


def test_a_warps_share_grows_with_the_problem():
    shares = []
    for m in (128, 512, 1024, 2048, 8192):
        problem = support.problem(m=m, heads=8, dtype="float16")
        params = Tvm().generate(problem, gpu_model("sm_90"), planners.Tiles(), {}).params
        shares.append(params["warp_rows"] * params["span"])
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (16 * 32, 64 * 256)


def test_an_empty_mask_compiles_to_one_bare_launch():
    problem = support.problem(**SHAPES["empty"], dtype="float16")
    (launch,) = support.runnable(problem, gpu_model("sm_90")).build.manifest.launches
    assert (launch.args, launch.grid, launch.block) == ((), (1, 1, 1), (32, 1, 1))


@pytest.mark.gpu
def test_offsets_hold_past_two_to_the_31():
    problem = support.problem(m=8192, k=16, block=64, heads=34, pattern=Dense(), dtype="float16")
    assert passes(problem, support.gpu()).rel_error < 5e-4


def test_what_cannot_run_says_why():
    assert "float32 only" in Tvm().unsupported(support.problem(dtype="float16"), support.cpu())
    assert "sm_80" in Tvm().unsupported(support.problem(dtype="bfloat16"), gpu_model("sm_75"))
