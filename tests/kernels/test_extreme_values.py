"""Softmax, attention and layernorm in each back end, on values that break careless numerics."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from orchestrator.backends.numpy.backend import Numpy
from orchestrator.backends.template.backend import Template
from orchestrator.backends.triton.backend import Triton
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.masks.patterns import Absent
from orchestrator.masks.token_patterns import Causal
from orchestrator.measure import harness
from orchestrator.measure.buffers import Output, Workspace
from orchestrator.ops.norm import Layernorm, Softmax
from orchestrator.ops.reference import TOLERANCE
from orchestrator.planning.planners import Dense, Tiles
from orchestrator.runtime.launcher import Returning
from tests import dense, support
from tests.attentions import FORCED, Case

TRITON = Triton(interpret=True)
# A back end, a row's length, and the parameters on a CPU and on a GPU. A row is read in several
# steps by the last two.
ROW_KERNELS = {
    "numpy": (Numpy(), 1003, {}, None),
    "template": (Template(), 1003, {}, {}),
    "triton": (TRITON, 1003, {}, {}),
    "tvm": (Tvm(), 1003, {}, {}),
    "tvm, expression": (Tvm(), 1000, {"schedule": "default"}, {"schedule": "default"}),
    "triton, long": (TRITON, 5000, {"tile_cols": 1024}, {"tile_cols": 1024}),
    "tvm, long": (Tvm(), 5000, {"accumulators": 1}, {"threads": 64}),
}


def rounded(array, dtype):
    return torch.tensor(array).to(getattr(torch, dtype)).double().numpy()


def output_for(problem, device, backend, planner, params, inputs):
    """The inputs and the output are NumPy's float64."""
    entry = support.runnable(problem, device, backend, planner, **params)
    bench = harness.open_bench(device, support.QUICK)
    buffers = {name: bench.normal(array.shape, problem.dtype) for name, array in inputs.items()}
    for name, array in inputs.items():
        buffers[name][...] = bench.host.upload(array)
    output = Output(bench, entry.plan.layout.shape(problem), problem.dtype).array
    buffers |= {name: bench.host.upload(table) for name, table in entry.plan.tables.items()}
    buffers |= Workspace(bench, entry.build.manifest.workspace).spans | {"O": output}
    call = backend.prepare(entry.build, problem, device, buffers)
    bench.run(call.copied_into({"O": output}) if isinstance(call, Returning) else call)
    return np.array(output.tolist())


def run(problem, device, backend, *rest):
    if backend is TRITON:
        return support.with_triton(device, output_for, problem, device, backend, *rest)
    return output_for(problem, device, backend, *rest)


def assert_alike(names, found, expected, dtype):
    """Each named part has NaN where torch has, and the check's tolerance elsewhere."""
    wrong = {}
    for name, ours, theirs in zip(names, found, expected, strict=True):
        error, norm = (np.linalg.norm(part[~np.isnan(theirs)]) for part in (ours - theirs, theirs))
        if (np.isnan(ours) != np.isnan(theirs)).any():
            wrong[name] = f"{np.isnan(ours).sum()} NaN, and torch has {np.isnan(theirs).sum()}"
        elif not error <= TOLERANCE[dtype] * norm:
            wrong[name] = f"an error of {error:.2g} in a norm of {norm:.2g}"
    assert not wrong, (dtype, wrong)


def changed(array, at, value):
    array = array.copy()
    array[at] = value
    return array


def softmax_rows(normal, lowest):
    constant = np.ones_like(normal)
    return {
        "large": normal * 1e4,
        "large offset": normal + 1e4,
        "very negative": normal - 1e4,
        "constant": constant * 0.7,
        "lowest": constant * lowest,
        "highest": constant * -lowest,
        "lowest and highest": np.sign(normal) * lowest,
        "some lowest": np.where(normal > 0, normal, lowest),
        "lowest and -inf": np.where(normal > 0, lowest, -np.inf),
        "-inf first": changed(normal, slice(-20), -np.inf),
        "-inf": constant * -np.inf,
        "+inf": changed(normal, 40, np.inf),
        "NaN first": changed(normal, 0, np.nan),
        "NaN last": changed(normal, -1, np.nan),
        "NaN among -inf": changed(constant * -np.inf, 9, np.nan),
        "plain": normal,
    }


def layernorm_rows(normal, lowest):
    constant = np.ones_like(normal)
    return {
        "large mean": normal + 1e3,
        "large negative mean": normal * 3 - 3333,
        "constant": constant * 0.7,
        "large constant": constant * 12345.678,
        "lowest": constant * lowest,
        "outlier first": changed(normal, 0, 1e4),
        "NaN": changed(normal, 40, np.nan),
        "plain": normal,
    }


