"""Masks that are made of other masks."""

from abc import abstractmethod
from typing import Self

import numpy as np
from pydantic import ConfigDict, Field, SerializeAsAny, model_validator

from orchestrator.masks.algebra import by_head, combined
from orchestrator.masks.base import MaskSource, RowSource
from orchestrator.masks.mask import ONE_MATRIX, Mask, Pair, Stack, grid_shape


class _Compound(RowSource):
    """Every key is a part, and they count in the order of their names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, SerializeAsAny[MaskSource]] = Field(init=False)

    @model_validator(mode="after")
    def _has_parts(self) -> Self:
        if not self.__pydantic_extra__:
            raise ValueError("it has no parts")
        return self

    @abstractmethod
    def _combined(self, masks: list[Mask], stack: Stack) -> Mask: ...

    def from_row(self, first: int, shape: Pair, block: Pair, stack: Stack = ONE_MATRIX) -> Mask:
        masks = [part.from_row(first, shape, block, stack) for part in self._parts()]
        return self._combined(masks, stack)

    def leaves(self) -> list[MaskSource]:
        return [leaf for part in self._parts() for leaf in part.leaves()]

    def _parts(self) -> list[MaskSource]:
        return [part for _, part in sorted(self.__pydantic_extra__.items())]

    def _joined(self, block: Pair, operator: str) -> str | None:
        parts = [formula for part in self._parts() if (formula := part.formula(block))]
        return f"({operator.join(parts)})" if len(parts) == len(self._parts()) else None


class Union(_Compound):
    """Keeps what any part keeps."""

    def _combined(self, masks: list[Mask], stack: Stack) -> Mask:
        return combined(masks, np.logical_or)

    def formula(self, block: Pair) -> str | None:
        return self._joined(block, " | ")


class Intersection(_Compound):
    """Keeps what all parts keep."""

    def _combined(self, masks: list[Mask], stack: Stack) -> Mask:
        return combined(masks, np.logical_and)

    def formula(self, block: Pair) -> str | None:
        return self._joined(block, " & ")


class PerHead(_Compound):
    """The heads take the parts in turn."""

    def _combined(self, masks: list[Mask], stack: Stack) -> Mask:
        grid_shape(masks[0].shape, masks[0].block, stack.heads, stack.most_blocks)
        return by_head(masks, stack.heads)
