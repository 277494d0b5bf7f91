"""Attention in float64, which shares no code with the product."""

import torch

LIMITS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
# A CPU has one kernel. A GPU has TVM's for 16 bits on Hopper, and Triton's for float32.
DTYPES = {"cpu": [torch.float32], "cuda": [torch.float16, torch.float32]}


def arrays(place, q_len, kv_len, batch=2, heads=4, kv_heads=2, dtype=torch.float32, head_dim=32):
    torch.manual_seed(q_len + kv_len)
    shapes = (heads, q_len), (kv_heads, kv_len), (kv_heads, kv_len)
    return [torch.randn(batch, *shape, head_dim, device=place).to(dtype) for shape in shapes]


def defined(q, k, v, kept, scale=None, softcap=None, alibi=None, bias=None, sinks=None, first=None):
    """The output and the log-sum-exp. `first` is the position of the first query."""
    q, k, v = (x.double().cpu() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, (m, n) = (
        q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale),
        (q.shape[2], k.shape[2]),
    )
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi is not None:
        distance = torch.arange(m)[:, None] + (n - m if first is None else first) - torch.arange(n)
        scores = scores - alibi.double().cpu()[..., None, None] * distance.abs()
    scores = scores if bias is None else scores + bias.double().cpu()
    scores = scores.masked_fill(~kept.cpu(), -torch.inf)
    # A last column of -1e300 keeps NaN from the gradient of a row without keys.
    sink = torch.tensor([-1e300], dtype=torch.float64) if sinks is None else sinks.double().cpu()
    logits = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    lse = logits.logsumexp(-1)
    return logits.softmax(-1)[..., :-1] @ v, lse.masked_fill(lse < -1e299, -torch.inf)


def expected(q, k, v, kept, scale=None):
    return defined(q, k, v, kept, scale)[0]


def assert_near(found, wanted, dtype):
    """By the norm, as a sweep's check judges. Infinities must be equal."""
    found, wanted = found.detach().double().cpu(), wanted.detach().double().cpu()
    error = torch.where(found == wanted, 0, found - wanted).norm()
    assert found.shape == wanted.shape
    assert error <= LIMITS[dtype] / 2 * (wanted.nan_to_num(0, 0, 0).norm() + 1)


def assert_trains(attend, qkv, kept, **options):
    """`attend` gives the output, or that and the log-sum-exp. All their gradients are right."""
    leaves = [x.detach().requires_grad_() for x in qkv]
    found = attend(*leaves)
    found = found if isinstance(found, tuple) else (found,)
    wanted = defined(*leaves, kept, **options)[: len(found)]
    weights = [torch.randn_like(x) for x in found]
    leaves += [options["sinks"]] if "sinks" in options else []
    exact = torch.autograd.grad(wanted, leaves, [x.double().cpu() for x in weights])
    pairs = zip(
        (*found, *torch.autograd.grad(found, leaves, weights)), (*wanted, *exact), strict=True
    )
    for own, right in pairs:
        assert_near(own, right, qkv[0].dtype)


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
