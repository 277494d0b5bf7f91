"""The backward pass and the score options of each back end, under the harness's check."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.token_patterns import Causal, Document, Sliding
from orchestrator.measure import harness
from orchestrator.measure.check import checks_of
from orchestrator.measure.workload import Workload
from orchestrator.planning.planners import Dense, Layout, OnDevice, Tiles
from orchestrator.util.errors import StageError, Status
from tests import attentions, support
from tests.attentions import BACKWARD, CASES, EVERYTHING, FORCED, TWO_PARTS, Case
from tests.kernels.test_attention import FEW_EXAMPLES, LONGFORMER, ON_DEVICE, TRITON

KEYS = pytest.mark.parametrize("keys", [BACKWARD, EVERYTHING], ids=["backward", "everything"])
GROUPED, EMPTY_ROWS = CASES["a layout for each head, grouped"], CASES["rows before the first key"]
OPTIONS = {"softcap": 3.0, "alibi": True, "bias": True, "sinks": True}


def is_right(case, device, backend, dtype="float32", planner=None, **params):
    problem = case.problem(dtype)
    entry = support.runnable(problem, device, backend, planner, **params)
    assert isinstance(error := support.checked(problem, device, entry), float), error
    return entry


@pytest.mark.parametrize("name", CASES)
def test_tvm_on_a_cpu(name):
    is_right(CASES[name].having(BACKWARD, head_dim=32), support.cpu(), Tvm())


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.block == (16, 16)])
def test_tvm_on_a_cpu_with_every_option_and_an_odd_head(name):
    is_right(CASES[name].having(EVERYTHING, head_dim=20), support.cpu(), Tvm())


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_alone(option, device):
    case = Case(20, 40, 16, (16, 16), Causal(offset=-3), 2, 1, keys={"pass": "both"})
    case = case.having(case.keys | {option: OPTIONS[option], "q_offset": 5})
    support.with_triton(device, is_right, case, device, TRITON)
    if device.arch == "sm_90":
        is_right(case, device, Tvm(), "float16")


@pytest.mark.parametrize(("case", "keys"), [(GROUPED, BACKWARD), (EMPTY_ROWS, EVERYTHING)])
def test_triton(case, keys, device):
    support.with_triton(device, is_right, case.having(keys, batch=1), device, TRITON)


@pytest.mark.gpu
@KEYS
@pytest.mark.parametrize("name", CASES)
def test_triton_on_a_gpu(name, keys):
    dtype = "bfloat16" if keys is BACKWARD else "float32"
    is_right(CASES[name].having(keys, head_dim=40), support.gpu(), TRITON, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_heads_of_256_values_on_a_gpu(dtype):
    is_right(GROUPED.having(EVERYTHING, head_dim=256), support.gpu(), TRITON, dtype)


@pytest.mark.hopper
@KEYS
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, "float16"), (104, "bfloat16")])
@pytest.mark.parametrize("name", CASES)
def test_tvm_on_hopper(name, head_dim, dtype, keys):
    is_right(CASES[name].having(keys, head_dim=head_dim), support.gpu(), Tvm(), dtype)


@pytest.mark.hopper
@pytest.mark.parametrize("head_dim", [40, 128])
@pytest.mark.parametrize("index", range(12))
def test_on_hopper_the_space_is_right_for_long_and_short_jobs(index, head_dim):
    case = Case(600, 600, head_dim, (16, 16), LONGFORMER, 4, 2, batch=2, keys=BACKWARD)
    configs, params = list(Tvm().space(case.problem("float16"), support.gpu(), Tiles())), {}
    for part in ("dq", "dkv"):
        own = {tuple(item for item in c.items() if item[0].startswith(part)) for c in configs}
        params |= sorted(own)[index % len(own)]
    is_right(case, support.gpu(), Tvm(), "float16", **params)


@pytest.mark.parametrize("planner", FORCED, ids=["two parts", "cut"])
@pytest.mark.parametrize("case", [TWO_PARTS, GROUPED], ids=["one layout", "by head"])
def test_rows_that_are_in_several_jobs_are_merged(case, planner, device):
    case = case.having(EVERYTHING, head_dim=20 if device.kind == "cpu" else 40)
    pairs = [(Tvm(), "float32")] if device.kind == "cpu" else [(TRITON, "float16")]
    for backend, dtype in pairs + [(Tvm(), "bfloat16")] * (device.arch == "sm_90"):
        entry = is_right(case, device, backend, dtype, planner)
        assert {"merges", "dq.merges", "dkv.merges"} <= entry.plan.tables.keys()


def test_triton_merges_two_parts(device):
    case = TWO_PARTS.having(
        {"pass": "both", "sinks": True, "lse": True}, batch=1, heads=2, kv_heads=1
    )
    support.with_triton(device, merges_two_parts, case, device)


def merges_two_parts(case, device):
    entry = is_right(case, device, TRITON, "float32", FORCED[0])
    assert entry.plan.stats["reordered_parts"] == 2


@pytest.mark.hopper
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("planner", [Tiles(), OnDevice(), *FORCED])
def test_on_hopper_thread_blocks_take_many_jobs(planner, head_dim):
    mask = Sliding(window=200, sinks=3, causal=True)
    case = Case(1100, 1100, head_dim, (16, 16), mask, 32, 8, batch=3, keys={"pass": "both"})
    entry = is_right(case, support.gpu(), Tvm(), "bfloat16", planner)
    assert "clear_kernel" in [launch.kernel for launch in entry.build.manifest.launches]


@pytest.mark.parametrize("form", ON_DEVICE)
def test_a_call_that_plans_its_mask(form, device):
    case = ON_DEVICE[form].having(BACKWARD, head_dim=32, kv_heads=1)
    pairs = [(Tvm(), "float32")] if device.kind == "cpu" else [(TRITON, "float16")]
    for backend, dtype in pairs + [(Tvm(), "bfloat16")] * (device.arch == "sm_90"):
        is_right(case, device, backend, dtype, OnDevice())


@FEW_EXAMPLES
@given(attentions.cases, st.sampled_from([Tiles(), Dense(), *FORCED]))
def test_any_attention(device, case, planner):
    if device.kind == "cuda":
        is_right(case.having(BACKWARD), device, TRITON, "float16", planner)
    if device.kind == "cpu" or device.arch == "sm_90":
        dtype = "float32" if device.kind == "cpu" else "float16"
        is_right(case.having(BACKWARD, head_dim=32), device, Tvm(), dtype, planner)


def test_the_largest_tiles_of_a_cpu():
    params = {
        f"{part}_{key}": size
        for part in ("dq", "dkv")
        for key, size in (("reg_strips", 4), ("tile_cols", 16))
    }
    case = ON_DEVICE["ranges"].having(BACKWARD)
    is_right(case, support.cpu(), Tvm(), planner=OnDevice(), **params)


@pytest.mark.parametrize(("head_dim", "keys"), [(64, BACKWARD), (128, BACKWARD), (64, OPTIONS)])
def test_hoppers_kernels_compile_without_a_gpu(head_dim, keys):
    problem = CASES["stride"].having(keys, head_dim=head_dim).problem("bfloat16")
    build = support.runnable(problem, support.gpu_model("sm_90")).build
    support.assert_runs_wgmma_freely(build, spill_bytes=48)  # Those of a producer.


@pytest.mark.parametrize(("arch", "head_dim"), [("sm_86", 256), ("gfx90a", 64)])
def test_tritons_kernels_fit_other_gpus(arch, head_dim):
    problem = CASES["stride"].having(BACKWARD | OPTIONS, head_dim=head_dim).problem("float16")
    build = support.runnable(problem, support.gpu_model(arch), TRITON, Tiles(split="never")).build
    assert len(build.manifest.launches) == 3


def test_an_option_that_is_off_is_no_parameter():
    problem = CASES["stride"].having({"pass": "both"}).problem()
    for backend in (Tvm(), TRITON):
        for part in backend.generate(problem, support.cpu(), Tiles(), {}).assembly.parts.values():
            names = (
                part.recipe.buffers if backend == Tvm() else part.recipe.tensors | part.recipe.types
            )
            assert not [n for n in names if n.startswith(("bias", "slopes", "softcap", "sinks"))]


@pytest.mark.parametrize("name", ["O", "LSE", "dQ", "dK", "dV", "dsinks"])
def test_the_check_notices_a_fault_in_one_block_of_each_output(name):
    problem, cpu = CASES["stride"].having(EVERYTHING, head_dim=20).problem(), support.cpu()
    workload = Workload(harness.open_bench(cpu, support.QUICK), problem, cpu, support.QUICK, False)
    loaded = workload.admit(support.runnable(problem, cpu))

    def faulty():
        loaded.call()
        loaded.outputs[name].array.reshape(-1)[-16:] *= 1.01

    with pytest.raises(StageError, match=f"^{name}: "):
        workload.check(dataclasses.replace(loaded, call=faulty))


def test_the_log_sum_exp_of_no_keys_must_be_minus_infinity():
    right, wrong = (
        Case(40, 40, 32, (16, 16), Causal(offset=n), keys={"lse": True}) for n in (-3, -2)
    )
    is_right(right, support.cpu(), Tvm())
    entry = support.runnable(wrong.problem(), support.cpu())
    assert support.checked(right.problem(), support.cpu(), entry).status is Status.WRONG_RESULT


def like_flash_attention(kept, q, k, v, do):
    """It sums in float32, and rounds O, P and dS to 16 bits, as any such kernel must."""
    dtype, (q, k, v, do) = q.dtype, (x.float() for x in (q, k, v, do))
    scale = q.shape[-1] ** -0.5
    p = (q @ k.mT * scale).masked_fill(~kept, -torch.inf).softmax(-1).nan_to_num()
    out = (p.to(dtype).float() @ v).to(dtype).float()
    ds = (p * (do @ v.mT - (do * out).sum(-1, keepdim=True))).to(dtype).float()
    found = ds @ k * scale, ds.mT @ q * scale, p.to(dtype).float().mT @ do
    return [x.to(dtype).double().numpy() for x in found]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "case",
    [
        Case(
            1024,
            1024,
            128,
            (16, 16),
            Document(lengths=[254] + [2] * 385, count=1, seed=0, causal=True),
            4,
        ),
        Case(512, 512, 64, (16, 16), Document(lengths=[510, 2], count=1, seed=0, causal=True), 32),
        Case(2, 1500, 128, (16, 16), Causal(offset=1500), 16),
        Case(64, 64, 32, (16, 16), Sliding(window=1, sinks=0, causal=True), 2),
    ],
)
def test_the_check_allows_for_what_cancels_and_for_no_more(case, dtype):
    problem, kind = case.having(BACKWARD).problem(dtype), getattr(torch, dtype)
    bench, _ = harness.open_bench(support.cpu(), support.QUICK), torch.manual_seed(0)
    given = {n: torch.randn(problem.operands[n].shape).to(kind) for n in ("Q", "K", "V", "dO")}
    for tolerance in (None, 0.05):
        inputs = {name: x.double().numpy() for name, x in given.items()}
        checks = checks_of(bench, problem, Layout.MATRIX, inputs).values()
        found = like_flash_attention(torch.tensor(case.kept()), *given.values())
        for check, gradient in zip(checks, found, strict=True):
            check.relative_error(gradient, tolerance)
            if not tolerance and case.q_len > 64:
                gradient[0, 0, 16:32] *= 1.05
                with pytest.raises(StageError, match=r"block \(1, "):
                    check.relative_error(gradient)
        problem.op.hard_inputs(problem)[0].make(given)
