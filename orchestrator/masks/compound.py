"""Masks that are made of other masks."""

from abc import abstractmethod
from typing import Self

import numpy as np
from pydantic import ConfigDict, Field, SerializeAsAny, model_validator

from orchestrator.masks.base import Extent, MaskSource
from orchestrator.masks.build import by_head, combined
from orchestrator.masks.mask import Mask, Pair
from orchestrator.util.errors import UsageError


class _Compound(MaskSource):
    """Every key is a part, and they count in the order of their names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, SerializeAsAny[MaskSource]] = Field(init=False)

    @model_validator(mode="after")
    def _has_parts(self) -> Self:
        if not self.__pydantic_extra__:
            raise ValueError("it has no parts")
        return self

    @abstractmethod
    def _combined(self, masks: list[Mask], heads: int) -> Mask: ...

    def mask(self, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        return self.from_row(0, shape, block, heads)

    def from_row(self, first: int, shape: Pair, block: Pair, heads: int = 1) -> Mask:
        masks = [part.from_row(first, shape, block, heads) for part in self._parts()]
        return self._combined(masks, heads)

    def leaves(self) -> list[MaskSource]:
        return [leaf for part in self._parts() for leaf in part.leaves()]

    def extent(self, block: Pair) -> Extent | None:
        found = [extent for part in self._parts() if (extent := part.extent(block))]
        heads = {extent.heads for extent in found} - {None}
        if len({extent[1:] for extent in found}) > 1 or len(heads) > 1:
            sizes = " and ".join(" x ".join(str(n) for n in extent if n) for extent in found)
            raise UsageError(f"the parts of the mask differ in size: {sizes}")
        return found[0]._replace(heads=next(iter(heads), None)) if found else None

    def _parts(self) -> list[MaskSource]:
        return [part for _, part in sorted(self.__pydantic_extra__.items())]

    def _joined(self, block: Pair, operator: str) -> str | None:
        parts = [formula for part in self._parts() if (formula := part.formula(block))]
        return f"({operator.join(parts)})" if len(parts) == len(self._parts()) else None


class Union(_Compound):
    """Keeps what any part keeps."""

    def _combined(self, masks: list[Mask], heads: int) -> Mask:
        return combined(masks, np.logical_or)

    def formula(self, block: Pair) -> str | None:
        return self._joined(block, " | ")


class Intersection(_Compound):
    """Keeps what all parts keep."""

    def _combined(self, masks: list[Mask], heads: int) -> Mask:
        return combined(masks, np.logical_and)

    def formula(self, block: Pair) -> str | None:
        return self._joined(block, " & ")


class PerHead(_Compound):
    """The heads take the parts in turn."""

    def _combined(self, masks: list[Mask], heads: int) -> Mask:
        return by_head(masks, heads)
