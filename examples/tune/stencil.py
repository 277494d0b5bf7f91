"""Tunes a CUDA stencil. It needs a GPU: python examples/tune/stencil.py"""

from pathlib import Path

import torch

import orchestrator

n, side = 4096, 9


def make_args():
    """It is called again for the check after timing."""
    shapes = {"grid": n + side - 1, "weights": side, "out": n}
    return {name: torch.randn(size, size).cuda() for name, size in shapes.items()} | {"n": n}


def reference(grid, weights):
    return torch.conv2d(grid[None, None], weights[None, None])


def patch_bytes(BLOCK_X, BLOCK_Y, TILE_X, TILE_Y):
    return 4 * (BLOCK_X * TILE_X + side - 1) * (BLOCK_Y * TILE_Y + side - 1)


tuning = orchestrator.tune(
    Path(__file__).with_name("stencil.cu"),
    args=make_args,
    outputs=["out"],
    space={
        "BLOCK_X": [32, 64, 128],
        "BLOCK_Y": [1, 2, 4, 8, 16],
        "TILE_X": [1, 2, 4],
        "TILE_Y": [1, 2, 4, 8, 16],
    },
    allows=lambda BLOCK_X, BLOCK_Y: BLOCK_X * BLOCK_Y <= 1024,
    grid=lambda n, BLOCK_X, BLOCK_Y, TILE_X, TILE_Y: (
        -(-n // (BLOCK_X * TILE_X)),
        -(-n // (BLOCK_Y * TILE_Y)),
    ),
    block=lambda BLOCK_X, BLOCK_Y: (BLOCK_X, BLOCK_Y),
    shared_memory=patch_bytes,
    reference=reference,
    baseline=reference,
    trials=40,
)
print(tuning.trials.sort_values("time_us").head())
print(tuning)
