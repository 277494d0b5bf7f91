"""TVM's kernels on a CPU and on Hopper, and Triton's on a GPU or in its interpreter."""

import dataclasses
import mmap
import re
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from orchestrator.backends.library.backend import Library
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.attention import arguments
from orchestrator.masks.base import Pattern
from orchestrator.masks.patterns import Longformer, Window
from orchestrator.masks.token_patterns import Causal, Document, Sliding
from orchestrator.measure import harness
from orchestrator.measure.buffers import Workspace
from orchestrator.planning.planners import Dense, OnDevice, Tiles
from orchestrator.util.errors import Status
from tests import attentions, support
from tests.attentions import CASES, FORCED, Case, agrees, passes
from tests.products import SOME

LONGFORMER = Longformer(**{"local": 2, "global": 1, "dilation": 1})
TRITON = Triton(interpret=True)
FEW_EXAMPLES = settings(
    max_examples=6, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("name", CASES)
def test_tvm_equals_numpy_and_passes_the_check_beside_the_baseline(name):
    case, device = CASES[name], support.cpu()
    passes(case, device, agrees(case, device, Tvm()), support.library(case.problem(), device))


@pytest.mark.parametrize("name", CASES)
def test_triton_equals_numpy(name, device):
    support.with_triton(device, agrees, CASES[name], device, TRITON, "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_triton_passes_the_check_beside_the_baseline(name, dtype):
    case, device = CASES[name], support.gpu()
    entries = agrees(case, device, TRITON, dtype), support.library(case.problem(dtype), device)
    passes(case, device, *entries, dtype=dtype)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.head_dim % 8 == 0])
def test_tvm_on_hopper_equals_numpy_and_passes_the_check(name, dtype):
    case, device = CASES[name], support.gpu()
    passes(case, device, agrees(case, device, Tvm(), dtype), dtype=dtype)


@pytest.mark.hopper
@pytest.mark.parametrize("scale", [2, 4, 12])
@pytest.mark.parametrize("planner", [Tiles(), Dense()])
def test_on_hopper_late_large_scores_replace_the_maximum(planner, scale):
    """Wide scores make some steps keep the last maximum, and others look for a new one."""
    case = Case(130, 700, 64, (16, 16), SOME)
    problem, device = case.problem("float16"), support.gpu()
    entry = support.runnable(problem, device, Tvm(), planner)
    *inputs, actual = support.arrays_after_a_call(problem, device, entry, scale)
    np.testing.assert_allclose(actual, case.reference(*inputs), rtol=0, atol=4e-3 * scale)


