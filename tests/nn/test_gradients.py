"""`nn.attention` in training: gradients, score options, autocast, checkpointing and graphs."""

import dataclasses
import gc
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from orchestrator import nn
from orchestrator.backends.tvm.backend import Tvm
from orchestrator.nn import builds
from orchestrator.nn.functional import ScoreArguments, attend
from orchestrator.store.store import FOLDER, Store
from orchestrator.store.winners import Winner, family_key
from tests import support
from tests.attentions import FORCED, Case, band_and_stride
from tests.nn.reference import DTYPES, arrays, assert_near, assert_trains, defined, of_documents
from tests.nn.test_attention import CAUSAL, causal, plans  # noqa: F401
from tests.nn.test_graphs import compiled, documents


def by_head(place, q_len, kv_len):
    """With a query and a key that have no partner."""
    kept = torch.rand(2, 4, q_len, kv_len, device=place) < 0.3
    kept[:, :, -1], kept[..., 0] = False, False
    return kept


def options_for(place, q_len, kv_len, dtype):
    return {
        "scale": 0.3,
        "softcap": 4.0,
        "alibi": torch.rand(2, 4, device=place) / 8,
        "bias": torch.randn(4, kv_len, q_len, device=place).to(dtype).mT,
        "sinks": torch.randn(4, device=place, requires_grad=True),
    }


@pytest.mark.parametrize("stays", [False, True])
@pytest.mark.parametrize("sides", [(70, 101), (2, 1500)])
def test_every_option_and_both_results_have_their_gradients(place, sides, stays):
    for dtype in DTYPES[place]:
        qkv, kept = arrays(place, *sides, dtype=dtype), by_head(place, *sides)
        for options in ({}, options_for(place, *sides, dtype)):
            for own in (kept, kept[:1, :1]):  # Heads that share their mask may share a job.
                mask = nn.Mask(own) if stays else own
                attend = partial(nn.attention, mask=mask, **options, return_lse=True)
                assert_trains(attend, qkv, own, **options)


def test_strided_and_shared_arrays_and_a_gradient_that_is_broadcast(place):
    for dtype in DTYPES[place]:
        fused = torch.randn(2, 70, 8, 32, device=place).to(dtype).transpose(1, 2)
        qkv = fused[:, :4], fused[:1, 4:6], fused[:1, 6:]
        assert_trains(partial(nn.attention, mask=causal, scale=-0.2), qkv, CAUSAL, scale=-0.2)
        q = qkv[0].clone().requires_grad_()
        for result in (0, 1):
            found = nn.attention(q, *qkv[1:], return_lse=True)[result].sum()
            wanted = defined(q, *qkv[1:], torch.tensor(True))[result].sum()
            assert_near(*(torch.autograd.grad(x, q)[0] for x in (found, wanted)), dtype)


@pytest.mark.parametrize("low", [-torch.inf, torch.finfo(torch.float32).min, -1e9])
def test_a_bias_that_stands_for_a_mask_gives_no_nan(place, low):
    for dtype in DTYPES[place]:
        qkv = [x.requires_grad_() for x in arrays(place, 70, 70, dtype=dtype)]
        kept, options = CAUSAL.tril(-1).to(place), options_for(place, 70, 70, dtype)
        options |= {
            "bias": torch.where(kept, 0, low),
            "sinks": torch.full((4,), -torch.inf, device=place),
        }
        out = nn.attention(*qkv, **options)[:, :, 1:]
        wanted = defined(*qkv, kept, **options | {"bias": None, "sinks": None})[0][:, :, 1:]
        for pair in zip(*(torch.autograd.grad(x.sum(), qkv) for x in (out, wanted)), strict=True):
            assert_near(*pair, dtype)


def test_without_queries_or_keys():
    sinks = torch.randn(4, requires_grad=True)
    for sides in ((0, 5), (5, 0)):
        qkv = [x.requires_grad_() for x in arrays("cpu", *sides)]
        out, lse = nn.attention(*qkv, sinks=sinks, return_lse=True)
        *gradients, dsinks = torch.autograd.grad(out.sum() + lse.sum(), [*qkv, sinks])
        assert not any(gradient.any() for gradient in gradients)
        assert (lse == sinks[:, None]).all()
        assert (dsinks == 2 * sides[0]).all()


