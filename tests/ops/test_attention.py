"""The float64 reference of `op=attention`, against torch's autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.ops.attention import Attention
from orchestrator.ops.attention_reference import PlainAttention
from tests import attentions
from tests.nn.reference import defined

OPTIONS = st.fixed_dictionaries(
    {"pass": st.just("both")},
    optional={k: st.just(v) for k, v in attentions.EVERYTHING.items() if k != "pass"},
)


@given(attentions.cases, OPTIONS, st.integers(1, 2), st.sampled_from([np.asarray, torch.as_tensor]))
def test_it_agrees_with_autograd(case, keys, batch, upload):
    case = case.having(keys, batch=batch)
    problem, _ = case.problem(), torch.manual_seed(0)
    given = {n: torch.randn(o.shape, dtype=torch.float64) for n, o in problem.inputs.items()}
    plain = PlainAttention(problem, {n: upload(x.numpy()) for n, x in given.items()}, upload)
    found = plain.outputs() | plain.gradients()
    leaves = {n: given[n].clone().requires_grad_() for n in ("Q", "K", "V", "sinks") if n in given}
    options = keys.get("scale"), keys.get("softcap"), given.get("slopes"), given.get("bias")
    arrays, kept = list(leaves.values())[:3], torch.tensor(case.kept())
    out, lse = defined(*arrays, kept, *options, leaves.get("sinks"), first=0)
    gradients = torch.autograd.grad(out, list(leaves.values()), given["dO"])
    wanted = {"O": out, "LSE": lse} | {f"d{n}": x for n, x in zip(leaves, gradients, strict=True)}
    assert found.keys() == wanted.keys()
    for name, right in wanted.items():
        np.testing.assert_allclose(found[name].reshape(right.shape), right.detach(), atol=1e-10)


@pytest.mark.parametrize(
    ("keys", "inputs", "outputs"),
    [
        ({}, "Q K V", "O"),
        ({"lse": True}, "Q K V", "O LSE"),
        (attentions.BACKWARD, "Q K V O LSE dO", "dQ dK dV"),
        ({"pass": "both"}, "Q K V dO", "O dQ dK dV"),
        (attentions.EVERYTHING, "Q K V slopes bias sinks dO", "O LSE dQ dK dV dsinks"),
    ],
)
def test_the_order_of_a_call(keys, inputs, outputs):
    problem = attentions.CASES["stride"].having(keys).problem()
    assert (" ".join(problem.inputs), " ".join(problem.outputs)) == (inputs, outputs)


@pytest.mark.parametrize(
    "keys", [{"pass": "back"}, {"scale": 0}, {"softcap": -1}, {"dropout": 0.1}]
)
def test_a_bad_key_is_named(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        Attention(batch=1, heads=1, q_len=1, kv_len=1, head_dim=1, **keys)
