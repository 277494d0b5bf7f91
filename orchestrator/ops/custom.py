import importlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, PrivateAttr

from orchestrator.errors import UsageError
from orchestrator.masks.absent import Absent
from orchestrator.masks.base import MaskSource
from orchestrator.ops.base import (
    ITEM_BYTES,
    Array,
    DType,
    Lines,
    Op,
    Problem,
    Reference,
    Role,
    Shape,
    Size,
    Upload,
)
from orchestrator.ops.kernel_file import KernelFile, is_shape, is_value


class Custom(Op):
    """Whatever a user's file says. Its further keys set the file's `SIZES`."""

    name: ClassVar[str] = "custom"
    family: ClassVar[str] = "custom"
    roles: ClassVar[dict[str, Role]] = {}

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Any] = Field(init=False)

    path: str
    seq_len: Size
    batch: Size
    heads: Size
    head_dim: Size
    _file: KernelFile = PrivateAttr()

    def model_post_init(self, context: object) -> None:
        self._file = file = KernelFile.read(self.path)
        own = file.table("SIZES", file.get("SIZES", {}), is_value, "a number or a text")
        for name in sorted(own.keys() & type(self).model_fields.keys()):
            raise file.error(f"SIZES has {name}, which the config's key of that name sets")
        for name, value in self.__pydantic_extra__.items():
            if name not in own:
                known = ", ".join(own) or "nothing"
                raise UsageError(f"unknown key op.{name}: SIZES in {self.path} has {known}")
            if not is_value(value):
                raise UsageError(f"op.{name}={value}: should be a number or a text")
        # As fields, the defaults reach the results too.
        self.__pydantic_extra__.update(own | self.__pydantic_extra__)

    def files(self) -> list[Path]:
        return [*super().files(), Path(__file__).with_name("kernel_file.py")]

    def essence(self) -> dict[str, object]:
        return super().essence() | {"path": self._file.source}  # Where it lies doesn't count.

    @property
    def file(self) -> KernelFile:
        return self._file

    @property
    def kind(self) -> str:
        return Path(self.path).name

    @property
    def has_library(self) -> bool:
        return self._file.get("baseline") is not None

    @property
    def sizes(self) -> dict[str, Any]:
        """All that the file's functions may name, beside parameters and tensors."""
        return self.model_dump(exclude={"path"})

    def shapes(self) -> dict[str, Shape]:
        found = self._file.call("shapes", self.sizes)
        found = self._file.table("shapes(...)", found, is_shape, "a tuple of positive sizes")
        return {name: tuple(map(int, shape)) for name, shape in found.items()}

    @property
    def output(self) -> str:
        """The name of the one tensor that the reference doesn't take."""
        left = [name for name in self.shapes() if name not in self._file.takes("reference")]
        if len(left) != 1:
            raise self._file.error(
                "reference should take all tensors but the output, and it leaves out "
                + (", ".join(left) or "none")
            )
        if left != ["O"] and "O" in self.shapes():
            raise self._file.error("only the output may be named O")
        return left[0]

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        for group, source in sources.items():
            if not isinstance(source, Absent):
                raise UsageError(f"op=custom has no {group}: use {group}=none")
        known = self.sizes | self.input_shapes()
        for function in ("reference", *(["baseline"] if self.has_library else [])):
            self._file.bound(function, known)
        self.tolerance("float32")
        self.flops(self.problem(Absent(), "float32"))
        return {}

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        _, m, n = self.output_shape()
        rows = min(m, 16)
        return Problem(self, dtype, {"m": m, "n": n}, {"m": rows, "n": 256 // rows}, {})

    def input_shapes(self) -> dict[str, Shape]:
        output = self.output
        return {name: shape for name, shape in self.shapes().items() if name != output}

    def output_shape(self) -> tuple[int, int, int]:
        shape = self.shapes()[self.output] or (1,)
        return 1, math.prod(shape[:-1]), shape[-1]

    def tolerance(self, dtype: DType) -> float:
        limit = self._file.get("TOLERANCE", super().tolerance(dtype))
        if not isinstance(limit, float) or not 0 < limit < 0.5:
            raise self._file.error(f"TOLERANCE should be over 0 and under 0.5, and is {limit!r}")
        return limit

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        torch = importlib.import_module("torch")
        copies = {name: torch.asarray(array, copy=True) for name, array in inputs.items()}
        whole, shape = self._file.call("reference", self.sizes | copies), self.shapes()[self.output]
        if not torch.is_tensor(whole) or whole.shape != shape:
            gave = tuple(whole.shape) if torch.is_tensor(whole) else type(whole).__name__
            raise self._file.error(f"reference should give a tensor of {shape}, and gave {gave}")
        whole = whole.double().reshape(self.output_shape())
        whole = whole.numpy() if whole.is_cpu else whole

        def at(matrices: slice, rows: Lines, columns: Lines) -> Array:
            return whole[:, upload(rows)][:, :, upload(columns)]

        return Reference(at, math.sqrt((whole**2).mean()))

    def flops(self, problem: Problem) -> float | None:
        if self._file.get("flops") is None:
            return None
        flops = self._file.call("flops", self.sizes)
        if not isinstance(flops, int | float) or not 0 <= flops < math.inf:
            raise self._file.error(f"flops should give a number, and gave {flops!r}")
        return flops

    def bytes_moved(self, problem: Problem) -> float:
        return sum(map(math.prod, self.shapes().values())) * ITEM_BYTES[problem.dtype]
