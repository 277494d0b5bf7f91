"""The passes and the score options of the libraries: SDPA, FlexAttention, FlashAttention, cuDNN."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given

from orchestrator.backends.cudnn.backend import Cudnn
from orchestrator.backends.flash.backend import Flash
from orchestrator.backends.numpy.backend import Numpy
from orchestrator.backends.torch.backend import Torch
from orchestrator.masks.patterns import Dense as Everything
from orchestrator.masks.token_patterns import Causal, Document, Sliding
from orchestrator.planning.planners import Dense, Tiles
from tests import attentions, support
from tests.attentions import BACKWARD, CASES, EVERYTHING, Case
from tests.products import Drawn

HOPPER = support.gpu_model("sm_90")
WITH_PEERS = dataclasses.replace(
    HOPPER, versions={"flash-attn-4": "4", "nvidia-cudnn-frontend": "1"}
)
MASKS = {
    "everything": Everything(),
    "causal": Causal(offset=0),
    "window": Sliding(window=200, sinks=0, causal=True),
    "both ways": Sliding(window=9, sinks=0, causal=False),
    "documents": Document(lengths=[300, 12, 200], count=1, seed=0, causal=True),
    "sinks": Sliding(window=200, sinks=4, causal=True),
    "blocks": Drawn(blocks=0.5, elements=1.0, per_head=True, seed=1),
}
BOTH = {"pass": "both", "lse": True, "scale": 0.1}


def case_of(mask, keys):
    if mask == "blocks":
        return Case(512, 512, 128, (64, 64), MASKS[mask], 4, keys=keys)
    return Case(512, 512, 128, (16, 16), MASKS[mask], 4, 2, keys=keys)


@pytest.mark.parametrize(
    "keys", [BACKWARD, {"pass": "both", "scale": 0.3, "alibi": True, "bias": True}]
)
def test_sdpa_and_the_baseline_follow_new_inputs(keys, device):
    case = CASES["a layout for each head, grouped"].having(keys)
    problem = case.problem()
    entries = support.runnable(problem, device, Torch(), Dense()), support.library(problem, device)
    attentions.passes(case, device, *entries)


@pytest.mark.parametrize("keys", [BACKWARD, EVERYTHING, {"scale": 0.5}])
def test_numpy_has_every_pass_and_option_and_is_the_baseline_without_torch(keys):
    case, bare = CASES["by sequence"].having(keys), dataclasses.replace(support.cpu(), versions={})
    problem = case.problem()
    entries = support.runnable(problem, bare, Numpy(), Dense()), support.library(problem, bare)
    attentions.passes(case, bare, *entries)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "mask", "keys", "params"),
    [
        (Torch(), "sinks", EVERYTHING, {}),
        (Torch(), "documents", BACKWARD, {"tile_rows": 64, "tile_cols": 64, "num_warps": 4}),
        (Flash(), "causal", BACKWARD, {}),
        (Flash(), "window", BOTH | {"softcap": 5.0, "sinks": True}, {}),
        (Flash(), "documents", BOTH, {}),
        (Flash(), "documents", BACKWARD, {"tile": "128x128"}),
        (Flash(), "sinks", BOTH, {"tile": "64x64"}),
        (Cudnn(), "sinks", BACKWARD, {}),
        (Cudnn(), "documents", BOTH, {"routine": "packed"}),
        (Cudnn(), "blocks", BOTH, {}),
    ],
)
def test_a_peer_passes_the_check(backend, mask, keys, params):
    case, device = case_of(mask, keys), support.gpu()
    problem = case.problem("bfloat16")
    if reason := backend.unsupported(problem, device):
        pytest.skip(reason)
    entry = support.runnable(problem, device, backend, **params)
    attentions.passes(case, device, entry, dtype="bfloat16")


@pytest.mark.parametrize(
    ("mask", "window", "bounds"),
    [
        ("everything", [-1, -1], []),
        ("causal", [-1, 0], []),
        ("window", [199, 0], []),
        ("both ways", [8, 8], []),
        ("documents", [-1, 0], [0, 300, 312, 512]),
        ("sinks", [], []),
    ],
)
def test_flash_attention_gets_its_own_kernel_where_it_has_one(mask, window, bounds):
    tables = Flash().generate(case_of(mask, {}).problem("float16"), HOPPER, Tiles(), {}).plan.tables
    assert [list(tables.get(name, ())) for name in ("window", "bounds")] == [window, bounds]


@given(attentions.cases)
def test_cudnn_and_flash_attentions_own_kernels_are_given_exactly_the_mask(case):
    problem, (i, j) = case.problem("float16"), np.indices((case.q_len, case.kv_len))
    bounds = Cudnn().generate(problem, HOPPER, Tiles(), {"routine": "ranges"}).plan.tables["bounds"]
    assert bounds.shape[1] % 2 == 1
    assert (np.diff(bounds, axis=1) >= 0).all()
    assert (((bounds[..., None] <= j).sum(1) % 2 == 0) == case.kept()).all()
    tables = Flash().generate(problem, HOPPER, Tiles(), {}).plan.tables
    if "window" in tables and "bounds" not in tables:
        (left, right), own = tables["window"], i + case.kv_len - case.q_len
        kept = ((j >= own - left) | (left < 0)) & ((j <= own + right) | (right < 0))
        assert (kept == case.kept()).all()


def test_cudnn_starts_with_its_blocks_where_the_mask_is_made_of_them():
    for mask, routines in (("blocks", ["blocks64", "ranges"]), ("causal", ["ranges", "packed"])):
        space = Cudnn().space(case_of(mask, BOTH).problem("bfloat16"), HOPPER, Tiles())
        assert [params["routine"] for params in space] == routines


@pytest.mark.parametrize(
    ("backend", "device", "keys", "planner", "reason"),
    [
        (Flash(), HOPPER, {}, Tiles(), "flash-attn-4, which kernelsweep's peers extra"),
        (Cudnn(), support.gpu_model("sm_80"), {}, Tiles(), "sm_90 or later"),
        (Flash(), WITH_PEERS, {"alibi": True}, Tiles(), "no op.alibi"),
        (Cudnn(), WITH_PEERS, {"softcap": 9.0}, Tiles(), "no op.softcap"),
        (Cudnn(), WITH_PEERS, {}, Dense(), "use plan=tiles"),
        (Torch(), HOPPER, {"sinks": True}, Dense(), "SDPA has no op.sinks"),
    ],
)
def test_what_cannot_run_says_why(backend, device, keys, planner, reason):
    problem = case_of("causal", keys).problem("float16")
    said = backend.unsupported(problem, device) or backend.unsupported_plan(
        problem, device, planner
    )
    assert reason in said
