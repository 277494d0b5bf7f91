"""The benchmarks' rules that no built-in pattern gives."""

import functools
from typing import Any

import numpy as np


def strided(head: Any, i: Any, j: Any) -> Any:
    """The Sparse Transformer's: the last 128 tokens, and every 128th before them."""
    back = i - j
    return (back >= 0) & ((back < 128) | (back % 128 == 0))


def longformer(head: Any, i: Any, j: Any) -> Any:
    return (j < 2) | (i < 2) | (abs(j - i) < 257)


def dilated(i: Any, j: Any) -> Any:
    return (abs(i - j) <= 1024) & ((i - j) % 4 == 0)


def dilated_shuffled(head: Any, i: Any, j: Any) -> Any:
    tokens = np.random.default_rng(0).permutation(8192)
    return dilated(tokens[i], tokens[j])


def dilated_by_hand(head: Any, i: Any, j: Any) -> Any:
    """With the tokens sorted by their residues."""
    return dilated(*(x % 2048 * 4 + x // 2048 for x in (i, j)))


def natten2d_by_hand(head: Any, i: Any, j: Any) -> Any:
    return _in_tiles(i, j, (128, 128), (13, 13), tile=8)


def video3d_by_hand(head: Any, i: Any, j: Any) -> Any:
    return _in_tiles(i, j, (16, 32, 32), (7, 11, 11), tile=4)


def _in_tiles(i: Any, j: Any, grid: tuple[int, ...], window: tuple[int, ...], tile: int) -> Any:
    """A neighbourhood whose tokens are numbered in squares or cubes."""
    axes, shape = len(grid), [side // tile for side in grid] + [tile] * len(grid)
    own, other = (np.unravel_index(x, shape) for x in (i, j))
    kept = np.True_
    for axis, (side, width) in enumerate(zip(grid, window, strict=True)):
        query, key = (x[axis] * tile + x[axes + axis] for x in (own, other))
        kept = kept & (abs(query.clip(width // 2, side - 1 - width // 2) - key) <= width // 2)
    return kept


def axial(head: Any, i: Any, j: Any) -> Any:
    """Each of 96 x 96 pixels sees its row and its column."""
    return (i // 96 == j // 96) | (i % 96 == j % 96)


def dilated2d(head: Any, i: Any, j: Any) -> Any:
    """Each of 112 x 112 pixels sees 11 x 11 others, which lie three apart."""
    down, across = i // 112 - j // 112, i % 112 - j % 112
    return (abs(down) <= 15) & (abs(across) <= 15) & (down % 3 == 0) & (across % 3 == 0)


def block_diffusion(head: Any, i: Any, j: Any) -> Any:
    """5120 noised tokens and then the clean ones, in blocks of 32."""
    own, other = i % 5120 // 32, j % 5120 // 32
    is_same_half = (i < 5120) == (j < 5120)
    return (is_same_half & (own == other)) | ((j >= 5120) & (other < own))


def hunyuan(head: Any, i: Any, j: Any) -> Any:
    """A video of 30 x 48 x 80 tokens, of which each sees 19 x 25 x 25."""

    def along(stride: int, side: int, reach: int) -> Any:
        own, last = i // stride % side, side - 1 - reach
        centre = (abs(own - reach) - abs(own - last) + side - 1) // 2  # Clipped to those two.
        return abs(centre - j // stride % side) <= reach

    return along(48 * 80, 30, 9) & along(80, 48, 12) & along(1, 80, 12)


def hunyuan_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return hunyuan(h, q_idx, kv_idx)


def band_by_head(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return abs(kv_idx - q_idx) < (h + 1) * 256


def sliding(head: Any, i: Any, j: Any) -> Any:
    return (i >= j) & (i - j < 1024)


def topk(head: Any, i: Any, j: Any) -> Any:
    """By block: each of 16 heads' 637 block rows keeps 64 blocks of its own, as a router gives."""
    return ranks()[head, i, j] < 64


@functools.cache
def ranks() -> Any:
    return np.random.default_rng(0).random((16, 637, 637)).argsort(-1)
