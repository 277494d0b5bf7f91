"""Careless numerics pass on ordinary inputs. They must fail on hard ones, and sound ones not."""

import dataclasses

import pytest
import torch

from orchestrator.backends.library.backend import Library
from orchestrator.masks.patterns import Absent, Dense
from orchestrator.measure.records import Runnable, Timing
from orchestrator.ops.attention import Attention
from orchestrator.ops.custom.op import Custom
from orchestrator.ops.gemm import Matmul
from orchestrator.ops.norm import Layernorm, Softmax
from orchestrator.runtime.launcher import Returning
from orchestrator.util.errors import Status
from tests import expressions, support

OPS = {
    "softmax": Softmax(shape=[40, 64]),
    "layernorm": Layernorm(shape=[40, 64], gamma=False, beta=False),
    "attention": Attention(batch=1, heads=2, q_len=24, kv_len=40, head_dim=16),
    "matmul": Matmul(batch=1, heads=1, m=8, n=8, k=8),
}


def normalized(weights):
    return weights / weights.sum(-1, keepdim=True)


def top(x):
    return x.amax(-1, keepdim=True)


def mean(x):
    return x.mean(-1, keepdim=True)


KERNELS = {
    "softmax": lambda x: x.softmax(-1),
    "no maximum": lambda x: normalized(x.exp()),
    "mean for maximum": lambda x: normalized((x - mean(x)).exp()),
    "maximum from 0": lambda x: normalized((x - top(x).clamp(min=0)).exp()),
    "maximum from -1e30": lambda x: normalized((x - top(x).clamp(min=-1e30)).exp()),
    "scales first": lambda x: normalized((x * 1.442695 - top(x) * 1.442695).exp2()),
    "layernorm": lambda x: (x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-5).sqrt(),
    "one pass": lambda x: (x - mean(x)) / (mean(x * x) - mean(x) ** 2 + 1e-5).sqrt(),
    "no eps": lambda x: (x - mean(x)) / mean((x - mean(x)) ** 2).sqrt(),
    "attention": lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
    "attention, no maximum": lambda q, k, v: normalized((q @ k.mT / 4).exp()) @ v,
    "matmul": torch.matmul,
    "saturates": lambda a, b: (a @ b).clamp(-1000, 1000),
    "log": lambda x: (x + 9).log(),
    "wave": lambda x: (x * (x * 3.1)).sin(),
}


class InTorch(Library):
    """It computes in float32, whatever the dtype."""

    kernel: str

    def prepare(self, build, problem, device, buffers):
        inputs = [torch.asarray(buffers[name]) for name in problem.op.input_shapes()]
        return Returning(lambda: KERNELS[self.kernel](*(x.float() for x in inputs)))


def entry(problem, device, kernel):
    honest = support.library(problem, device)
    return Runnable(InTorch(kernel=kernel), honest.plan, honest.build)


def posed(name, dtype="float32"):
    return OPS[name].problem(Dense() if name == "attention" else Absent(), dtype)


@pytest.mark.parametrize("name", OPS)
def test_sound_kernels_pass(name, device):
    for dtype in support.dtypes_of(device):
        problem = posed(name, dtype)
        for runnable in entry(problem, device, name), support.library(problem, device):
            assert isinstance(error := support.checked(problem, device, runnable), float), error


@pytest.mark.parametrize(
    ("name", "kernel", "inputs"),
    [
        ("softmax", "no maximum", "large scores"),
        ("softmax", "mean for maximum", "large scores"),
        ("softmax", "maximum from 0", "a large mean"),
        ("softmax", "maximum from -1e30", "rows of the lowest finite value"),
        ("softmax", "scales first", "rows of the lowest finite value"),
        ("layernorm", "one pass", "a large mean"),
        ("layernorm", "no eps", "constant rows"),
        ("attention", "attention, no maximum", "large, shifted and constant scores"),
        ("matmul", "saturates", "large values"),
    ],
)
def test_a_careless_kernel_fails_and_a_careless_baseline_does_not(name, kernel, inputs, device):
    careless = entry(problem := posed(name), device, kernel)
    baseline = dataclasses.replace(careless, is_baseline=True)
    bad, spared = support.outcomes(problem, device, careless, baseline)
    assert (bad.status, type(spared)) == (Status.WRONG_RESULT, Timing)
    assert bad.message.startswith(f"with {inputs}: ")


@pytest.mark.parametrize(
    ("reference", "kernel", "passes"),
    [
        ("x.softmax(-1)", "softmax", True),
        ("x.softmax(-1)", "no maximum", False),
        ("x.exp() / x.exp().sum(-1, keepdim=True)", "no maximum", True),
        ("torch.layer_norm(x, [64])", "layernorm", True),
        ("torch.layer_norm(x, [64])", "one pass", False),
        ("(x + 9).log()", "log", True),  # Scaled inputs leave its domain.
        ("(x * x * 3.1).sin()", "wave", True),  # Rounding decides its large arguments.
        ("x.softmax(-1) if x.max() < 9 else 1 / 0", "no maximum", True),
    ],
)
def test_an_own_op_is_judged_where_its_reference_is_right(
    reference, kernel, passes, device, tmp_path
):
    shapes = "shapes = lambda: {'x': (40, 64), 'out': (40, 64)}"
    (path := tmp_path / "own.py").write_text(
        f"import torch\n{shapes}\nreference = lambda x: {reference}"
    )
    op = Custom(path=str(path), seq_len=1, batch=1, heads=1, head_dim=1)
    for dtype in support.dtypes_of(device) if kernel != "one pass" else ["float32"]:
        problem = op.problem(Absent(), dtype)
        if dtype == "float32" or not (passes and kernel in ("no maximum", "wave")):
            found = support.checked(problem, device, entry(problem, device, kernel))
            assert isinstance(found, float) == passes, (dtype, found)
            assert passes or f"the reference is right in {dtype}" in found.message


NAIVE = "E = topi.exp(X.astype('float32'))\n(E / topi.sum(E, 1, keepdims=True)).astype(dtype)\n"
STABLE = """\
def reference(X):
    weights = np.exp(X - X.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
"""


@pytest.mark.parametrize(
    ("reference", "span", "passes"),
    [("", None, True), (STABLE, None, False), (STABLE, [0, 1], True)],
)
def test_an_expression_is_held_to_its_reference_within_its_range(reference, span, passes, device):
    for dtype in support.dtypes_of(device):
        problem = expressions.problem(
            reference + NAIVE, {"X": {"shape": [40, 64], "range": span}}, dtype
        )
        found = support.checked(problem, device, support.runnable(problem, device))
        assert isinstance(found, float) == passes, (dtype, found)
