"""The cases of sparse.py, as config keys."""

from dataclasses import dataclass
from typing import Any

SPARSITIES = 0.5, 0.75, 0.9
_HEADS = {"heads": 32, "seq_len": 4096}
_CUBE = {"heads": 1, "seq_len": 4096, "head_dim": 4096}


@dataclass(frozen=True, eq=False)
class Case:
    """One row of a table of kernels."""

    op: str
    block: int
    name: str
    keys: dict[str, Any]

    @property
    def grid(self) -> dict[str, Any]:
        return {"op": self.op, "block": self.block} | self.keys


def _pattern(op: str, block: int, name: str, keys: dict[str, Any]) -> Case:
    """The window reaches 256 tokens. Attention's random mask has the diagonal too."""
    mask: dict[str, Any] = {"mask": name}
    if name == "window":
        mask["mask.local"] = 256 // block + 1
    if (op, name) == ("attention", "random"):
        mask = {"mask": "union", "mask.a.local": 1}
    return Case(op, block, name, mask | keys)


def _random(op: str, block: int, sparsity: float, keys: dict[str, Any]) -> Case:
    return Case(op, block, f"{sparsity:.0%}", {"mask": "random", "mask.sparsity": sparsity} | keys)


def on_patterns(op: str, blocks: tuple[int, ...]) -> list[Case]:
    masks = "stride", "fixed", "window", "random"
    return [_pattern(op, block, mask, _HEADS) for block in blocks for mask in masks]


def spmm() -> list[Case]:
    return [_random("spmm", b, s, _CUBE) for b in (16, 32, 64, 128) for s in SPARSITIES]


def around_break_even() -> list[Case]:
    """These fill in SpMM's curves."""
    more = {16: (0.55, 0.6), 32: (0.15, 0.25, 0.35), 64: (0.05, 0.1, 0.15, 0.2)}
    return [_random("spmm", block, sparsity, _CUBE) for block in more for sparsity in more[block]]


def cpu() -> list[Case]:
    """Each case comes at each length, one after the other."""

    def at(tokens: int) -> list[Case]:
        heads, cube = {"seq_len": tokens}, {"heads": 1, "seq_len": tokens, "head_dim": tokens}
        return [
            *(_pattern("sddmm", 16, mask, heads) for mask in ("stride", "fixed", "window")),
            *(_random("spmm", block, s, cube) for block in (16, 64) for s in SPARSITIES),
            _random("attention", 16, 0.75, heads),
        ]

    return [case for same in zip(*map(at, (512, 1024, 2048)), strict=True) for case in same]
