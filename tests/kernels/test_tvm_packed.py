"""The products that read a packed W: in panels on a CPU, and in bands on Hopper."""

import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.patterns import Absent
from orchestrator.measure.records import Timing
from orchestrator.planning.planners import Dense, Tiles
from tests import dense, products, support
from tests.products import SOME, STATIC, WEIGHTS, Case, Drawn, agrees

HOPPER = support.gpu_model("sm_90")
RAGGED = WEIGHTS["ragged, 16"]
# It has three ways to load I for each shape, and the shapes take them in turn.
SPACE = list(Tvm().space(RAGGED.problem("float16"), HOPPER, Tiles()))
SPACE = [SPACE[at + at // 3 % 3] for at in range(0, len(SPACE), 3)]


def packs(entry):
    manifest = entry.build.manifest
    return any(launch.binary.startswith("pack_W/") for launch in manifest.setup + manifest.launches)


def passes(problem, device, entry):
    (outcome,) = support.outcomes(problem, device, entry)
    assert isinstance(outcome, Timing), outcome


@pytest.mark.parametrize("name", WEIGHTS)
def test_panels_equal_numpy(name):
    assert packs(agrees(WEIGHTS[name], "tiles", support.cpu()))


@pytest.mark.parametrize(("arch", "units"), [("x86-64-v2", 7), ("x86-64-v3", 64)])
def test_panels_with_other_vectors_and_more_threads(arch, units):
    if not support.cpu().arch.startswith("x86-64") or support.cpu().arch < arch:
        pytest.skip(f"no {arch}")
    device = dataclasses.replace(support.cpu(), arch=arch, units=units)
    problem = WEIGHTS["changing, by head"].problem()
    passes(problem, support.cpu(), support.runnable(problem, device, reg_rows=3, reg_strips=2))


@pytest.mark.parametrize(
    ("case", "fetches"),
    [
        (Case((150, 1001, 203), (12, 16, 8), products.HEADS, options={"shared_i": True}), True),
        (Case((1100, 130, 5), (4, 16, 4), products.FEW, options=STATIC), True),
        (Case((200, 700, 210), (64, 16, 64), SOME, options=STATIC), True),
        (WEIGHTS["odd, exact"], False),
    ],
)
def test_panels_prefetch_operands_that_outgrow_the_cache(case, fetches):
    problem, device = case.problem(), dataclasses.replace(support.cpu(), arch="x86-64-v4", units=2)
    entry = support.runnable(problem, device)
    code = b"".join(text for name, text in entry.build.files.items() if name.endswith(".s"))
    assert (b"prefetcht" in code) == fetches
    if support.cpu().arch == device.arch:
        passes(problem, support.cpu(), entry)


@settings(max_examples=40)
@given(products.cases, st.integers(1, 70))
def test_the_threads_write_each_part_of_the_output_once(case, units):
    problem = dataclasses.replace(case, i=None, o=None, options=case.options | STATIC).problem()
    candidate = Tvm().generate(
        problem, dataclasses.replace(support.cpu(), units=units), Tiles(), {}
    )
    assume("shares" in (tables := candidate.plan.tables))
    shares, jobs, lines = tables["shares"], tables["jobs"], tables["lines"]
    assert (shares[0], shares[-1], len(shares)) == (0, len(jobs), units + 1)
    assert (np.diff(shares) >= 0).all()
    panels = np.unique(jobs[:, 1])
    written = np.zeros((*problem.op.output_shape()[:2], len(panels)), dtype=int)
    for matrix, left, start, end in jobs:
        rows = lines[start:end].ravel()
        written[matrix, rows[rows >= 0], np.searchsorted(panels, left)] += 1
    assert (written == 1).all()


@pytest.mark.parametrize("device", [support.cpu(), HOPPER], ids=["cpu", "sm_90"])
def test_a_w_that_changes_is_packed_only_for_a_wide_product(device):
    def steps(n, **options):
        case = Case((1024, n, 1024), (16, 16, 16), Drawn(blocks=0.05), options=options)
        problem = case.problem(support.dtypes_of(device)[0])
        assembly = Tvm().generate(problem, device, Tiles(), {}).assembly
        return {step.part: step.once for step in (assembly.steps if assembly else ())}

    assert steps(64, static_w=True)["pack_W"]
    assert not steps(2048)["pack_W"]
    assert "pack_W" not in steps(64)


def test_parameters_without_a_band_keep_their_kernel():
    params = {"cta_rows": 64, "cta_cols": 128, "cta_depth": 32, "stages": 3}
    chosen = Tvm().generate(RAGGED.problem("float16"), HOPPER, Tiles(), params).params
    assert chosen.items() >= params.items()
    assert "band" not in chosen


@pytest.mark.parametrize(("band", "depth", "cluster"), [(16, 16, 0), (32, 32, 2), (256, 64, 1)])
def test_the_largest_tiles_compile_without_a_gpu(band, depth, cluster):
    params = {
        "cta_rows": 256,
        "cta_cols": 128,
        "band": band,
        "cta_depth": depth,
        "cluster": cluster,
    }
    build = support.runnable(RAGGED.problem("float16"), HOPPER, **params).build
    support.assert_runs_wgmma_freely(build)


@pytest.mark.hopper
@pytest.mark.parametrize(("dtype", "planner"), [("float16", Tiles()), ("bfloat16", Dense())])
@pytest.mark.parametrize("name", [n for n, case in WEIGHTS.items() if "static_w" in case.options])
def test_bands_equal_numpy(name, dtype, planner):
    agrees(WEIGHTS[name], planner, support.gpu(), dtype)


@pytest.mark.hopper
@pytest.mark.parametrize("params", SPACE, ids=lambda params: str(list(params.values())))
def test_the_space_of_bands_is_right(params):
    """Each thread block has several jobs, and goes round its stages more than once."""
    case = Case((300, 200, 1100), (16, 16, 16), Drawn(blocks=0.2), options=STATIC)
    assert packs(
        agrees(case, "tiles", dataclasses.replace(support.gpu(), units=3), "float16", **params)
    )


@pytest.mark.hopper
@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("name", [n for n, case in WEIGHTS.items() if "static_w" in case.options])
def test_bands_whose_thread_blocks_share_i_equal_numpy(name, cluster):
    params = {"cta_rows": 128, "cta_cols": 128, "band": 64, "cluster": cluster}
    agrees(WEIGHTS[name], "tiles", dataclasses.replace(support.gpu(), units=4), "float16", **params)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "problem",
    [
        *(dense.matmul(1000, 1030, 1100, way).problem(Absent(), "float16") for way in ("NT", "TN")),
        dense.conv((64, 70), (45, 47), batch=32).problem(Absent(), "bfloat16"),
        Case((700, 1100, 900), (48, 16, 24), products.HEADS).problem("float16"),
        # I and O have more than 2^31 elements.
        Case((256, 2**23 + 64, 256), (16,) * 3, SOME, options={"batch": 1, "heads": 1}).problem(
            "float16"
        ),
    ],
)
def test_large_products_pack_within_the_call(problem):
    entry = support.runnable(problem, support.gpu())
    assert packs(entry)
    assert not entry.build.manifest.setup
    assert isinstance(error := support.checked(problem, support.gpu(), entry), float), error
