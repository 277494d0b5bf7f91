"""The op that a config names. docs/own-kernel-files.md says what its file holds."""

import importlib
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field, InstanceOf

from orchestrator.masks.base import MaskSource
from orchestrator.masks.mask import Mask, Stack
from orchestrator.masks.patterns import Absent
from orchestrator.ops.base import Array, BlockSide, DType, Operand, Problem, Shape
from orchestrator.ops.custom.definition import Definition
from orchestrator.ops.custom.given import Given
from orchestrator.ops.reference import Reference, Upload, whole_reference
from orchestrator.ops.user import KernelFile, OwnKernel, is_shape
from orchestrator.util.callables import Pickled
from orchestrator.util.errors import UsageError
from orchestrator.util.user_modules import UserModule

SOURCE_SUFFIXES = {".c": "c", ".cu": "cuda"} | dict.fromkeys((".cpp", ".cc", ".cxx", ".c++"), "cpp")


class Custom(OwnKernel):
    """A file with `args` poses the problem of a `Given`.

    One with `shapes` has only a Triton kernel's sizes, and the harness draws the values.
    """

    mask_block: BlockSide = 16
    callable: InstanceOf[Pickled] | None = Field(default=None, exclude=True)  # From `tune`.

    def model_post_init(self, context: object) -> None:
        if self.callable:
            self._file = Definition.of(self.path, self.callable)
        elif Path(self.path).suffix in SOURCE_SUFFIXES:
            raise UsageError(
                f"op.path={self.path}: name a Python file, which has this one as its kernel, "
                "and the kernel's arguments"
            )
        else:
            self._file = KernelFile.read(self.path).with_modules()
        self._take_sizes(self._file.get("SIZES", {}))

    def user_modules(self) -> list[UserModule]:
        return list(self.callable.imports) if self.callable else []

    def fitted(self, sources: Mapping[str, MaskSource]) -> dict[str, int]:
        for group, source in sources.items():
            if not isinstance(source, Absent) and group not in self.roles:
                remedy = ", or give args a parameter for it" * (group == "mask")
                raise UsageError(f"op=custom has no {group}: use {group}=none{remedy}")
        if self.has_args:
            return self._fitted_to(sources["mask"]) if self.roles else {}
        known = self.sizes | self.input_shapes()
        for function in ("reference", *(["baseline"] if self.has_library else [])):
            self._file.bound(function, known)
        self.tolerance("float32")
        self.flops(self.problem(Absent(), "float32"))
        return {}

    def problem(self, mask: MaskSource, dtype: DType, **others: MaskSource) -> Problem:
        if not self.has_args:
            return super().problem(mask, dtype)
        problem = Given.problem_of(self, self._mask(mask) if self.roles else None, dtype)
        problem.op.flops(problem)
        return problem

    def shapes(self) -> dict[str, Shape]:
        if self._file.get("shapes") is None:
            raise self._file.error("it has no function args, and no function shapes")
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

    def _fitted_to(self, source: MaskSource) -> dict[str, int]:
        """A square mask from a file sets `seq_len`, unless the file says how large a mask is."""
        sizes: dict[str, int] = {}
        for extent in (leaf.extent((self.mask_block,) * 2) for leaf in source.leaves()):
            sizes |= {axis: n for axis in ("batch", "heads") if (n := getattr(extent, axis))}
            if extent.rows and extent.rows == extent.columns and not self._file.get("mask_shape"):
                sizes["seq_len"] = extent.rows
        return sizes

    def _mask(self, source: MaskSource) -> Mask:
        block, file = (self.mask_block, self.mask_block), self._file
        extents = [leaf.extent(block) for leaf in source.leaves()]
        fixed = [(e.rows, e.columns) for e in extents if e.rows and e.columns]
        shape = fixed[0] if fixed else (self.seq_len, self.seq_len)
        if file.get("mask_shape") is not None:
            shape = file.call("mask_shape", self.sizes)
        if not is_shape(shape) or len(shape) != 2:
            raise file.error(f"mask_shape should give rows and columns, and gave {shape!r}")
        rows, columns = map(int, shape)
        for other in (other for other in fixed if other != (rows, columns)):
            raise file.error(f"its mask has the shape {(rows, columns)}, and the given one {other}")
        return source.mask((rows, columns), block, Stack(self.batch, self.heads))
