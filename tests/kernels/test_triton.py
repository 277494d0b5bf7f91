"""The product kernel on a GPU or in Triton's interpreter, and all kernels compiled with no GPU."""

import dataclasses

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from orchestrator.backends.triton.backend import Triton
from orchestrator.masks.patterns import Dense, Random
from orchestrator.measure.records import Timing
from orchestrator.ops.masked_matmul import Spmm
from orchestrator.planning.planners import Tiles
from orchestrator.util.errors import StageError, Status
from tests import attentions, products, support
from tests.products import CASES, EXACT, SOME, Case, agrees

TRITON = Triton(interpret=True)
MORE = {
    "large blocks": Case((150, 200, 200), (80, 144, 136), SOME, o=EXACT, options={"batch": 1}),
    "sddmm, whole": Case((128, 192, 64), (16, 16, 64), o=SOME, options={"batch": 1}),
}
SPMM = Spmm(batch=1, heads=1, m=512, n=512, k=512, static_w=True)
PROBLEMS = {
    "sddmm": support.problem(m=512, dtype="float16"),
    "spmm": SPMM.problem(Random(sparsity=0.75, seed=0), "float16"),
    "masked_matmul": CASES["three exact masks, 12"].problem("bfloat16"),
    "attention": attentions.CASES["causal, 1025"].problem("float16"),
}


@pytest.mark.parametrize("plan", ["tiles", "dense"])
@pytest.mark.parametrize("name", CASES | MORE)
def test_every_product_equals_numpy(name, plan, device):
    dtype = "float16" if plan == "tiles" else "float32"
    support.with_triton(device, agrees, (CASES | MORE)[name], plan, device, dtype, TRITON)


@settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(products.cases, st.integers(0, 10**6))
def test_any_product_equals_numpy_anywhere_in_the_space(device, case, number):
    configs = list(TRITON.space(case.problem("float16"), device, Tiles()))
    params = configs[number % len(configs)]
    support.with_triton(device, agrees, case, "tiles", device, "float16", TRITON, **params)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_short_list_passes_the_check(name):
    problem, device = PROBLEMS[name], support.gpu()
    entries = (
        support.runnable(problem, device, TRITON, **p)
        for p in TRITON.shortlist(problem, device, Tiles())
    )
    outcomes = support.outcomes(problem, device, *entries)
    assert all(isinstance(outcome, Timing) for outcome in outcomes), outcomes


@pytest.mark.gpu
def test_offsets_hold_past_two_to_the_31():
    problem = support.problem(m=8192, k=16, block=64, heads=34, pattern=Dense(), dtype="float16")
    entry = support.runnable(problem, support.gpu(), TRITON)
    assert support.outcomes(problem, support.gpu(), entry)[0].rel_error < 5e-4


@pytest.mark.parametrize(
    ("arch", "binary", "instruction"), [("sm_90", "cubin", b"mma"), ("gfx942", "hsaco", b"v_mfma")]
)
@pytest.mark.parametrize("name", PROBLEMS)
def test_it_compiles_without_a_gpu(name, arch, binary, instruction):
    device = support.gpu_model(arch)
    assert TRITON.unsupported(PROBLEMS[name], device) is None
    build = support.runnable(PROBLEMS[name], device, TRITON, Tiles(split="never")).build
    launch = build.manifest.launches[-1]
    assert build.files[launch.binary or build.manifest.binary].startswith(b"\x7fELF")
    assert (launch.binary or build.manifest.binary).endswith(binary)
    texts = [text for file, text in build.files.items() if file.endswith((".ptx", ".amdgcn"))]
    assert instruction in texts[-1]
    assert all(used["registers"] > 4 for used in build.manifest.resources.values())
    if arch == "sm_90":  # The launch passes just the arguments that the binary takes.
        assert texts[-1].count(b".param .") == len(launch.args)


def test_a_kernel_that_outgrows_shared_memory_is_found_before_the_device():
    with pytest.raises(StageError, match="bytes of shared memory, and sm_86 has") as raised:
        support.runnable(
            PROBLEMS["spmm"],
            support.gpu_model("sm_86"),
            TRITON,
            tile_depth=128,
            tile_rows=16,
            tile_cols=256,
            num_stages=5,
        )
    assert raised.value.failure.status is Status.UNSUPPORTED


def test_the_spaces_cover_tile_shapes_warps_and_stages():
    for problem in PROBLEMS.values():
        configs = list(TRITON.space(problem, support.gpu_model("sm_90"), Tiles()))
        assert {config["num_warps"] for config in configs} == {1, 2, 4, 8}
        for name in ("tile_rows", "tile_cols", "num_stages"):
            assert len({config[name] for config in configs}) > 1


def test_what_cannot_run_says_why():
    problem, cpu = support.problem(), support.cpu()
    assert "backend.interpret=true" in Triton().unsupported(problem, cpu)
    assert "triton extra" in TRITON.unsupported(problem, dataclasses.replace(cpu, versions={}))
    assert "sm_80" in TRITON.unsupported(PROBLEMS["masked_matmul"], support.gpu_model("sm_75"))
    assert "boxes" in TRITON.unsupported_plan(problem, cpu, products.planner("cubes", problem))
