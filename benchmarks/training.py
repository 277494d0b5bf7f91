"""Measures `nn.attention` in training, and in models of transformers.

    .venv/bin/python benchmarks/training.py models | window    # on a CPU
    .venv/bin/python benchmarks/training.py step               # on a GPU with 80 GB

`models` downloads two small models. It prints Markdown tables, and exits with 1 if a target is
missed. Let nothing else run meanwhile.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from sweeps import run_suite, table

from orchestrator import nn

_DECODER, _ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"
_TEXTS = [
    "Attention compares each token with the others, and so its cost grows with the square of the "
    "length. A mask that drops most pairs",
    "The capital of France is",
]
# A layer of Llama 3 8B.
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 4}


def _medians(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Of the wall times in seconds, in turns, after two rounds that don't count."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 2):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[2:]) for name, own in times.items()}


def _error(found: Any, wanted: Any) -> float:
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


def _trained(model: Any, implementation: str, inputs: Any, mask: Any) -> tuple[Any, Any]:
    """The logits of the tokens that are no padding, and all gradients of their loss."""
    model.set_attn_implementation(implementation)
    model.zero_grad()
    counted = inputs.attention_mask.bool()
    logits = model(inputs.input_ids, attention_mask=mask).logits[counted]
    torch.nn.functional.cross_entropy(logits, inputs.input_ids[counted].roll(-1)).backward()
    return logits.detach(), torch.cat(
        [p.grad.ravel() for p in model.parameters() if p.grad is not None]
    )


def models() -> dict[str, bool]:
    """Real weights in float32 on a padded batch, against `sdpa` under the same mask."""

    def window(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return abs(q_idx - kv_idx) < 8

    lines, errors, targets = [], list[float](), dict[str, bool]()
    kinds = {
        _DECODER: transformers.AutoModelForCausalLM,
        _ENCODER: transformers.AutoModelForMaskedLM,
    }
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for name, kind in kinds.items():
            nn.register_transformers()
            side = "left" if name == _DECODER else "right"
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
            inputs = tokenizer(_TEXTS, padding=True, return_tensors="pt")
            model = kind.from_pretrained(
                name, attn_implementation="kernelsweep", dtype=torch.float32
            )
            targets |= _generation(model, inputs) if name == _DECODER else {}
            i = torch.arange(inputs.input_ids.shape[1])
            both = window(0, 0, i[:, None], i) & inputs.attention_mask.bool()[:, None, None]
            both = both.tril() if name == _DECODER else both
            for given, same in ((None, inputs.attention_mask), (window, both)):
                nn.register_transformers(given)
                found = _trained(model, "kernelsweep", inputs, inputs.attention_mask)
                errors += map(_error, found, _trained(model, "sdpa", inputs, same))
                mask = "a window of 8" if given else "its own"
                lines.append([name, mask, *(f"{error:.0e}" for error in errors[-2:])])
    table(["model", "mask", "error of the logits", "of the gradients"], lines)
    return targets | {"logits and gradients agree with sdpa": max(errors) < 1e-4}


def _generation(model: Any, inputs: Any) -> dict[str, bool]:
    def generated(count: int) -> Any:
        return model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    def builds() -> int:
        return len(list(Path(os.environ["XDG_CACHE_HOME"]).rglob("builds/*/*.zip")))

    generated(2)
    first, found = builds(), generated(64)
    later = builds() - first
    model.set_attn_implementation("sdpa")
    is_same = torch.equal(found, generated(64))
    table(["builds for two tokens", "for 64 more", "as sdpa's"], [[first, later, is_same]])
    return {"greedy tokens are sdpa's": is_same, "nothing is compiled after two tokens": not later}


def window() -> dict[str, bool]:
    """Forward and backward on 2048 tokens, with 8 heads of 64 and a causal window of 256."""
    i, sdpa = torch.arange(2048), torch.nn.functional.scaled_dot_product_attention
    kept = (i[:, None] >= i) & (i[:, None] - i < 256)
    arrays = q, k, v = [torch.randn(1, 8, 2048, 64, requires_grad=True) for _ in range(3)]
    weights, stays = torch.randn(1, 8, 2048, 64), nn.Mask(kept)
    bias = torch.zeros(kept.shape).masked_fill(~kept, -torch.inf)
    outputs: dict[str, Callable[[], Any]] = {
        "ours, planned once": lambda: nn.attention(q, k, v, stays),
        "ours, planned in each call": lambda: nn.attention(q, k, v, nn.Mask.ranges(i - 255, i + 1)),
        "SDPA with the mask": lambda: sdpa(*arrays, bias),
        "SDPA, only causal": lambda: sdpa(*arrays, is_causal=True),
    }

    def both_passes(output: Callable[[], Any]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(output(), arrays, weights)

    times = _medians({name: both_passes(output) for name, output in outputs.items()}, 15)
    print(f"{torch.get_num_threads()} threads\n")
    table(["", *times], [["ms", *(f"{1e3 * seconds:.1f}" for seconds in times.values())]])
    ours, theirs = list(times.values())[:2], list(times.values())[2:]
    return {"at least 2x SDPA": min(theirs) >= 2 * max(ours)}


def step() -> dict[str, bool]:
    """Forward, backward and AdamW on 32,768 tokens, which are packed documents."""
    nn.register_transformers()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_LLAMA, max_position_embeddings=2**15)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (1, 2**15))
    ids = (torch.rand(2**15) < 1 / 2048).cumsum(0)
    positions = (torch.arange(2**15) - torch.searchsorted(ids, ids))[None].cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)  # All see the same weights.
    peaks, losses = {}, {}

    def with_(implementation: str) -> Callable[[], None]:
        def call() -> None:
            model.set_attn_implementation(implementation)
            torch.cuda.reset_peak_memory_stats()
            loss = model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[implementation] = loss.item()  # This waits for the GPU.
            peaks[implementation] = torch.cuda.max_memory_allocated() / 2**30

        return call

    times = _medians({name: with_(name) for name in ("kernelsweep", "flex_attention", "sdpa")}, 5)
    print(f"{int(ids[-1]) + 1} documents, of up to {int(ids.bincount().max())} tokens\n")
    table(
        ["attn_implementation", "step, ms", "peak memory, GiB", "loss"],
        ([n, f"{1e3 * s:.0f}", f"{peaks[n]:.1f}", f"{losses[n]:.4f}"] for n, s in times.items()),
    )
    return {
        "no slower than either": times["kernelsweep"] == min(times.values()),
        "the losses agree": max(losses.values()) - min(losses.values()) < 1e-2,
    }


if __name__ == "__main__":
    run_suite(__doc__, {suite.__name__: suite for suite in (models, window, step)})
