"""What the ops share that work on each row of a tensor by itself."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from orchestrator.ops.base import Shape, Size
from orchestrator.ops.unmasked import Unmasked

_LONGEST_ROW = 2**30


class RowOp(Unmasked):
    family: ClassVar[str] = "rows"

    shape: Annotated[list[Size], Field(min_length=1)] | None
    # These only decide a shape that is null.
    batch: Size = Field(default=1, exclude=True)
    heads: Size = Field(default=1, exclude=True)
    seq_len: Size = Field(default=1, exclude=True)

    @model_validator(mode="after")
    def _settle_shape(self) -> Self:
        vars(self)["shape"] = self.shape or self.usual_shape()  # So the results have it.
        if not 0 < self.row_axes <= len(self.dims):
            raise ValueError(f"a shape of {self.shape} has no {self.row_axes} axes")
        if max(self.output_shape()) > _LONGEST_ROW:
            raise ValueError(f"a shape of {self.shape} has over 2^30 rows or columns")
        return self

    @abstractmethod
    def usual_shape(self) -> list[int]: ...

    @property
    def row_axes(self) -> int:
        """How many of the last axes make one row."""
        return 1

    @property
    def dims(self) -> Shape:
        return tuple(self.shape or ())

    def input_shapes(self) -> dict[str, Shape]:
        return {"X": self.dims}

    def result_shape(self) -> Shape:
        return self.dims

    def output_shape(self) -> tuple[int, int, int]:
        return 1, math.prod(self.dims[: -self.row_axes]), math.prod(self.dims[-self.row_axes :])
