"""Chooses attention's kernel and its jobs, by the time that they are estimated to take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from orchestrator.planning.attention.by_blocks import ByBlocks
from orchestrator.planning.attention.by_tokens import ByTokens
from orchestrator.planning.attention.costs import Costs, Load, cut
from orchestrator.planning.attention.plan import AttentionPlan
from orchestrator.planning.attention.tables import JobShape, run_for
from orchestrator.planning.tiles import MOST_TABLE_ENTRIES

_FULL_ENOUGH = 0.7  # Where blocks fill the jobs so well, no order of the tokens is looked for.
_MARGIN = 1.05  # Jobs by tokens must seem so much faster, since the estimates are rough.


class Kernel(Protocol):
    """What the planner must know of one."""

    @property
    def shape(self) -> JobShape: ...

    @property
    def costs(self) -> Costs: ...

    @property
    def by_query(self) -> bool: ...


class _Option(NamedTuple):
    """Of equally fast ones, the first kernel's sorts first, and then that of blocks."""

    time: float
    kernel: int
    source: Literal["blocks", "tokens", "two parts"]


@dataclass(frozen=True)
class Chooser:
    """For one mask, which a call has for so many `matrices`."""

    kernels: Sequence[Kernel]  # Some have the run that suits the mask's block.
    blocks: ByBlocks
    tokens: ByTokens | None  # If it may reorder them.
    matrices: int
    visits: int  # A job goes through its steps so often.
    call_splits: bool  # Each call cuts the jobs itself, and can merge nothing else.

    def choose(self) -> tuple[int, AttentionPlan]:
        """With the number of its kernel."""
        mask, planner = self.blocks.mask, self.blocks.planner
        steps = {
            number: self.blocks.steps(kernel.shape)
            for number, kernel in enumerate(self.kernels)
            if kernel.shape.run == run_for(mask.block[1])
        }
        best = min(_Option(self._time(self.kernels[n], steps[n]), n, "blocks") for n in steps)
        is_forced = planner.reorder == "always"
        packs = any(self.blocks.pack(kernel.shape) > 1 for kernel in self.kernels)
        tokens = None if packs else self.tokens
        if tokens and (is_forced or self._may_gain(tokens, best, steps[best.kernel])):
            by_tokens = self._by_tokens(tokens, range(mask.layouts))
            best = by_tokens if is_forced else min(best, by_tokens)
        kernel, is_split, parts = self.kernels[best.kernel], best.source == "two parts", []
        if self.tokens and best.source != "blocks":
            tables = self.tokens.tables(kernel.shape, is_split)
            parts = self.tokens.parts(0)[is_split]
        else:
            tables = self.blocks.tables(kernel.shape, kernel.by_query)
        if not self.call_splits:
            load = self._load(kernel, tables.steps, self._slots(is_split, range(mask.layouts)))
            tables = cut(tables, self._pieces(kernel, load))
        return best.kernel, AttentionPlan(tables, self.blocks, parts)

    def _may_gain(self, tokens: ByTokens, best: _Option, steps: np.ndarray) -> bool:
        """Of several layouts, the one in the middle is searched first, and may end the search."""
        mask, shape = self.blocks.mask, self.kernels[best.kernel].shape
        computed = steps.sum() * shape.rows * shape.step
        middle = mask.layouts // 2
        if not 0 < mask.kept < _FULL_ENOUGH * computed or tokens.is_in_order(middle):
            return False
        return self._by_tokens(tokens, [middle] * mask.layouts).time < best.time

    def _by_tokens(self, tokens: ByTokens, layouts: Sequence[int]) -> _Option:
        may_split = not self.call_splits and self._slots(True, layouts)
        splits = [False, True] if may_split else [False]
        options = []
        for is_split in splits[-1:] if self.blocks.planner.split == "always" else splits:
            for number, kernel in enumerate(self.kernels):
                steps = np.concatenate([tokens.steps(kernel.shape, is_split, at) for at in layouts])
                time = self._time(kernel, steps, self._slots(is_split, layouts)) * _MARGIN
                if steps.sum() * kernel.shape.rows * kernel.shape.words > MOST_TABLE_ENTRIES:
                    time = math.inf  # Its bits might not fit.
                options.append(_Option(time, number, "two parts" if is_split else "tokens"))
        return min(options)

    def _slots(self, is_split: bool, layouts: Sequence[int]) -> int:
        return sum(self.tokens.slots(at) for at in layouts) if self.tokens and is_split else 0

    def _load(self, kernel: Kernel, steps: np.ndarray, slots: int) -> Load:
        layouts = self.blocks.mask.layouts // self.blocks.members
        repeats = self.matrices // layouts // self.blocks.pack(kernel.shape)
        return Load(steps * self.visits, repeats, kernel.shape.rows, slots)

    def _pieces(self, kernel: Kernel, load: Load) -> np.ndarray:
        """Into how many each job is cut."""
        if self.blocks.planner.split == "never" and not self.call_splits:
            return np.ones(len(load.steps), dtype=int)
        pieces, is_forced = load.best_pieces(kernel.costs), self.blocks.planner.split == "always"
        is_long = load.steps >= max(2, load.steps.mean())
        return np.where(is_forced & is_long, pieces.clip(min=2), pieces)

    def _time(self, kernel: Kernel, steps: np.ndarray, slots: int = 0) -> float:
        load = self._load(kernel, steps, slots)
        return load.time(kernel.costs, self._pieces(kernel, load)) if len(steps) else 0.0