@pytest.mark.parametrize("kernel", ROW_KERNELS)
@pytest.mark.parametrize(("kind", "rows"), [(Softmax, softmax_rows), (Layernorm, layernorm_rows)])
def test_rows_of_extreme_values_come_out_as_in_torch(kind, rows, kernel, device):
    backend, length, on_cpu, on_gpu = ROW_KERNELS[kernel]
    if (params := on_cpu if device.kind == "cpu" else on_gpu) is None:
        pytest.skip("it has no GPU kernel")
    normal, gamma, beta = np.random.default_rng(0).normal(size=(3, length))
    for dtype in support.dtypes_of(device):
        named = rows(normal, torch.finfo(getattr(torch, dtype)).min)
        op = kind(shape=[len(named), length])
        given = {"X": np.stack(list(named.values())), "gamma": gamma, "beta": beta}
        inputs = {name: rounded(given[name], dtype) for name in op.input_shapes()}
        found = run(op.problem(Absent(), dtype), device, backend, Tiles(), params, inputs)
        assert_alike(named, found[0], dense.oracle(op, *inputs.values())[0], dtype)


def attention_heads(case, lowest):
    """Q, K and V for each head. Small whole numbers make the scores exact in float32."""
    random = np.random.default_rng(0)
    q, k = (random.integers(-2, 3, (n, case.head_dim)) * 1.0 for n in (case.q_len, case.kv_len))
    v = random.normal(size=k.shape)
    first, root = np.s_[:, 0], round(math.sqrt(case.head_dim))
    only_first = changed(q * 0, first, 1)
    early, late = np.s_[:70, 0], np.s_[70:, 0]
    odd_queries_nan = changed(q * 8, np.s_[8::16, 0], np.nan)  # On Hopper, y + 8 shares y's thread.
    return {
        "hundreds": (q * 8, k * 8, v),
        "very negative": (changed(q, first, 16), changed(k, first, -16 * root), v),
        "constant": (changed(q, first, 24), np.broadcast_to(k[0] * 24, k.shape), v),
        "lowest": (only_first, changed(k, first, lowest), v),
        "highest": (only_first, changed(k, first, -lowest), v),
        "lowest first": (only_first, changed(k, early, lowest), v),
        "lowest last": (only_first, changed(k, late, lowest), v),
        "billions": (only_first * 60000, changed(k, first, 50000), v),
        "minus billions": (only_first * 60000, changed(k, first, -50000), v),
        "-inf first": (only_first, changed(k, early, -np.inf), v),
        "+inf": (only_first, changed(k, (0, 0), np.inf), v),
        "NaN in Q": (odd_queries_nan, k * 8, v),
        "NaN in K": (q, changed(k, (0, 0), np.nan), v),
        "NaN in V": (q, k, changed(v, (0, 0), np.nan)),
        "plain": (q, k, v),
    }


def attention_agrees(device, backend, dtype, head_dim, planner, **params):
    case = Case(160, 150, head_dim, (16, 16), Causal(offset=-5))
    heads = attention_heads(case, torch.finfo(getattr(torch, dtype)).min)
    case = dataclasses.replace(case, heads=len(heads))
    stacks = (np.stack(arrays)[None] for arrays in zip(*heads.values(), strict=True))
    inputs = {name: rounded(stack, dtype) for name, stack in zip("QKV", stacks, strict=True)}
    found = run(case.problem(dtype), device, backend, planner, params, inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        tensors = map(torch.tensor, (*inputs.values(), case.kept()))
        expected = torch.nn.functional.scaled_dot_product_attention(*tensors)[0].numpy()
    # The first five queries have no keys. NaN at their dropped positions may spread, or not.
    assert_alike(heads, found[:, 5:], expected[:, 5:], dtype)
    assert not found[:, :5][~np.isnan(expected[:, :5])].any()


@pytest.mark.parametrize("head_dim", [1, 64])
@pytest.mark.parametrize(
    ("backend", "planner"), [(Tvm(), Tiles()), (Tvm(), FORCED[1]), (Numpy(), Dense())]
)
def test_attention_on_a_cpu_treats_extreme_values_as_torch_does(backend, planner, head_dim):
    attention_agrees(support.cpu(), backend, "float32", head_dim, planner)


@pytest.mark.parametrize(("head_dim", "planner"), [(1, Tiles()), (64, Tiles()), (1, FORCED[1])])
def test_tritons_attention_treats_extreme_values_as_torch_does(head_dim, planner, device):
    for dtype in support.dtypes_of(device):
        attention_agrees(device, TRITON, dtype, head_dim, planner, tile_rows=64, tile_cols=64)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("head_dim", "params"), [(64, {}), (8, {"tile_rows": 128}), (128, {"tile_cols": 128})]
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("planner", [Tiles(split="never"), FORCED[1]])
def test_hoppers_attention_treats_extreme_values_as_torch_does(planner, dtype, head_dim, params):
    attention_agrees(support.gpu(), Tvm(), dtype, head_dim, planner, **params)
