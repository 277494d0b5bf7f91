"""`nn.attention` under torch.compile, in CUDA graphs, and on other streams."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from orchestrator import nn
from tests.nn.reference import arrays, assert_right, of_documents

KINDS = "documents", "ranges", "array", "rule", "block_mask", "made_inside"


def attend(kind, q, k, v, ids, block_mask=None):
    """Each is causal within the documents."""
    i = torch.arange(q.shape[2], device=q.device)

    def rule(b, h, q_idx, kv_idx):
        return (ids[q_idx] == ids[kv_idx]) & (kv_idx <= q_idx)

    if kind == "documents":
        mask = nn.Mask.documents(ids)
    elif kind == "ranges":
        mask = nn.Mask.ranges((ids[:, None] > ids).sum(1), i + 1)
    elif kind == "array":
        mask = rule(0, 0, i[:, None], i)
    else:
        mask = block_mask if kind == "block_mask" else nn.Mask(rule) if "inside" in kind else rule
    return nn.attention(q, k, v, mask)


def documents(length, place):
    ids = (torch.rand(length, device=place) < 0.05).cumsum(0)

    def rule(b, h, q_idx, kv_idx):
        return (ids[q_idx] == ids[kv_idx]) & (kv_idx <= q_idx)

    return ids, create_block_mask(rule, None, None, length, length, place, BLOCK_SIZE=16)


def compiled(function, place, **options):
    """Inductor takes many seconds on a CPU, and treats a custom op there as on a GPU."""
    torch.compiler.reset()
    backend = "inductor" if place == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_follows_new_masks_and_lengths(place, kind):
    function = compiled(attend, place)
    for length in (70, 70, 101):
        qkv, (ids, block_mask) = arrays(place, length, length), documents(length, place)
        assert_right(function(kind, *qkv, ids, block_mask), *qkv, of_documents(ids, length))


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_a_compiled_function_takes_masks_that_were_made_outside(mode):
    place = "cuda" if mode else "cpu"
    function = compiled(lambda *x: nn.attention(*x, scale=0.5) + 0, place, mode=mode)
    qkv = arrays(place, 70, 70)
    for kept in torch.rand(3, 70, 70, device=place) < 0.5:
        mask = nn.Mask(kept)
        for _ in range(3):
            assert_right(function(*qkv, mask), *qkv, kept, 0.5, slack=2)
    ids, _ = documents(70, place)
    assert_right(function(*qkv, nn.Mask.documents(ids)), *qkv, of_documents(ids, 70), 0.5, slack=2)
    assert_right(function(*qkv, None), *qkv, torch.tensor(True), 0.5, slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["documents", "ranges", "array", "rule"])
def test_a_replay_plans_what_the_masks_tensors_hold_by_then(kind):
    qkv, (ids, _) = arrays("cuda", 300, 300, dtype=torch.float16), documents(300, "cuda")
    attend(kind, *qkv, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(kind, *qkv, ids)
    for _ in range(2):
        ids.copy_(documents(300, "cuda")[0])
        qkv[0].normal_()
        graph.replay()
        assert_right(out, *qkv, of_documents(ids, 300))


@pytest.mark.gpu
def test_a_graph_keeps_its_plan_however_many_follow():
    qkv, kept = arrays("cuda", 1, 4000, dtype=torch.float16), torch.rand(4000) < 0.5
    mask = nn.Mask(kept)
    with (
        pytest.raises(RuntimeError, match="before the capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        nn.attention(qkv[0] + 0, *qkv[1:], mask)
    nn.attention(*qkv, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = nn.attention(*qkv, mask)
    for q_len in range(2, 40):
        nn.attention(*arrays("cuda", q_len, 4000, dtype=torch.float16), mask)
    graph.replay()
    assert_right(out, *qkv, kept)


@pytest.mark.gpu
def test_a_call_runs_on_the_current_stream_and_never_waits_for_it():
    qkv, (ids, _) = arrays("cuda", 300, 300, dtype=torch.float16), documents(300, "cuda")
    kept = of_documents(ids, 300)
    masks = nn.Mask.documents(ids), kept.cuda(), nn.Mask(kept)
    for mask in masks:
        nn.attention(*qkv, mask)
    qkv[0] + 0
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2**31)
        outs = [nn.attention(qkv[0] + 0, *qkv[1:], mask) for mask in masks]
        assert not stream.query()
    stream.synchronize()
    for out in outs:
        assert_right(out, *qkv, kept)
