"""The layouts of a DeepSpeed config's `sparse_attention` section.

Names and defaults are those of DeepSpeed's JSON config, which differ in places from its classes'.
"""

import re
from typing import Any, Literal, Self

import hjson
import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from orchestrator.masks.base import Indices, MaskSource, Reach, Seed
from orchestrator.masks.build import from_layout
from orchestrator.masks.mask import MOST_BLOCKS, ONE_MATRIX, Grid, Mask, Pair, Stack, grid_shape
from orchestrator.masks.patterns import some_of_each_row
from orchestrator.masks.readers.content import about, decode, read
from orchestrator.util.caches import per_sweep
from orchestrator.util.component import Settings, of_validation
from orchestrator.util.errors import UsageError


class DeepSpeed(MaskSource):
    """`mask=deepspeed`."""

    path: str
    seed: Seed

    def mask(self, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        section = _section(self.path)
        unit = section.block, section.block
        heads = stack.heads if section.different_layout_per_head else 1
        _, *sides = grid_shape(shape, unit, heads, stack.most_blocks)
        # The layout is square, and then cut to size.
        grid_shape((max(shape), max(shape)), unit, most=stack.most_blocks)
        i = np.arange(max(sides), dtype=np.int32)
        layouts = [section.layout(h, i[:, None], i[None, :], self.seed) for h in range(heads)]
        return from_layout(shape, block, np.stack(layouts), unit)


class _Section(Settings):
    mode: Literal["dense", "fixed", "variable", "bigbird", "bslongformer", "local"] = "fixed"
    num_heads: PositiveInt | None = None  # DeepSpeed's classes take it. The op's heads count.
    block: int = Field(16, gt=0, le=2**30)
    different_layout_per_head: bool = False
    attention: Literal["unidirectional", "bidirectional"] | None = None
    horizontal_global_attention: bool = False
    num_local_blocks: Reach = Field(4, gt=0)
    num_global_blocks: Reach = 1
    num_different_global_patterns: Reach = Field(1, gt=0)
    num_random_blocks: Reach = 0
    num_sliding_window_blocks: Reach = 3
    local_window_blocks: list[PositiveInt] = Field([4], min_length=1)
    global_block_indices: list[NonNegativeInt] = Field([0])
    global_block_end_indices: list[NonNegativeInt] | None = None

    @property
    def _one_way(self) -> bool:
        return self.attention == "unidirectional" or (self.mode == "local" and not self.attention)

    @model_validator(mode="after")
    def _as_deepspeed_demands(self) -> Self:
        has_global_rows = self.mode in ("fixed", "variable") and self.horizontal_global_attention
        if has_global_rows and self._one_way:
            raise ValueError("horizontal_global_attention needs bidirectional attention")
        if self.mode == "fixed":
            if not self.num_global_blocks or self.num_local_blocks % self.num_global_blocks:
                raise ValueError("num_global_blocks should divide num_local_blocks")
            patterns = self.num_different_global_patterns
            if patterns > 1 and not self.different_layout_per_head:
                raise ValueError("num_different_global_patterns needs different_layout_per_head")
            if patterns * self.num_global_blocks > self.num_local_blocks:
                raise ValueError("num_different_global_patterns is more than a window can hold")
        if self.mode in ("variable", "bslongformer"):
            starts, ends = self.global_block_indices, self.global_block_end_indices
            if ends is not None and (
                len(starts) != len(ends) or any(map(int.__ge__, starts, ends))
            ):
                raise ValueError("each global block index needs one end index, which is larger")
        return self

    def layout(self, head: int, i: Indices, j: Indices, seed: int) -> Grid:
        visible = (j <= i) | (not self._one_way)
        band = abs(i - j) <= self.num_sliding_window_blocks // 2
        kept: Grid
        match self.mode:
            case "dense":
                kept = np.ones_like(visible)
            case "local":
                kept = band & visible
            case "bigbird":
                kept = (band | (np.minimum(i, j) < self.num_global_blocks)) & visible
                kept |= some_of_each_row(visible, self.num_random_blocks, seed, head)
            case "bslongformer":
                kept = band.copy()
                for start, end in self._listed_globals():
                    kept[start:end] = kept[:, start:end] = True
                kept &= visible
            case "fixed":
                kept = (i // self.num_local_blocks == j // self.num_local_blocks) & visible
                self._add_globals(kept, self._fixed_globals(head, i.size))
            case "variable":
                windows = self._windows(i.size)
                kept = (windows[i] == windows[j]) & visible
                self._add_globals(kept, self._listed_globals())
                # DeepSpeed draws these from the whole row, whatever the direction.
                kept |= some_of_each_row(np.ones_like(kept), self.num_random_blocks, seed, head)
        return kept

    def _add_globals(self, kept: Grid, spans: list[Pair]) -> None:
        for start, end in spans:
            kept[start if self._one_way else 0 :, start:end] = True
            kept[start:end] |= self.horizontal_global_attention

    def _listed_globals(self) -> list[Pair]:
        starts = self.global_block_indices
        ends = self.global_block_end_indices or [start + 1 for start in starts]
        return list(zip(starts, ends, strict=True))

    def _fixed_globals(self, head: int, side: int) -> list[Pair]:
        """Head 0 has the last blocks of each window, head 1 those before them, and so on."""
        window, width = self.num_local_blocks, self.num_global_blocks
        offset = window - (head % self.num_different_global_patterns + 1) * width
        starts = [max(0, min(start + offset, side - width)) for start in range(0, side, window)]
        return [(start, start + width) for start in starts]

    def _windows(self, side: int) -> Indices:
        """Each block's window. The last size in the list repeats."""
        sizes = [min(size, MOST_BLOCKS) for size in self.local_window_blocks]
        ends = np.cumsum(sizes + sizes[-1:] * (side // sizes[-1]))
        return np.searchsorted(ends, np.arange(side), side="right").astype(np.int32)


@per_sweep  # A sweep keeps what it read first.
def _section(path: str) -> _Section:
    with about(path):
        try:
            return _Section.model_validate(read_section(path), strict=False)
        except ValidationError as error:
            raise UsageError(of_validation(error, "sparse_attention.")) from error


MOST_BYTES = 2**22

_CLASS_KEY = "sparse_config_cls"
# What each class stands for, with those of its defaults that differ from the JSON config's.
_CLASSES: dict[str, dict[str, Any]] = {
    "DenseSparsityConfig": {"mode": "dense"},
    "FixedSparsityConfig": {"mode": "fixed"},
    "VariableSparsityConfig": {"mode": "variable"},
    "BigBirdSparsityConfig": {"mode": "bigbird", "num_random_blocks": 1},
    "BSLongformerSparsityConfig": {"mode": "bslongformer"},
    "LocalSlidingWindowSparsityConfig": {"mode": "local"},
}
# The default mode has no use for these, so a section that has one was written for another.
_NOT_OF_FIXED = (
    "num_heads",
    "num_random_blocks",
    "num_sliding_window_blocks",
    "local_window_blocks",
    "global_block_indices",
    "global_block_end_indices",
)
_MODES = ", ".join(defaults["mode"] for defaults in _CLASSES.values())


def read_section(path: str) -> dict[str, Any]:
    """A class that the config names is replaced by its mode and defaults."""
    try:
        config = hjson.loads(decode(read(path, MOST_BYTES)), object_pairs_hook=_without_repeats)
    # The parser runs off the end of an open comment, and overflows on 1e999.
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UsageError(f"it is not JSON or Hjson, or is cut short: {error}") from error
    if isinstance(config, dict) and "sparse_attention" not in config and "mode" in config:
        config = {"sparse_attention": config}
    if not isinstance(config, dict) or not isinstance(config.get("sparse_attention"), dict):
        raise UsageError("it has no sparse_attention section")
    whole = config["sparse_attention"]
    section = {key: value for key, value in whole.items() if not _class_in(key, value)}
    names = {_class_in(*item) for item in (*config.items(), *whole.items())}
    classes = sorted(name for name in names if name)
    known = [name for name in classes if name in _CLASSES]
    if len(known) > 1:
        raise UsageError(f"it names both {' and '.join(known)}")
    if known:
        defaults = _CLASSES[known[0]]
        if section.get("mode", defaults["mode"]) != defaults["mode"]:
            raise UsageError(f"it names the class {known[0]}, but the mode {section['mode']}")
        return defaults | section
    hints = [*classes, *(key for key in _NOT_OF_FIXED if key in section)]
    if hints and "mode" not in section:
        raise UsageError(
            f"it has {hints[0]} and no mode, so it may not mean DeepSpeed's default, fixed: "
            f"set sparse_attention.mode to one of {_MODES}"
        )
    return section


def _class_in(key: str, value: object) -> str | None:
    """The name of the sparsity class that an entry gives, without its module."""
    if isinstance(value, str) and (key == _CLASS_KEY or value.endswith("SparsityConfig")):
        return re.split(r"[.:]", value)[-1]
    return None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"it has the key {key} twice")
        found[key] = value
    return found
