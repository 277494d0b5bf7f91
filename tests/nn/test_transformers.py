"""`attn_implementation="kernelsweep"` in tiny random models, against transformers' own."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask
from transformers import masking_utils

from orchestrator import nn
from orchestrator.nn import builds
from tests.nn.reference import assert_near, of_ranges

SIZES = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 9},
    "gemma2": GROUPED | {"sliding_window": 9, "attn_logit_softcapping": 0.05},
    "gpt_oss": GROUPED | EXPERTS | {"sliding_window": 9},
    "bert": SIZES | {"attention_probs_dropout_prob": 0.0},
    "modernbert": SIZES | {"local_attention": 8, "global_attn_every_n_layers": 2},
    "t5": {
        "vocab_size": 99,
        "d_model": 64,
        "d_kv": 32,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 2,
    },
}
TOKENS = torch.randint(1, 99, (2, 40), generator=torch.Generator().manual_seed(0))
PADDINGS = {
    "left": torch.arange(40) >= torch.tensor([[0], [13]]),
    "right": torch.arange(40) < torch.tensor([[40], [21]]),
    "between": torch.arange(40) % torch.tensor([[50], [7]]) != 5,
}
POSITIONS = torch.tensor([[*range(5, 20), *range(25)], [*range(3), *range(37)]])


@pytest.fixture(autouse=True)
def registered():
    nn.register_transformers()


def model_of(kind, place="cpu", auto=transformers.AutoModel, **keys):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | keys)
    return auto.from_config(config, attn_implementation="kernelsweep").to(place).eval()


def trained(model, implementation, counted=None, **inputs):
    """The hidden states of the tokens that count, and then all gradients."""
    model.set_attn_implementation(implementation)
    model.zero_grad()
    inputs = {n: x.to(model.device) if torch.is_tensor(x) else x for n, x in inputs.items()}
    states = model(TOKENS.to(model.device), **inputs).last_hidden_state
    states = states if counted is None else states[counted]
    (states * torch.arange(states.shape[-1], device=model.device).cos()).sum().backward()
    return states, torch.cat([p.grad.ravel() for p in model.parameters() if p.grad is not None])


def agree(found, wanted):
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair, torch.float32)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "t5"])
def test_padded_batches_have_the_states_and_gradients_of_eager(kind, padding, place):
    model, tokens = model_of(kind, place), PADDINGS[padding]
    agree(*(trained(model, how, tokens, attention_mask=tokens) for how in ("kernelsweep", "eager")))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences_stay_apart_also_under_checkpointing(kind, place):
    model = model_of(kind, place).train()
    model.gradient_checkpointing_enable()
    inputs = {"position_ids": POSITIONS, "use_cache": False}
    agree(*(trained(model, how, **inputs) for how in ("kernelsweep", "sdpa")))


def test_a_decoder_that_is_told_not_to_be_causal():
    agree(*(trained(model_of("mistral"), how, is_causal=False) for how in ("kernelsweep", "sdpa")))


def test_the_bounds_of_packed_sequences_are_honoured():
    model, bounds = model_of("llama"), torch.tensor([0, 15, 40], dtype=torch.int32)
    inputs = {"input_ids": TOKENS[:1], "position_ids": POSITIONS[:1]}
    found = model(**inputs, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, use_cache=True)
    model.set_attn_implementation("sdpa")
    agree([found[0]], [model(**inputs, use_cache=False)[0]])


def window(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx < 3 + h) | (kv_idx == 14)


def window_array(length):
    i = torch.arange(length)
    return window(0, torch.arange(4)[:, None, None], i[:, None], i)


IDS, LISTS = torch.arange(64) // 11, torch.tensor([[0, 0], [1, 0], [2, -1], [3, 1]])
GIVEN = {
    "rule": (lambda: window, window_array(64)),
    "tensor": (lambda: window_array(64), window_array(64)),
    "block mask": (lambda: create_block_mask(window, None, 4, 64, 64, "cpu"), window_array(64)),
    "documents": (lambda: nn.Mask.documents(IDS), IDS[:, None] == IDS),
    "ranges": (lambda: nn.Mask.ranges(IDS * 11, 64), IDS[:, None] <= IDS),
    "blocks": (
        lambda: nn.Mask.blocks(LISTS, block=16),
        (LISTS[:, :, None] == torch.arange(64) // 16).any(1).repeat_interleave(16, 0),
    ),
}


@pytest.mark.parametrize("padding", ["left", "between"])
@pytest.mark.parametrize("name", GIVEN)
def test_a_given_mask_is_intersected_with_the_models(name, padding):
    model, tokens, (make, array) = model_of("llama"), PADDINGS[padding], GIVEN[name]
    nn.register_transformers(make())
    own = tokens[:, None, None] & torch.ones(40, 40, dtype=torch.bool).tril()
    wanted = trained(model, "sdpa", tokens, attention_mask=own & array[..., :40, :40])
    for mask in (tokens, own, torch.where(own, 0.0, -torch.inf)):
        agree(trained(model, "kernelsweep", tokens, attention_mask=mask), wanted)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_generation_agrees_and_compiles_nothing_after_two_tokens(kind, cache, monkeypatch):
    model = model_of(kind, auto=transformers.AutoModelForCausalLM)
    settings = {"attention_mask": PADDINGS["left"].long(), "cache_implementation": cache}
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    model.generate(TOKENS, max_new_tokens=2, **settings)
    loaded = len(builds._LOADED)
    found = model.generate(TOKENS, max_new_tokens=20, **settings).logits
    assert len(builds._LOADED) == loaded
    model.set_attn_implementation("sdpa")
    agree(found, model.generate(TOKENS, max_new_tokens=20, **settings).logits)


@pytest.mark.parametrize("name", GIVEN)
def test_a_given_mask_follows_generation_through_a_cache_that_drops_keys(name):
    model = model_of("mistral")
    nn.register_transformers(GIVEN[name][0]())
    cache = model(TOKENS[:, :30], use_cache=True).past_key_values
    steps = [model(TOKENS[:, at : at + 5], cache=cache)[0] for at in (30, 35)]
    agree([torch.cat(steps, 1)], [model(TOKENS)[0][:, 30:]])


def test_cross_attention_and_a_position_bias():
    model, inputs = (
        model_of("t5"),
        {"attention_mask": PADDINGS["right"], "decoder_input_ids": TOKENS[:, :7]},
    )
    with torch.no_grad():
        found = model(TOKENS, **inputs)[0]
        eager = transformers.AutoModel.from_config(
            transformers.T5Config(**CONFIGS["t5"]), attn_implementation="eager"
        )
        eager.eval().load_state_dict(model.state_dict())
        agree([found], [eager(TOKENS, **inputs)[0]])
    with pytest.raises(ValueError, match="no gradient for position_bias"):
        model(TOKENS, **inputs)


def test_a_compiled_model_trains():
    model, tokens = model_of("mistral", num_hidden_layers=1), PADDINGS["left"]
    wanted = trained(model, "sdpa", tokens, attention_mask=tokens, use_cache=False)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    agree(trained(model, "kernelsweep", tokens, attention_mask=tokens, use_cache=False), wanted)


RULES = st.sampled_from(
    [
        "causal",
        "bidirectional",
        "sliding_window_causal",
        "sliding_window_bidirectional",
        "chunked_causal",
    ]
)


@given(
    RULES,
    st.integers(1, 12),
    st.booleans(),
    st.sampled_from([None, "left", "right"]),
    st.integers(0, 39),
    st.integers(0, 9),
)
def test_the_ranges_of_transformers_own_masks_are_exact(
    name, size, packed, padding, first, dropped
):
    rule = getattr(masking_utils, f"{name}_mask_function")
    if name.startswith(("sliding", "chunked")):
        rule = rule(size, torch.tensor([0, 3])) if "chunked" in name else rule(size)
    if packed:
        ids = masking_utils.find_packed_sequence_indices(POSITIONS)
        rule = masking_utils.remap_positions_for_packed_sequence(rule, POSITIONS)
        rule = masking_utils.and_masks(rule, masking_utils.packed_sequence_mask_function(ids))
    sizes = {"batch_size": 2, "q_length": 40 - first, "q_offset": first, "device": "cpu"}
    sizes |= {"kv_length": 40 - dropped, "kv_offset": dropped}
    sizes |= {"mask_function": rule, "attention_mask": PADDINGS.get(padding)}
    mask = transformers.AttentionMaskInterface()["kernelsweep"](**sizes)
    assert mask.array is None
    wanted = masking_utils.sdpa_mask(**sizes, allow_is_causal_skip=False)
    assert (of_ranges(mask.starts, mask.ends, 40 - dropped) == wanted).all()


@pytest.mark.parametrize(
    ("keys", "inputs", "cause"),
    [
        ({"attention_dropout": 0.1}, {}, "no dropout"),
        ({}, {"output_attentions": True}, "cannot honour output_attentions"),
        ({}, {"indices": TOKENS}, "cannot honour indices"),
        ({}, {"cu_seq_lens_q": TOKENS[0]}, "cu_seq_lens_k go together"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(keys, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        model_of("llama", **keys).train()(TOKENS, **inputs)


@pytest.mark.parametrize("kind", ["bloom", "xglm"])
def test_a_model_with_attention_of_its_own_is_refused(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    with pytest.raises((ValueError, AttributeError), match="works on its mask by itself"):
        transformers.AutoModel.from_config(config, attn_implementation="kernelsweep")(TOKENS)


@pytest.mark.parametrize("name", [name for name in GIVEN if name != "rule"])
def test_a_given_mask_that_is_too_short_is_refused(name):
    nn.register_transformers(GIVEN[name][0]())
    with pytest.raises(ValueError, match=r"64 queries.*80"):
        model_of("llama")(TOKENS.view(1, -1))
