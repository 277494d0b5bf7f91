"""Fine-tunes a language model under a mask of your own. docs/training.md explains it.

python examples/fine_tune.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator import nn

TEXTS = [
    "A sparse kernel skips the blocks that its mask drops, and so it has less to do.",
    "A sweep times each kernel beside a dense library, and checks every result in float64.",
]


def window_and_first_tokens(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx < 8) | (kv_idx < 2)


nn.register_transformers(window_and_first_tokens)

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
model = AutoModelForCausalLM.from_pretrained(
    name, attn_implementation="kernelsweep", dtype=torch.float32
)
model.to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
for step in range(5):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
