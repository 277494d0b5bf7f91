"""Attention in float64, which shares no code with the product."""

import torch

LIMITS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
# A CPU has one kernel. A GPU has TVM's for 16 bits on Hopper, and Triton's for float32.
DTYPES = {"cpu": [torch.float32], "cuda": [torch.float16, torch.float32]}


def arrays(place, q_len, kv_len, batch=2, heads=4, kv_heads=2, dtype=torch.float32, head_dim=32):
    torch.manual_seed(q_len + kv_len)
    shapes = (heads, q_len), (kv_heads, kv_len), (kv_heads, kv_len)
    return [torch.randn(batch, *shape, head_dim, device=place).to(dtype) for shape in shapes]


def expected(q, k, v, kept, scale=None):
    q, k, v = (x.double().cpu() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return scores.masked_fill(~kept.cpu(), -torch.inf).softmax(-1).nan_to_num() @ v


def assert_right(out, q, k, v, kept, scale=None, slack=1):
    assert (out.dtype, out.device, out.shape) == (q.dtype, q.device, q.shape)
    limit = LIMITS[q.dtype] * slack
    torch.testing.assert_close(
        out.double().cpu(), expected(q, k, v, kept, scale), rtol=0, atol=limit
    )


def of_documents(ids, q_len, causal=True):
    ids, j = ids.reshape(-1, ids.shape[-1]).cpu(), torch.arange(ids.shape[-1])
    kept = ids[:, None, -q_len:, None] == ids[:, None, None, :]
    return kept & (j <= j[-q_len:, None]) if causal else kept


def of_ranges(starts, ends, kv_len):
    j = torch.arange(kv_len)
    return ((starts.cpu()[..., None] <= j) & (j < ends.cpu()[..., None])).any(-2)


def of_blocks(indices, block, q_len, kv_len):
    listed = (indices.cpu()[..., None] == torch.arange(kv_len) // block[1]).any(-2)
    return listed[..., torch.arange(q_len) // block[0], :]
