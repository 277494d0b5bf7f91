"""The check and the timer follow what an op declares: integers, several outputs, and updates."""

import numpy as np
import pytest

from orchestrator.backends.function import Function
from orchestrator.extend import Operand
from orchestrator.masks.patterns import Absent
from orchestrator.measure.records import Timing
from orchestrator.ops.norm import Layernorm
from orchestrator.util.callables import pickled
from orchestrator.util.errors import Status, UsageError
from tests import operands, support
from tests.operands import BINS, ROWS, ScatterAdd


def outcome(function, problem, device, settings=support.QUICK):
    entry = support.runnable(problem, device, Function(callable=pickled(function, "it")))
    return support.outcomes(problem, device, entry, settings=settings)[0]


def scatter_add(rows, index, totals):
    chosen = [index == to for to in range(BINS)]
    counts = index[:BINS] * 0
    for to, own in enumerate(chosen):
        totals[to] += (rows * own[:, None]).sum(0)
        counts[to] = own.sum()
    return counts


def overwrites(rows, index, totals):
    totals[...] = 0
    return scatter_add(rows, index, totals)


def forgets_to_update(rows, index, totals):
    return scatter_add(rows, index, totals + 0)


def miscounts(rows, index, totals):
    counts = scatter_add(rows, index, totals)
    counts[-1] += 1
    return counts


def spoils_the_index(rows, index, totals):
    counts = scatter_add(rows, index, totals)
    index[0] = (index[0] + 1) % BINS
    return counts


def test_a_right_kernel_passes(device):
    assert isinstance(found := outcome(scatter_add, operands.problem(), device), Timing), found


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (overwrites, "totals: block (0, 0) of matrix 0 has a relative error"),
        (forgets_to_update, "totals: block (0, 0) of matrix 0 has a relative error"),
        (miscounts, "counts: block (0, 0) of matrix 0 has a relative error"),
        (spoils_the_index, "the kernel changed its input index"),
        (lambda *arrays: scatter_add(*arrays)[1:], "it returned (5,) for counts"),
        (lambda *arrays: [scatter_add(*arrays), None][1], "it returned NoneType for counts"),
    ],
)
def test_a_fault_in_any_output_is_named(function, cause, device):
    failure = outcome(function, operands.problem(), device)
    assert (failure.status, cause in failure.message) == (Status.WRONG_RESULT, True), failure


def test_every_timed_call_starts_from_the_same_values_and_the_checks_get_others(device):
    problem, seen = operands.problem(), []

    class Watching(Function):
        def prepare(self, build, problem, device, buffers):
            def call():
                seen.append((float(buffers["totals"][0, 0]), tuple(buffers["index"].tolist())))
                buffers["counts"][...] = scatter_add(*(buffers[name] for name in problem.inputs))

            return call

    entry = support.runnable(problem, device, Watching(callable=pickled(scatter_add, "it")))
    assert isinstance(support.outcomes(problem, device, entry)[0], Timing)
    checks = 2 + len(problem.op.hard_inputs(problem))
    assert len(seen) > len(set(seen)) == checks
    assert {value for _, index in seen for value in index} == set(range(BINS))


def layernorm(x, gamma, beta):
    mean = x.astype(float).mean(-1, keepdims=True)
    rstd = (((x - mean) ** 2).mean(-1, keepdims=True) + 1e-5) ** -0.5
    return {"O": (x - mean) * rstd * gamma + beta, "mean": mean, "rstd": rstd}


@pytest.mark.parametrize("wrong", ["", "O", "mean", "rstd"])
def test_each_of_layernorms_outputs_is_judged(wrong):
    def function(*arrays):
        return {name: one + 0.01 * (name == wrong) for name, one in layernorm(*arrays).items()}

    problem = Layernorm(shape=[3, 5, 40], stats=True).problem(Absent(), "float32")
    found = outcome(function, problem, support.cpu())
    assert found.message.startswith(f"{wrong}: block") if wrong else isinstance(found, Timing)


def declaring(**members):
    return type("Own", (ScatterAdd,), members | {"__module__": __name__})()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"make_inputs": lambda *_: {}}, "index holds integers, so make_inputs must give"),
        ({"make_inputs": lambda *_: {"index": np.zeros(3)}}, r"make_inputs gave index as \(3,\)"),
        ({"make_inputs": lambda *_: {"indx": np.zeros(ROWS)}}, "make_inputs gave indx"),
        ({"operands": lambda *_: {"x": Operand((1,), "float32")}}, "no operand with the role out"),
        ({"operands": lambda *_: {"x": Operand((1,), "float8")}}, "is float8: choose from"),
        ({"operands": lambda *_: {"x": Operand((1,), "int8", "out")}}, "is out: choose input,"),
    ],
)
def test_a_bad_declaration_is_named(members, message):
    with pytest.raises(UsageError, match=message):
        support.outcomes(declaring(**members).problem(Absent(), "float32"), support.cpu())


def test_a_reference_that_lacks_an_output_is_named():
    op = declaring(reference=lambda self, problem, inputs, upload: {"totals": inputs["totals"]})
    failure = outcome(scatter_add, op.problem(Absent(), "float32"), support.cpu())
    assert "the reference gives totals, not totals, counts" in failure.message
