import ctypes
import dataclasses

import numpy as np
import pytest

from orchestrator.backends.library.backend import Library
from orchestrator.masks.patterns import Absent, Dense, Window
from orchestrator.masks.token_patterns import Causal
from orchestrator.measure import check, harness
from orchestrator.measure.records import Runnable, Timing
from orchestrator.measure.workload import Workload
from orchestrator.planning import planners
from orchestrator.util.errors import Failure, StageError, Status
from tests import dense, products, support
from tests.faulty import Faulty


def rejection(problem, device, entry):
    """The faulty kernel fails, and the baseline that comes after it is unharmed."""
    bad, good = support.outcomes(problem, device, entry, support.library(problem, device))
    assert isinstance(good, Timing)
    assert isinstance(bad, Failure)
    assert bad.status is Status.WRONG_RESULT
    assert not bad.transient
    return bad.message


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("zeros", "block (0, 0) of matrix 0 has a relative error of 1,"),
        ("nan", "block (6, 6) of matrix 2 holds NaN"),
        ("infinity", "block (0, 0) of matrix 0 holds NaN or infinity"),
        ("zero_block", "block (0, 4) of matrix 1"),
        ("one_element", "of matrix 2 has a relative error"),
        ("swaps_blocks", "block (0, 0) of matrix 0"),
        ("dirty_padding", "block (6, 6) of matrix 0"),
        ("slightly_off", "the output has a relative error of 4.5e-05"),
        ("changes_input", "changed its input W"),
    ],
)
def test_a_faulty_kernel_is_rejected(fault, cause, device):
    problem = support.problem(m=100)
    assert cause in rejection(
        problem, device, support.runnable(problem, device, Faulty(fault=fault))
    )


