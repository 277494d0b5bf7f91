"""Masks that are planned in each call give what their definitions say, whatever they hold."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from orchestrator import nn
from orchestrator.backends.compiler import Compiler
from tests.nn.reference import (
    DTYPES,
    arrays,
    assert_right,
    assert_trains,
    of_blocks,
    of_documents,
    of_ranges,
)

some = settings(max_examples=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
lengths = st.tuples(st.sampled_from([1, 2, 5, 16, 63, 130]), st.integers(1, 70) | st.just(1100))
stacks = st.sampled_from([(1, 1), (2, 1), (1, 6), (2, 6)])
seeds = st.integers(0, 999)
EXTREMES = torch.tensor([-(2**63), -(2**31), -1, 2**31 - 1, 2**31, 2**32 + 3, 2**58, 2**63 - 1])


def agrees(place, mask, kept, q_len, kv_len):
    for dtype in DTYPES[place]:
        qkv = arrays(place, q_len, kv_len, heads=6, dtype=dtype)
        assert_right(nn.attention(*qkv, mask), *qkv, kept)
        assert_trains(lambda *x: nn.attention(*x, mask), qkv, kept)


def spoilt(values, share):
    wild = EXTREMES[torch.randint(len(EXTREMES), values.shape)]
    return torch.where(torch.rand(values.shape) < share, wild, values)


@some
@given(lengths, stacks, st.integers(0, 3), st.sampled_from([0, 0.2]), st.booleans(), seeds)
def test_ranges(place, sides, stack, count, bad_share, is_smooth, seed):
    (q_len, kv_len), _ = sides, torch.manual_seed(seed)
    starts = torch.randint(-9, kv_len, (*stack, 1 if is_smooth else q_len, count))
    starts = starts + torch.arange(q_len)[:, None]
    ends = starts + torch.randint(-3, kv_len, (count,))
    starts, ends = spoilt(starts, bad_share), spoilt(ends, bad_share)
    mask = nn.Mask.ranges(starts, ends).to(place)
    agrees(place, mask, of_ranges(starts, ends, kv_len), q_len, kv_len)


@some
@given(lengths, st.booleans(), st.booleans(), st.sampled_from(["sorted", "named", "mixed"]), seeds)
def test_documents(place, sides, by_sequence, causal, order, seed):
    (q_len, kv_len), _ = sorted(sides), torch.manual_seed(seed)
    ids = (torch.rand((2, kv_len) if by_sequence else kv_len) < 4 / kv_len).cumsum(-1)
    ids = {"sorted": ids.int(), "named": EXTREMES[ids * 3 % 8], "mixed": torch.randint_like(ids, 3)}
    mask = nn.Mask.documents(ids[order].to(place), causal=causal)
    agrees(place, mask, of_documents(ids[order], q_len, causal), q_len, kv_len)


@some
@given(
    lengths,
    stacks,
    st.sampled_from([(64, 64), (16, 16), (32, 128), (1, 64), (5, 7), (48, 24), (128, 1)]),
    st.integers(0, 9),
    seeds,
)
def test_blocks(place, sides, stack, block, count, seed):
    (q_len, kv_len), _ = sides, torch.manual_seed(seed)
    shape = *stack, -(-q_len // block[0]), count
    indices = spoilt(torch.randint(-1, kv_len // block[1] + 2, shape), 0.1)
    mask = nn.Mask.blocks(indices.to(place), block)
    agrees(place, mask, of_blocks(indices, block, q_len, kv_len), q_len, kv_len)


@some
@given(lengths, stacks, st.sampled_from(["qk", "k", "q"]), st.sampled_from([0.02, 0.5, 1]), seeds)
def test_arrays_in_each_call_and_planned_once(place, sides, stack, axes, share, seed):
    (q_len, kv_len), _ = sides, torch.manual_seed(seed)
    kept = torch.rand(*stack, kv_len if "k" in axes else 1, q_len if "q" in axes else 1).mT < share
    kept[..., 40:80] = True
    for mask in (kept.to(place), kept.contiguous().to(place), nn.Mask(kept)):
        agrees(place, mask, kept, q_len, kv_len)


def test_a_new_length_and_new_documents_compile_nothing(place, monkeypatch):
    def call(q_len, kv_len, batch):
        ids = (torch.rand(batch, kv_len) < 0.02).cumsum(1)
        qkv = arrays(place, q_len, kv_len, batch, dtype=DTYPES[place][0])
        out = nn.attention(*qkv, nn.Mask.documents(ids.to(place)))
        assert_right(out, *qkv, of_documents(ids, q_len))

    call(50, 50, 1)
    monkeypatch.delattr(Compiler, "part")  # Nothing is even looked up.
    for length in (1, 2, 15, 17, 64, 333):
        call(length, length, 1 + length % 3)
    call(1, 3000, 1)


def test_the_short_ways_to_give_ranges(place):
    qkv, i = arrays(place, 40, 40), torch.arange(40, device=place)
    assert_right(nn.attention(*qkv, nn.Mask.ranges(0, i + 1)), *qkv, i <= i[:, None])
    lengths = torch.tensor([7, 40], device=place).view(2, 1, 1, 1)
    assert_right(nn.attention(*qkv, nn.Mask.ranges(0, lengths)), *qkv, i < lengths)


INTS = torch.zeros(2, 4, 40, 40, dtype=torch.int64)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Mask.ranges(INTS[0, 0] * 1.0, 3), "tensor of integers, and is torch.float32"),
        (lambda: nn.Mask.ranges(0, INTS[0, 0, :2]), r"\(2, 40\), which doesn't broadcast"),
        (lambda: nn.Mask.ranges(0, INTS[0, 0, :1]), "give all four axes"),
        (lambda: nn.Mask.ranges(INTS[..., :2], INTS[..., :3]), "doesn't broadcast"),
        (lambda: nn.Mask.documents(INTS[0, 0, 0, :39]), r"ids should be \(40,\) or \(2, 40\)"),
        (lambda: nn.Mask.documents([0, 1]), "tensor of integers, and is list"),
        (lambda: nn.Mask.blocks(INTS, 16), r"indices should be \(..., 3, k\)"),
        (lambda: nn.Mask.blocks(INTS, 0), "block should be"),
        (lambda: INTS[:, :3].bool(), "doesn't broadcast"),
        (lambda: nn.Mask(INTS[:, :3].bool()), "doesn't broadcast"),
        (lambda: INTS * 1.0, "added to the scores as `bias`"),
        (lambda: "causal", "should be a boolean tensor"),
    ],
)
def test_a_mask_that_does_not_fit_gets_its_cause(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        nn.attention(*arrays("cpu", 40, 40), make())
