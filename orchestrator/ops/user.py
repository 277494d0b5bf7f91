"""What the ops share that a user's own code defines."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, PrivateAttr

from orchestrator.ops.base import Array, Size
from orchestrator.ops.kernel_file import KernelFile, is_value
from orchestrator.ops.unmasked import Declared
from orchestrator.util.errors import UsageError


class UserOp(Declared):
    """Its further keys are sizes of the code's own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Any] = Field(init=False)

    seq_len: Size
    batch: Size
    heads: Size
    head_dim: Size
    _file: KernelFile = PrivateAttr()

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).with_name("kernel_file.py")]

    @property
    def file(self) -> KernelFile:
        return self._file

    @property
    def sizes(self) -> dict[str, Any]:
        """All that the code's functions may name, beside parameters and tensors."""
        return {name: getattr(self, name) for name in UserOp.model_fields} | self.__pydantic_extra__

    def bound(self, function: str, inputs: dict[str, Array]) -> Callable[[], Any]:
        return self.file.bound(function, self.sizes | inputs)

    def _take_sizes(self, table: object, also_known: Collection[str] = ()) -> None:
        """`table` is the code's SIZES."""
        file = self._file
        own = file.table("SIZES", table, is_value, "a number or a text")
        for name in sorted(own.keys() & type(self).model_fields.keys()):
            raise file.error(f"SIZES has {name}, which the config's key of that name sets")
        for name, value in self.__pydantic_extra__.items():
            if name not in own and name not in also_known:
                known = ", ".join(own) or "nothing"
                raise UsageError(f"unknown key op.{name}: SIZES in {file.name} has {known}")
            if not is_value(value):
                raise UsageError(f"op.{name}={value}: should be a number or a text")
        # As fields, the defaults reach the results too.
        self.__pydantic_extra__.update(own | self.__pydantic_extra__)