def test_autocast_chooses_the_type_as_for_sdpa(place):
    q, k, v = arrays(place, 70, 70)
    with torch.autocast(place, torch.bfloat16):
        out = nn.attention(q.requires_grad_(), k, v.bfloat16(), causal)
    (found,) = torch.autograd.grad(out.sum(), q)
    assert (out.dtype, found.dtype) == (torch.bfloat16, torch.float32)
    assert_near(found, torch.autograd.grad(defined(q, k, v, CAUSAL)[0].sum(), q)[0], out.dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_a_mask_that_is_made_inside(place, reentrant):
    qkv = [x.requires_grad_() for x in arrays(place, 70, 70)]
    out = checkpoint(lambda *x: nn.attention(*x, nn.Mask(CAUSAL)), *qkv, use_reentrant=reentrant)
    gc.collect()
    out.sum().backward()
    for x, right in zip(qkv, torch.autograd.grad(defined(*qkv, CAUSAL)[0].sum(), qkv), strict=True):
        assert_near(x.grad, right, x.dtype)


def test_the_backward_pass_has_the_mask_of_its_forward_pass(place):
    limit, ids = torch.tensor(30, device=place), documents(70, place)[0]

    def attend(*qkv):
        out = nn.attention(*qkv, lambda b, h, q_idx, kv_idx: kv_idx < limit)
        limit.fill_(3)
        return out

    assert_trains(attend, arrays(place, 70, 70), torch.arange(70) < 30)
    out = nn.attention(*(x.requires_grad_() for x in arrays(place, 70, 70)), nn.Mask.documents(ids))
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_compiled_function_trains_with_new_masks_and_lengths(place):
    def layer(q, k, v, mask, options):
        return (
            checkpoint(partial(nn.attention, mask=mask, **options), q, k, v, use_reentrant=False)
            + 0
        )

    function, plain = (
        compiled(layer, place),
        torch.compile(nn.attention, backend="aot_eager", fullgraph=True),
    )
    for length in (70, 101):
        qkv, (ids, _) = arrays(place, length, length), documents(length, place)
        kept, options = of_documents(ids, length), options_for(place, length, length, torch.float32)
        mask = nn.Mask.documents(ids)
        assert_trains(partial(function, mask=mask, options=options), qkv, kept, **options)
        assert_trains(lambda *x, kept=kept: (plain(*x, nn.Mask(kept)), gc.collect())[0], qkv, kept)


def test_results_are_the_same_from_run_to_run(place):
    for dtype in DTYPES[place]:
        qkv = [x.requires_grad_() for x in arrays(place, 700, 700, dtype=dtype)]
        options, mask = options_for(place, 700, 700, dtype), by_head(place, 700, 700)
        leaves, weights = [*qkv, options["sinks"]], torch.randn_like(qkv[0])
        torch.use_deterministic_algorithms(True)
        try:
            runs = [
                torch.autograd.grad(nn.attention(*qkv, mask, **options), leaves, weights)
                for _ in range(4)
            ]
        finally:
            torch.use_deterministic_algorithms(False)
        assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.gpu
def test_a_cuda_graph_has_both_passes():
    qkv = [x.requires_grad_() for x in arrays("cuda", 300, 300, dtype=torch.float16)]
    ids, _ = documents(300, "cuda")

    def step():
        return torch.autograd.grad(nn.attention(*qkv, nn.Mask.documents(ids)).sum(), qkv)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
    stream.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    ids.copy_(documents(300, "cuda")[0])
    graph.replay()
    assert all(map(torch.equal, found, step()))


def test_each_pass_takes_its_own_winner(tmp_path, plans):  # noqa: F811
    store, cpu = Store(tmp_path / FOLDER, pytest.fail), builds.model_of(torch.device("cpu"))
    place = Winner.place_of(Case(64, 64, 32, (16, 16), support.STRIDE).problem(), cpu)
    winner = dataclasses.replace(place, plan="tiles", params={"dq_tile_cols": 32})
    store.put_winner(family_key("attention_backward", Tvm(), cpu), "a", winner)
    attend = partial(nn.attention, mask=nn.Mask(CAUSAL), workdir=tmp_path)
    assert_trains(attend, arrays("cpu", 70, 70), CAUSAL)
    assert plans == [{}, {"dq_tile_cols": 32}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dropout_p": 0.1}, "no dropout"),
        ({"bias": torch.zeros(20, 20, requires_grad=True)}, "bias requires a gradient"),
        ({"alibi": torch.zeros(4, requires_grad=True)}, "alibi requires a gradient"),
        ({"bias": torch.zeros(3, 20, 20)}, r"bias has the shape \(3, 20, 20\)"),
        ({"bias": CAUSAL[:20, :20]}, "bias should be a tensor of floats"),
        ({"alibi": True}, "alibi should be a tensor of floats"),
        ({"alibi": torch.zeros(2)}, r"alibi should be \(4,\) or \(2, 4\)"),
        ({"sinks": torch.zeros(2)}, r"sinks should be \(4,\)"),
        ({"softcap": 0.0}, "softcap should be"),
    ],
)
def test_bad_options_get_their_cause(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        nn.attention(*arrays("cpu", 20, 20), **options)


@pytest.mark.parametrize("by_token", [False, True])
def test_a_mask_in_two_parts_trains(place, by_token, monkeypatch):
    monkeypatch.setattr("orchestrator.nn.calls.Tiles", lambda: FORCED[0])
    kept = band_and_stride(torch.arange(300)[:, None], torch.arange(290))
    for dtype in DTYPES[place]:
        options, mask = ScoreArguments(None, None, None, None), nn.Mask(kept)
        call = partial(
            attend,
            mask=mask,
            scale=None,
            options=options,
            return_lse=True,
            by_token=by_token,
            workdir=".",
        )
        assert_trains(call, arrays(place, 300, 290, dtype=dtype), kept)
