"""Every plan, compiled and run, against a reference that shares no code with the harness's."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.patterns import Random
from orchestrator.measure.records import Timing
from orchestrator.ops.masked_matmul import Spmm
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.util.devices import Device
from tests import products, support
from tests.products import CASES, PLANS, agrees

# Cubes and merged boxes run through the same code, so each case takes one of the two.
PLANNED = [
    (name, plan)
    for at, name in enumerate(CASES)
    for plan in ("dense", "tiles", ("merged", "cubes")[at % 2])
]


@pytest.mark.parametrize(("name", "plan"), PLANNED)
def test_every_plan_equals_numpy_and_passes_the_check(name, plan, device):
    entry, problem = agrees(CASES[name], plan, device), CASES[name].problem()
    outcomes = support.outcomes(problem, device, entry, support.library(problem, device))
    assert all(isinstance(outcome, Timing) for outcome in outcomes), outcomes


@settings(max_examples=8, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(products.cases, st.sampled_from(PLANS[::-1]), st.sampled_from(["float16", "float32"]))
def test_any_product_equals_numpy(device, case, plan, dtype):
    agrees(case, plan, device, dtype if device.kind == "cuda" else "float32")


def test_a_tile_of_several_block_rows_on_request(device):
    entry = agrees(CASES["three exact masks, 12"], Tiles(rows=36, columns=24), device)
    assert entry.plan.tables["slots"].shape[1:] == (3, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", CASES)
def test_tensor_cores_equal_numpy(name, plan):
    agrees(CASES[name], plan, support.gpu(), "bfloat16" if plan == "merged" else "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["three exact masks, 12", "weight, 16"])
def test_every_thread_block_is_right(name, dtype):
    for params in Tvm().shortlist(CASES[name].problem(dtype), support.gpu(), Tiles()):
        agrees(CASES[name], "tiles", support.gpu(), dtype, **params)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["output by head", "weight, 16"])
def test_the_space_is_right(name, dtype):
    for params in list(Tvm().space(CASES[name].problem(dtype), support.gpu(), Tiles()))[::5]:
        agrees(CASES[name], "tiles", support.gpu(), dtype, **params)


@pytest.mark.gpu
def test_the_path_of_older_gpus_is_right():
    older = {"asynchronous": 0, "mma_k": 8, "cta_depth": 32, "stages": 2}
    agrees(CASES["three exact masks, 12"], "tiles", support.gpu(), "float16", **older)


@pytest.mark.parametrize(
    ("arch", "name", "plan", "instruction"),
    [
        ("sm_90", "input, odd", "tiles", "cp.async.cg"),
        ("sm_75", "weight, 16", "tiles", "mma.sync.aligned.m16n8k8"),
        ("sm_90", "empty weight", "cubes", "combine"),
    ],
)
def test_cuda_compiles_without_a_gpu(arch, name, plan, instruction):
    problem, device = CASES[name].problem("float16"), Device("cuda", "a model", arch, 132, {})
    build = support.runnable(problem, device, planner=products.planner(plan, problem)).build
    assert any(instruction.encode() in text for file, text in build.files.items() if ".ptx" in file)
    assert all(r["spill_store_bytes"] == 0 for r in build.manifest.resources.values())


def test_only_a_static_operand_is_masked_outside_the_call():
    for static in (False, True):
        op = Spmm(batch=1, heads=1, m=64, n=16, k=64, static_w=static)
        problem = op.problem(Random(sparsity=0.5, seed=0), "float32")
        steps = Tvm().generate(problem, support.cpu(), Dense(), {}).assembly.steps
        assert [(step.part, step.once) for step in steps] == [
            ("slice_W", static),
            ("product", False),
        ]


def test_a_box_has_one_build_wherever_it_lies_and_whatever_the_problems_size():
    keys = []
    for m in (128, 256):
        problem = support.problem(m=m)
        planner = products.planner("cubes", problem, 999)
        assembly = Tvm().generate(problem, support.cpu(), planner, {}).assembly
        assert sum(step.part == "box_3x16x16x64" for step in assembly.steps) > 1
        keys.append(assembly.parts["box_3x16x16x64"].build_key)
    assert keys[0] == keys[1]
