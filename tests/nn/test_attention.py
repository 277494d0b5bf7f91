"""`nn.attention`: its arrays, masks that stay, and where its kernels come from."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from orchestrator import nn
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.kernels.attention import writing
from orchestrator.nn import builds
from orchestrator.store.store import FOLDER, Store
from orchestrator.store.winners import Winner, family_key
from tests import support
from tests.attentions import Case
from tests.e2e.project import ROOT
from tests.nn.reference import DTYPES, arrays, assert_right

CAUSAL = torch.ones(70, 70, dtype=torch.bool).tril()


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


def test_strided_arrays_are_read_where_they_lie(place, monkeypatch):
    for dtype in DTYPES[place]:
        q, k, v = torch.randn(2, 90, 8, 32, device=place).to(dtype)[:, 3:73].split([4, 2, 2], 2)
        layouts = [
            [x.transpose(1, 2) for x in (q, k, v)],
            [q.transpose(1, 2), k[:1].transpose(1, 2), v[:1].transpose(1, 2).contiguous()],
            [
                q.transpose(1, 2),
                *(x[:, :, :1].expand(2, 70, 4, 32).transpose(1, 2) for x in (k, v)),
            ],
            [q.transpose(1, 2), k.transpose(1, 2), v[:, :1].expand_as(k).transpose(1, 2)],
        ]
        with monkeypatch.context() as patch:
            for name in ("clone", "contiguous"):
                patch.setattr(torch.Tensor, name, None)
            outs = [nn.attention(*qkv, CAUSAL.to(place)) for qkv in layouts]
        for out, qkv in zip(outs, layouts, strict=True):
            assert_right(out, *qkv, CAUSAL)


def test_rows_may_lie_over_4_gib_apart(place):
    for dtype in DTYPES[place]:
        room = torch.empty(70, 2**26 // dtype.itemsize, dtype=dtype, device=place)
        qkv = room[None, None, :, :96].normal_().split(32, 3)
        assert_right(nn.attention(*qkv, nn.Mask(CAUSAL)), *qkv, CAUSAL)


def test_arrays_that_no_kernel_can_read_are_copied(place):
    q, k, v = arrays(place, 70, 70, dtype=DTYPES[place][0], head_dim=33)
    qkv = q[..., 1:], k[..., :32].mT.contiguous().mT, v[..., :32]
    assert_right(nn.attention(*qkv, nn.Mask(CAUSAL)), *qkv, CAUSAL)


@pytest.mark.parametrize("scale", [1.0, 3, 0.01, 0.0, -0.5])
def test_any_scale(place, scale):
    for dtype in DTYPES[place]:
        for q_len, kv_len in ((70, 70), (1, 2000)):
            qkv = arrays(place, q_len, kv_len, dtype=dtype)
            assert_right(nn.attention(*qkv, scale=scale), *qkv, torch.tensor(True), scale, slack=4)


def test_fewer_axes_no_tokens_and_sixteen_bits_on_a_cpu():
    q, k, v = arrays("cpu", 70, 70, batch=1, dtype=torch.bfloat16)
    assert_right(nn.attention(q[0], k[0], v[0], CAUSAL)[None], q, k, v, CAUSAL)
    assert nn.attention(q[0, 0], k[0, 0], v[0, 0]).shape == (70, 32)
    assert nn.attention(q[:, :, :0], k, v).shape == (1, 4, 0, 32)
    assert not nn.attention(q, k[:, :, :0], v[:, :, :0]).any()


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [20, 64, 80, 128, 256])
@pytest.mark.parametrize("q_len", [1, 3, 100])
def test_few_queries_on_many_keys(head_dim, q_len):
    qkv = arrays("cuda", q_len, 5003, 1, 6, 2, torch.bfloat16, head_dim)
    kept = (torch.arange(5003) // 50 % 3 > 0) & (torch.arange(q_len)[:, None] != 2)
    for mask in (kept.cuda(), nn.Mask(kept)):
        assert_right(nn.attention(*qkv, mask), *qkv, kept, slack=0.1)


@pytest.fixture
def plans(monkeypatch):
    """The parameters of each run of the full planner."""
    made, planned = [], writing.Kernels.planned
    monkeypatch.setattr(writing.Kernels, "planned", lambda *a: made.append(a[-1]) or planned(*a))
    return made


def test_a_bare_rule_is_planned_once_for_each_state_of_what_it_captures(place, plans):
    qkv, lengths = arrays(place, 70, 70), torch.tensor([70, 9], device=place)

    def rule(b, h, q_idx, kv_idx):
        return (kv_idx <= q_idx) & (kv_idx < lengths[b])

    for count in (1, 2):
        for _ in range(2):
            kept = CAUSAL & (torch.arange(70) < lengths.cpu().view(2, 1, 1, 1))
            assert_right(nn.attention(*qkv, rule), *qkv, kept)
        assert len(plans) == count
        lengths.data[1] = 33  # This leaves the tensor's version as it is.


def test_an_equal_rule_does_not_follow_what_the_first_has_captured():
    def below(limit):
        return lambda b, h, q_idx, kv_idx: kv_idx < limit

    first = torch.tensor(21)
    nn.attention(*arrays("cpu", 30, 30), below(first))
    first.fill_(3)
    qkv = arrays("cpu", 40, 40)
    assert_right(nn.attention(*qkv, below(torch.tensor(21))), *qkv, torch.arange(40) < 21)


def test_a_block_mask_and_a_mask_that_keeps_its_plan(place, plans):
    qkv = arrays(place, 70, 70)
    block_mask = create_block_mask(causal, None, None, 70, 70, place, BLOCK_SIZE=32)
    for mask in (block_mask, nn.Mask(block_mask), nn.Mask(causal), nn.Mask(lambda h, i, j: j <= i)):
        for _ in range(2):
            assert_right(nn.attention(*qkv, mask), *qkv, CAUSAL)
    assert len(plans) == 4
    with pytest.raises(ValueError, match="the BlockMask"):
        nn.attention(*arrays(place, 1, 70), block_mask)


def test_queries_count_from_the_start_or_the_end(place):
    qkv = arrays(place, 3, 70)
    for offset, rows in ((0, CAUSAL[:3]), (9, CAUSAL[9:12]), ("end", CAUSAL[-3:])):
        assert_right(nn.attention(*qkv, nn.Mask(causal, q_offset=offset)), *qkv, rows)


def test_every_kind_of_mask_can_be_pickled_and_copied(place):
    qkv, i = arrays(place, 70, 70), torch.arange(70, device=place)
    masks = (
        nn.Mask(CAUSAL),
        nn.Mask(lambda b, h, q_idx, kv_idx: i[kv_idx] <= q_idx),
        nn.Mask(create_block_mask(causal, None, None, 70, 70, place)),
        nn.Mask.ranges(0, i + 1),
        nn.Mask.documents(i * 0),
    )
    for mask in masks:
        before = pickle.dumps(mask)
        nn.attention(*qkv, mask)
        for other in (pickle.loads(before), pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)):
            assert_right(nn.attention(*qkv, other), *qkv, CAUSAL)


def test_a_winner_in_the_workdir_runs_for_similar_problems(tmp_path, plans):
    store, cpu = Store(tmp_path / FOLDER, pytest.fail), builds.model_of(torch.device("cpu"))
    place = Winner.place_of(Case(64, 64, 32, (16, 16), support.STRIDE).problem(), cpu)
    winner = dataclasses.replace(place, plan="tiles", params={"tile_cols": 16})
    store.put_winner(family_key("attention", Tvm(), cpu), "a", winner)
    qkv = arrays("cpu", 70, 70)
    for mask in (nn.Mask(CAUSAL), CAUSAL):
        assert_right(nn.attention(*qkv, mask, workdir=tmp_path), *qkv, CAUSAL)
    nn.attention(*arrays("cpu", 300, 70), nn.Mask(causal), workdir=tmp_path)
    nn.attention(*qkv, nn.Mask(CAUSAL))
    assert plans == [{"tile_cols": 16}, {}, {}]


def test_another_process_compiles_nothing_and_needs_no_sweep(tmp_path):
    nn.attention(*arrays("cpu", 20, 20))
    script = (
        "import sys, torch; from orchestrator import nn\n"
        "x = torch.ones(1, 3, 50, 32); assert nn.attention(x, x, x).allclose(x)\n"
        "print({'tvm', 'ray', 'mlflow', 'hydra'} & sys.modules.keys())"
    )
    variables = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ['PYTHONPATH']}"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables)
    assert printed == b"set()\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q, k, v: (q.double(), k.double(), v.double()), "float32, float16 or bfloat16"),
        (lambda q, k, v: (q, k.half(), v), "are torch.float32, torch.float16"),
        (lambda q, k, v: (q.numpy(), k, v), "q should be a torch tensor"),
        (lambda q, k, v: (q, k, v[..., :8]), r"\(2, 2, 20, 8\)"),
        (lambda q, k, v: (q[:, :3], k, v), "2 key heads should divide the 3 heads"),
        (lambda q, k, v: (q, k, v, None, float("nan")), "finite"),
        (lambda q, k, v: (q, k, v, lambda b, h, i, j: 1 / 0), "line .*ZeroDivisionError"),
        (lambda q, k, v: (q, k, v, lambda width=3: causal), "call it, and pass what it returns"),
        (lambda q, k, v: [x.repeat(1, 1, 1, 17) for x in (q, k, v)], "up to 512 values"),
    ],
)
def test_bad_arguments_get_their_cause(change, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        nn.attention(*change(*arrays("cpu", 20, 20)))
