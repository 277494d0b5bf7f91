"""FlexAttention's masks mean here what they mean to torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    noop_mask,
    or_masks,
)

from orchestrator.masks import flex
from orchestrator.masks.function import Function
from orchestrator.masks.mask import Stack
from orchestrator.ops.attention import Attention
from orchestrator.util.errors import UsageError

STACK, SHAPE = Stack(2, 3), (37, 50)
DOCUMENT, EDGES = torch.arange(50) // 11, torch.tensor([5, 20, 21])
LENGTHS, WIDTHS = torch.tensor([50, 13]), torch.tensor([2, 9, 30])


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def near(b, h, q_idx, kv_idx, width=6):
    return (q_idx - kv_idx).abs() < width


def moves_its_indices(b, h, q, k):
    k += 3
    q -= 1
    return q >= k


# Each with the sequences and heads that it tells apart.
RULES = {
    "causal": (causal, 1, 1),
    "everything": (noop_mask, 1, 1),
    "captured": (lambda b, h, q, k: DOCUMENT[q] == DOCUMENT[k], 1, 1),
    "padding": (lambda b, h, q, k: k < LENGTHS[b], 2, 1),
    "by head": (lambda b, h, q, k: torch.abs(q - k) < WIDTHS[h], 1, 3),
    "both": (lambda b, h, q, k: (k < LENGTHS[b]) & (q % (h + 2) == 0), 2, 3),
    "and, or": (or_masks(and_masks(causal, near), lambda b, h, q, k: k < 2), 1, 1),
    "reduces": (lambda b, h, q, k: (q >= EDGES).sum() == (k >= EDGES).sum(), 1, 1),
    "where": (
        lambda b, h, q, k: torch.where(q < 9, k < torch.tensor(9), k.clamp(max=30) > q),
        1,
        1,
    ),
}


def source(function, **args):
    return Function(function="rule", unit="element", args=args, callable=function)


def full(mask):
    return np.broadcast_to(mask.stacked(), (*STACK[:2], *mask.shape))


def by_torch(mask_mod, shape=SHAPE):
    return create_mask(mask_mod, *STACK[:2], *shape, "cpu").numpy()


@pytest.mark.parametrize("name", RULES)
def test_a_mask_mod_gives_what_create_mask_does(name, device, monkeypatch):
    rule, *layouts = RULES[name]
    monkeypatch.setattr(flex, "_MOST_AT_ONCE", 500)
    if device.kind == "cuda":
        torch.cuda.init()
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    mask = source(rule).mask(SHAPE, (8, 16), STACK)
    assert (full(mask) == by_torch(rule)).all()
    assert [mask.batch, mask.heads] == layouts
    late = source(rule).from_row(30, (7, 50), (4, 4), STACK)
    assert (full(late) == by_torch(rule)[:, :, 30:]).all()


def test_arguments_go_to_the_rule_or_to_its_factory():
    i, j = np.indices(SHAPE)
    for function in (
        near,
        lambda width: lambda b, h, q, k: torch.abs(q - k) < width,
        lambda width: lambda head, i, j: abs(i - j) < width,
    ):
        assert (source(function, width=3).mask(SHAPE, (8, 8)).dense() == (abs(i - j) < 3)).all()
    assert (source(moves_its_indices).mask(SHAPE, (8, 8)).dense() == (i - 4 >= j)).all()


@pytest.mark.parametrize(
    "rule",
    [
        lambda head, i, j: torch.abs(i - j) < WIDTHS[head],
        lambda head, i, j: abs(i - j) < WIDTHS[head],
        lambda head, i, j: (j <= i) & (DOCUMENT[i] == DOCUMENT[j]),
        lambda head, i, j: (i - j).abs() <= head,
    ],
)
def test_a_rule_of_three_may_use_torch_and_still_gets_arrays(rule, monkeypatch):
    monkeypatch.setattr("orchestrator.masks.rules._MOST_SCALAR_CALLS", 0)
    expected = by_torch(lambda b, h, q, k: rule(h, q, k))
    assert (full(source(rule).mask(SHAPE, (8, 8), STACK)) == expected).all()


@settings(max_examples=20)
@given(
    st.sampled_from(list(RULES)),
    st.sampled_from([(1, 1), (2, 1), (1, 3), (2, 3)]),
    st.sampled_from([(16, 16), (8, 32), (5, 7)]),
    st.integers(0, 99),
)
def test_a_block_mask_is_its_full_blocks_and_its_rule_in_the_others(name, stack, unit, seed):
    torch.manual_seed(seed)
    kinds = torch.randint(3, (*stack, -(-SHAPE[0] // unit[0]), -(-SHAPE[1] // unit[1])))
    lists = [
        part.int()
        for listed in (kinds == 1, kinds == 2)
        for part in (listed.sum(-1), listed.int().argsort(descending=True))
    ]
    rule = RULES[name][0]
    block_mask = BlockMask.from_kv_blocks(*lists, unit, rule, SHAPE)
    each = kinds.numpy().repeat(unit[0], 2).repeat(unit[1], 3)[..., : SHAPE[0], : SHAPE[1]]
    mask = source(block_mask).mask(SHAPE, (8, 8), STACK)
    assert (full(mask) == ((each == 2) | (each == 1) & by_torch(rule))).all()


def test_a_block_mask_sets_the_sizes():
    block_mask = create_block_mask(RULES["padding"][0], 2, None, *SHAPE, "cpu", BLOCK_SIZE=16)
    op = Attention(batch=1, heads=4, q_len=9, kv_len=9, head_dim=8)
    assert op.fitted({"mask": source(block_mask)}) == {"batch": 2, "q_len": 37, "kv_len": 50}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda head, i, j, width: abs(i - j) < width, "parameter width has no value"),
        (lambda _, q, k, width: abs(q - k) < width, "parameter width has no value"),
        (lambda width: near, r"it takes \(width\), and the mask's args have \(\)"),
        (lambda score, b, h, q, k: score, r"should take \(head, i, j\) or \(b, h, q_idx, kv_idx\)"),
        (lambda: 3, "should be a function or a BlockMask, not int"),
        (lambda b, h, q, k: (q - k) * 0.5, "should return true or false"),
        (lambda b, h, q, k: q - k, "should return true or false"),
        (lambda b, h, q, k: q >= EDGES, "should return one boolean"),
        (lambda b, h, q, k: DOCUMENT[q + 30] > 0, "line .*out of bounds"),
    ],
)
def test_a_faulty_rule_gets_its_cause(function, cause):
    with pytest.raises(UsageError, match=cause):
        source(function).mask(SHAPE, (8, 8), STACK)


@pytest.mark.gpu
def test_an_index_out_of_bounds_is_named_and_leaves_the_gpu_sound():
    torch.cuda.init()
    with pytest.raises(UsageError, match="out of bounds"):
        source(lambda b, h, q, k: DOCUMENT[k] > 0).mask((70, 70), (8, 8))
    assert torch.ones(1, device="cuda").item() == 1
