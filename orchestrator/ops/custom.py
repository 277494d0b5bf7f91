import importlib
import math
from collections.abc import Mapping
from pathlib import Path

from orchestrator.masks.base import MaskSource
from orchestrator.masks.patterns import Absent
from orchestrator.ops.base import Array, DType, Operand, Problem, Shape
from orchestrator.ops.reference import Reference, Upload, whole_reference
from orchestrator.ops.user import KernelFile, UserOp, is_shape
from orchestrator.util.errors import UsageError


class Custom(UserOp):
    """Whatever a user's file with a Triton kernel says."""

    name = "custom"
    family = "custom"

    path: str

    def model_post_init(self, context: object) -> None:
        self._file = KernelFile.read(self.path).with_modules()
        self._take_sizes(self._file.get("SIZES", {}))

    def key_fields(self) -> dict[str, object]:
        return super().key_fields() | {"path": self._file.source}  # Where it lies doesn't count.

    @property
    def kind(self) -> str:
        return Path(self.path).name

    @property
    def has_library(self) -> bool:
        return self._file.get("baseline") is not None

    @property
    def has_roofline(self) -> bool:
        return False  # What it computes with is not known.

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

    def operands(self, dtype: DType) -> dict[str, Operand]:
        inputs = {name: Operand(shape, dtype) for name, shape in self.shapes().items()}
        output = Operand(inputs.pop(self.output).shape, dtype, "output")
        return inputs | {"O": output}

    def tolerance(self, dtype: str) -> float:
        return self._file.tolerance() or super().tolerance(dtype)

    def reference(self, problem: Problem, inputs: dict[str, Array], upload: Upload) -> Reference:
        torch = importlib.import_module("torch")
        copies = {name: torch.asarray(array, copy=True) for name, array in inputs.items()}
        whole, shape = self._file.call("reference", self.sizes | copies), self.result_shape()
        if not torch.is_tensor(whole) or whole.shape != shape:
            gave = tuple(whole.shape) if torch.is_tensor(whole) else type(whole).__name__
            raise self._file.error(f"reference should give a tensor of {shape}, and gave {gave}")
        whole = whole.double().reshape(self.output_shape())
        return whole_reference(whole.numpy() if whole.is_cpu else whole, upload)

    def flops(self, problem: Problem) -> float | None:
        if self._file.get("flops") is None:
            return None
        flops = self._file.call("flops", self.sizes)
        if not isinstance(flops, int | float) or not 0 <= flops < math.inf:
            raise self._file.error(f"flops should give a number, and gave {flops!r}")
        return flops