@pytest.mark.hopper
@pytest.mark.parametrize("head_dim", [40, 128])
@pytest.mark.parametrize("index", range(15))
def test_on_hopper_the_space_is_right_for_long_and_short_jobs(index, head_dim):
    case = Case(600, 600, head_dim, (16, 16), LONGFORMER, heads=3, batch=2)
    configs = list(Tvm().space(case.problem("float16"), support.gpu(), Tiles()))
    planner = (Tiles(), *FORCED)[(index + index // 3) % 3]
    agrees(case, support.gpu(), Tvm(), "float16", planner, **configs[index % len(configs)])


@pytest.mark.parametrize("head_dim", [64, 128])
def test_hoppers_kernel_compiles_without_a_gpu(head_dim):
    problem = dataclasses.replace(CASES["stride"], head_dim=head_dim).problem("float16")
    for params in Tvm().shortlist(problem, device := support.gpu_model("sm_90"), Tiles())[::2]:
        build = support.runnable(problem, device, **params).build
        support.assert_runs_wgmma_freely(build, spill_bytes=16)  # Those of a producer.
        assert any(b"cp.async.bulk.tensor" in text for text in build.files.values())


@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim", "reason"),
    [
        ("sm_80", "float16", 64, "sm_90"),
        ("sm_100", "float16", 64, "sm_90"),
        ("sm_90", "float32", 64, "float16 or bfloat16"),
        ("sm_90", "float16", 20, "multiple of 8"),
        ("sm_90", "float16", 256, "up to 128"),
    ],
)
def test_on_other_gpus_and_heads_tvm_points_to_triton(arch, dtype, head_dim, reason):
    problem = dataclasses.replace(CASES["stride"], head_dim=head_dim).problem(dtype)
    assert re.search(
        f"{reason}.*backend=triton", Tvm().unsupported(problem, support.gpu_model(arch))
    )


@FEW_EXAMPLES
@given(attentions.cases)
def test_any_attention_of_triton_equals_numpy(device, case):
    support.with_triton(device, agrees, case, device, TRITON)


@FEW_EXAMPLES
@given(attentions.cases)
def test_any_attention_of_tvm_equals_numpy(case):
    agrees(case, support.cpu(), Tvm())


@pytest.mark.hopper
@FEW_EXAMPLES
@given(attentions.cases)
def test_any_attention_of_tvm_on_hopper_equals_numpy(case):
    head_dim = min(128, -(-case.head_dim // 8) * 8)  # The sizes that this kernel takes.
    agrees(dataclasses.replace(case, head_dim=head_dim), support.gpu(), Tvm(), "float16")


def test_scores_that_would_overflow_and_the_dense_plan(device):
    case = CASES["rows with no keys, and late keys"]
    support.with_triton(device, agrees, case, device, TRITON, planner=Dense(), scale=12)
    agrees(case, support.cpu(), Tvm(), planner=Dense(), scale=12)


def test_the_corners_of_the_spaces_are_right(device):
    case = CASES["a layout for each head, grouped"]
    for backend, where in ((TRITON, device), (Tvm(), support.cpu())):
        configs = list(backend.space(case.problem(), where, Tiles()))
        for params in configs[0], configs[len(configs) // 2], configs[-1]:
            support.with_triton(where, agrees, case, where, backend, **params)


@pytest.mark.parametrize(
    ("backend", "arch"), [(Tvm(), None), (Tvm(), "sm_90"), (TRITON, "sm_80"), (TRITON, "gfx90a")]
)
def test_one_build_serves_every_mask_length_and_batch(backend, arch):
    device, dtype = (support.gpu_model(arch), "float16") if arch else (support.cpu(), "float32")
    params = {"tile_rows": 64, "tile_cols": 64} if arch else {"reg_strips": 1}
    cases = [dataclasses.replace(c, head_dim=64) for c in CASES.values() if c.block[1] % 16 == 0]
    jobs = [(case, Tiles(reorder="never")) for case in cases] + [(cases[0], Dense())]
    jobs += [(cases[0], OnDevice())] * (backend.plans_on_device and device.kind != "rocm")
    made = (backend.generate(case.problem(dtype), device, plan, params) for case, plan in jobs)
    assert len({one.assembly.parts["attention"].build_key for one in made}) == 1


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1) | st.integers(1, 99))
def test_an_inverse_gives_the_exact_quotient(number, divisor):
    for own in (number, max(0, number // divisor * divisor - 1), 2**31 - 1):
        shift, factor = divmod(arguments.inverse(divisor), 2**32)
        assert 2 * own * factor >> 32 >> shift == own // divisor


@pytest.mark.parametrize("planner", [Tiles(), OnDevice()])
def test_few_queries_have_their_keys_split_and_their_heads_packed(planner):
    problem = CASES["few queries on many keys"].problem("float16")
    for backend in (Tvm(), TRITON):
        how = support.gpu_model("sm_90"), planner, {"tile_cols": 64}
        steps = backend.generate(problem, *how).assembly.steps
        assert [step.part for step in steps[-2:]] == ["attention", "combine"]
        assert steps[-2].scalars["pack"] == 3


def test_triton_merges_split_keys_with_any_scores(device):
    device = dataclasses.replace(device, units=device.units if device.kind == "cuda" else 40)
    case = CASES["few queries on many keys"]
    assert "combine" in TRITON.generate(case.problem(), device, Tiles(), {}).assembly.parts
    support.with_triton(
        support.cpu() if device.kind == "cpu" else device, split_agrees, case, device
    )


def split_agrees(case, planned_for):
    problem, device = case.problem(), support.cpu() if planned_for.kind == "cpu" else planned_for
    entry = support.runnable(problem, planned_for, TRITON)
    assert isinstance(support.checked(problem, device, entry), float)


ON_DEVICE = {
    "blocks": CASES["stride"],
    "ranges": Case(130, 130, 32, (16, 16), Sliding(window=40, sinks=3, causal=True)),
    "documents": Case(150, 150, 32, (16, 16), Document(lengths=None, count=4, seed=0, causal=True)),
}


@pytest.mark.hopper
@pytest.mark.parametrize("params", [{"tile_rows": 192}, {"tile_rows": 128, "tile_cols": 128}])
@pytest.mark.parametrize("form", ON_DEVICE)
def test_on_hopper_the_largest_tiles_are_planned_on_the_device(form, params):
    case = dataclasses.replace(ON_DEVICE[form], q_len=450, kv_len=450)
    agrees(case, support.gpu(), Tvm(), "float16", OnDevice(), **params)


@pytest.mark.parametrize("form", ON_DEVICE)
def test_a_call_that_plans_its_mask_passes_the_check(form, device):
    pairs = [(Tvm(), "float32")] if device.kind == "cpu" else [(TRITON, "float16")]
    for backend, dtype in pairs + [(Tvm(), "bfloat16")] * (device.arch == "sm_90"):
        entry = agrees(ON_DEVICE[form], device, backend, dtype, OnDevice())
        assert form in entry.build.manifest.launches[0].kernel
        passes(ON_DEVICE[form], device, entry, dtype=dtype)


class LastBlock(Pattern):
    def keeps(self, i, j):
        return j == j.max()


def far_keys(device, backend, dtype):
    """Each of two heads has 2^31 keys' elements and more, of which only the last are touched."""
    case = Case(3, 2**24 + 64, 128, (16, 64), LastBlock())
    problem, bench = case.problem(dtype), harness.open_bench(device, support.QUICK)
    entry, shape = support.runnable(problem, device, backend), problem.op.input_shapes()["K"]
    if device.kind == "cpu":  # Pages that nobody touches take no memory.
        no_reserve = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000
        keys = np.frombuffer(mmap.mmap(-1, 4 * int(np.prod(shape)), no_reserve), dtype)
    else:
        keys = bench.full(int(np.prod(shape)), 0, dtype)
    q, keys, out = (
        bench.normal((1, 2, 3, 128), dtype),
        keys.reshape(shape),
        bench.full(768, 0, dtype),
    )
    keys[:, :, -64:] = bench.normal((1, 2, 64, 128), dtype)
    tables = {name: bench.host.upload(table) for name, table in entry.plan.tables.items()}
    buffers = {"Q": q, "K": keys, "V": keys, "O": out} | tables
    bench.run(backend.prepare(entry.build, problem, device, buffers))
    q, last = np.array(q.tolist()), np.array(keys[:, :, -64:].tolist())
    expected = dataclasses.replace(case, kv_len=64).reference(q, last, last)
    np.testing.assert_allclose(out.tolist(), expected.ravel(), atol=3e-3)


def test_offsets_of_keys_hold_past_two_to_the_31(device):
    far_keys(device, *((Tvm(), "float32") if device.kind == "cpu" else (TRITON, "float16")))


@pytest.mark.hopper
def test_offsets_of_keys_hold_past_two_to_the_31_on_hopper():
    far_keys(support.gpu(), Tvm(), "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [TRITON, pytest.param(Tvm(), marks=pytest.mark.hopper)])
def test_offsets_of_queries_hold_past_two_to_the_31(backend):
    import torch

    case, device = Case(2**17, 64, 128, (64, 64), LastBlock(), 130, 1), support.gpu()
    problem = case.problem("float16")
    entry = support.runnable(problem, device, backend)
    shapes = problem.op.input_shapes() | {"O": problem.op.output_shape()}
    arrays = {n: torch.randn(s, dtype=torch.float16, device="cuda") for n, s in shapes.items()}
    tables = {name: torch.tensor(table, device="cuda") for name, table in entry.plan.tables.items()}
    spans = Workspace(
        harness.open_bench(device, support.QUICK), entry.build.manifest.workspace
    ).spans
    backend.prepare(entry.build, problem, device, arrays | tables | spans)()
    q, k, v = (arrays[name][:, -1:, -64:].double().cpu().numpy() for name in "QKV")
    expected = dataclasses.replace(case, q_len=64, heads=1).reference(q, k, v)
    np.testing.assert_allclose(arrays["O"][-1:, -64:].cpu(), expected, atol=3e-3)


@pytest.mark.parametrize(("arch", "instruction"), [("x86-64-v4", "zmm"), ("aarch64", "fmla")])
def test_tvm_compiles_for_other_cpus_and_calls_no_libm(arch, instruction, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)  # This linker knows one target.
    device = dataclasses.replace(support.cpu(), arch=arch)
    assembly = support.runnable(CASES["stride"].problem(), device).build.files["kernel.s"].decode()
    assert instruction in assembly
    assert not re.search(r"\bexp2?f\b", assembly)


@pytest.mark.parametrize(
    ("mask", "density"),
    [
        (Causal(offset=0), 0.5),
        (Causal(offset=-9), 0.5),
        (Causal(offset=1), 1),
        (Window(local=2), 1),
    ],
)
def test_the_baseline_is_causal_wherever_that_covers_the_mask(mask, density):
    problem, cpu = Case(128, 128, 32, (16, 16), mask).problem(), support.cpu()
    assert Library().solves(problem, cpu).density == pytest.approx(density, abs=0.01)
    bare = dataclasses.replace(cpu, versions={})
    assert "NumPy" in Library().note(problem, bare)
    passes(Case(128, 128, 32, (16, 16), mask), bare, support.library(problem, bare))


def test_the_check_notices_one_key_too_many_at_a_causal_edge():
    right, wrong = (Case(300, 300, 32, (16, 16), Causal(offset=n)).problem() for n in (0, 1))
    (outcome,) = support.outcomes(right, support.cpu(), support.runnable(wrong, support.cpu()))
    assert outcome.status is Status.WRONG_RESULT