@pytest.mark.parametrize("which", [0, 7, -1])
def test_a_real_kernel_that_skips_one_block_is_rejected(which, device):
    problem = support.problem(m=600, pattern=Window(local=2))
    mask = problem.masks["output"]
    row, column = np.argwhere(mask.blocks[0])[which]
    entry = support.runnable(problem, device)
    tables = {name: table.copy() for name, table in entry.plan.tables.items()}
    slot = which % np.count_nonzero(mask.blocks)
    if device.kind == "cuda":
        tables["slots"][tables["slots"] == slot] = -1
    else:  # The CPU kernel knows no padding, so the tile's last block takes the place.
        ((tile, _, place),) = np.argwhere(tables["slots"] == slot)
        tables["widths"][tile] -= 1
        last = tables["widths"][tile]
        tables["slots"][tile, 0, place] = tables["slots"][tile, 0, last]
        tables["cols"][tile, place] = tables["cols"][tile, last]
    entry = dataclasses.replace(entry, plan=dataclasses.replace(entry.plan, tables=tables))
    message = rejection(problem, device, entry)
    assert (
        message == f"block ({row}, {column}) of matrix 0 holds NaN or infinity, or was not written"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fault", ["zeros", "nan", "zero_block", "one_element"])
def test_the_looser_tolerances_still_reject(fault, dtype):
    problem, device = support.problem(dtype=dtype), support.gpu()
    assert "block" in rejection(
        problem, device, support.runnable(problem, device, Faulty(fault=fault))
    )


def test_a_dense_plan_must_be_zero_outside_the_mask(device):
    problem = support.problem(m=100)
    assert not problem.masks["output"].blocks[0, 0, 2]
    entry = support.runnable(problem, device, Faulty(fault="dropped_block"), planners.Dense())
    assert "block (0, 2) of matrix 1 should be zero" in rejection(problem, device, entry)


WIDE = {
    "sddmm": support.problem(m=40, n=100),
    "operands' masks": products.CASES["three exact masks, 12"].problem(),
} | {
    name: dense.CASES[name].problem(Absent(), "float32")
    for name in ("TN, ragged", "3 x 3", "layernorm, ragged", "softmax, ragged")
}


@pytest.mark.parametrize("name", WIDE)
def test_a_wide_output_is_judged_alike_in_ranges_of_columns(name, monkeypatch):
    problem, device = WIDE[name], support.cpu()
    bench = harness.open_bench(device, support.QUICK)
    workload = Workload(bench, problem, device, support.QUICK, long=False)
    loaded = workload.admit(support.library(problem, device))
    right, wrong = loaded.outputs["O"].array, loaded.outputs["O"].array.copy()
    wrong[-1, -1, -1] += 1000

    def verdicts():
        inputs = workload.inputs.values.masked
        own = check.checks_of(bench, problem, loaded.layout, inputs, keep=True)["O"]
        with pytest.raises(StageError) as refusal:
            own.relative_error(wrong)
        return len(own._kept), own.relative_error(right), str(refusal.value)

    pieces, error, message = verdicts()
    monkeypatch.setattr(check, "_MOST_STRIP_ELEMENTS", 1)
    more, *same = verdicts()
    assert more > pieces
    assert same == [pytest.approx(error), message]


class Careless(Library):
    """Forgets one of the masks."""

    role: str

    def prepare(self, build, problem, device, buffers):
        masks = {role: mask for role, mask in problem.masks.items() if role != self.role}
        return super().prepare(build, dataclasses.replace(problem, masks=masks), device, buffers)


@pytest.mark.parametrize("role", ["weight", "input"])
def test_a_kernel_that_ignores_an_operands_mask_is_rejected(role, device):
    problem = products.CASES["three exact masks, 12"].problem()
    entry = dataclasses.replace(support.library(problem, device), backend=Careless(role=role))
    assert "relative error" in rejection(problem, device, entry)


def test_a_kernel_that_keeps_whole_blocks_of_an_exact_mask_is_rejected(device):
    problem = support.problem(m=40, pattern=Causal(offset=0))
    entry = support.runnable(problem, device)
    tables = entry.plan.tables | {"kinds": entry.plan.tables["kinds"] * 0}
    entry = dataclasses.replace(entry, plan=dataclasses.replace(entry.plan, tables=tables))
    assert "block (0, 0) of matrix 0" in rejection(problem, device, entry)


class Rounded(Library):
    """Multiplies with 10 bits of mantissa, as TF32 does."""

    def prepare(self, build, problem, device, buffers):
        w, i = (buffers[name].astype(np.float16).astype(np.float32) for name in "WI")
        return lambda: np.matmul(w, i.swapaxes(1, 2), out=buffers["O"])


class Overrun(Library):
    offset: int

    def prepare(self, build, problem, device, buffers):
        out = buffers["O"]
        ctypes.memset(out.ctypes.data + (self.offset if self.offset < 0 else out.nbytes), 0, 4)
        return lambda: np.matmul(buffers["W"], buffers["I"].swapaxes(1, 2), out=out)


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (Rounded(), "relative error"),
        (Overrun(offset=-4), "outside"),
        (Overrun(offset=0), "outside"),
    ],
)
def test_a_dense_output_is_held_to_the_same_rules(backend, cause):
    problem, device = support.problem(m=100), support.cpu()
    honest = support.library(problem, device)
    assert cause in rejection(problem, device, Runnable(backend, honest.plan, honest.build))


def test_cancellation_in_single_elements_is_no_error():
    problem, device = support.problem(m=200, k=256, block=1, pattern=Dense()), support.cpu()
    assert isinstance(
        support.outcomes(problem, device, support.library(problem, device))[0], Timing
    )


def test_an_output_that_cannot_fit_is_refused_and_the_rest_is_timed(device):
    problem = support.problem(m=2**21, k=1, block=512, heads=1, pattern=Window(local=0))
    entries = support.runnable(problem, device), support.library(problem, device)
    sparse, dense = support.outcomes(problem, device, *entries)
    assert isinstance(sparse, Timing)
    assert (dense.status, dense.transient) == (Status.OUT_OF_MEMORY, True)
    assert "16384.0 GiB" in dense.message
