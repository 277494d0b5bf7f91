"""Block-sparse attention with an online softmax. A program is one job of one head.

`jobs` has each job's layout, its start in `keys`, its steps that need no mask, all of its steps,
and its first entry in `bits`. `keys` lists blocks of BLOCK keys, and `queries` single rows or -1.
Bit x of bits[entry, word, y // GRAIN] says whether query y keeps key 32 * word + x of a step.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)  # Of float32.
# A row's maximum is a rounded product, and a fused multiply-add subtracts it from an exact one.
# Past this score, the difference could take the weights out of range. Such scores are left
# unscaled: float32 has them in steps of 8 or more, so only their order has a meaning.
HUGE = tl.constexpr(2.0**26)


@triton.jit
def gather_keys(
    keys: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    lane = tl.arange(0, STEP)
    if BLOCK % STEP == 0:
        key = tl.load(keys + step // (BLOCK // STEP)) * BLOCK + step % (BLOCK // STEP) * STEP + lane
    elif STEP % BLOCK == 0 and STEP // BLOCK <= 8:  # Loads of scalars take fewer instructions.
        block = tl.zeros((STEP,), tl.int32)
        for place in tl.static_range(STEP // BLOCK):
            found = tl.load(keys + step * (STEP // BLOCK) + place)
            block = tl.where(lane // BLOCK == place, found, block)
        key = block * BLOCK + lane % BLOCK
    else:
        key = tl.load(keys + (step * STEP + lane) // BLOCK) * BLOCK + (step * STEP + lane) % BLOCK
    return key


@triton.jit
def scale_for(score: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """SCALE, or 1 past HUGE. A comparison would take predicates, which the loop is short of."""
    return tl.maximum(tl.clamp(tl.abs(score) - HUGE, 0.0, 1.0), SCALE)


@triton.jit
def attention(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    O: tl.tensor,
    jobs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    bits: tl.tensor,
    JOBS: tl.constexpr,
    LAYOUTS: tl.constexpr,
    GROUP: tl.constexpr,  # Query heads that share their keys and values.
    Q_LEN: tl.constexpr,
    KV_LEN: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    GRAIN: tl.constexpr,
    MASKED: tl.constexpr,  # Whether any step needs a mask.
) -> None:
    WORDS: tl.constexpr = (STEP + 31) // 32
    # For exp2. SCALE stays under 1, so that no finite score overflows, and REST is applied last.
    REST: tl.constexpr = 2.0 if DIM <= 2 else 1.0
    SCALE: tl.constexpr = 1.4426950408889634 * DIM**-0.5 / REST
    job = tl.program_id(0) % JOBS
    head = (tl.program_id(0) // JOBS * LAYOUTS + tl.load(jobs + job * 5)).to(tl.int64)
    keys += tl.load(jobs + job * 5 + 1)
    whole, steps = tl.load(jobs + job * 5 + 2), tl.load(jobs + job * 5 + 3)
    y, x, d = tl.arange(0, ROWS), tl.arange(0, STEP), tl.arange(0, PADDED_DIM)
    bits += (tl.load(jobs + job * 5 + 4) - whole).to(tl.int64) * (WORDS * ROWS // GRAIN)
    K += head // GROUP * KV_LEN * DIM
    V += head // GROUP * KV_LEN * DIM

    query = tl.load(queries + job * ROWS + y)
    own = (head * Q_LEN + query)[:, None] * DIM + d[None, :]
    inside = (query >= 0)[:, None] & (d < DIM)[None, :]
    q = tl.load(Q + own, mask=inside, other=0.0)

    # A finite start keeps NaN away from a row whose first steps are all masked.
    top = tl.full((ROWS,), LOWEST, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    # Looked up a step ahead, the keys leave all of the pipeline's stages to K and V.
    coming = gather_keys(keys, 0, BLOCK, STEP)
    for step in range(steps):
        key = coming
        coming = gather_keys(keys, tl.minimum(step + 1, steps - 1), BLOCK, STEP)
        if KV_LEN % BLOCK:
            key = tl.minimum(key, KV_LEN - 1)
        if KV_LEN * DIM >= 2**31:
            key = key.to(tl.int64)
        at = key[:, None] * DIM + d[None, :]
        k = tl.load(K + at, mask=(d < DIM)[None, :], other=0.0)
        v = tl.load(V + at, mask=(d < DIM)[None, :], other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            if step >= whole:
                words = tl.zeros((ROWS, STEP), tl.int32)
                for word in tl.static_range(WORDS):
                    found = tl.load(bits + (step * WORDS + word) * (ROWS // GRAIN) + y // GRAIN)
                    words = tl.where((x // 32 == word)[None, :], found[:, None], words)
                scores = tl.where((words & (1 << x % 32)[None, :]) != 0, scores, float("-inf"))
        largest = tl.max(scores, 1)
        higher = tl.maximum(top, largest * scale_for(largest, SCALE))
        scale = scale_for(higher, SCALE)
        weights = tl.exp2((scores * scale[:, None] - higher[:, None]) * REST)
        shrink = tl.exp2((top - higher) * REST)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
        top = higher
    out *= (1 / tl.where(total > 0, total, 1.0))[:, None]
    tl.store(O + own, out.to(O.dtype.element_ty), mask=inside)
