"""A winner with all that it takes to call it. docs/results.md describes the format."""

import dataclasses
import functools
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from orchestrator.masks.entries import EntryMask, by_entry
from orchestrator.masks.mask import Mask, Pair
from orchestrator.masks.normal import normal
from orchestrator.ops.base import Problem, Shape
from orchestrator.ops.custom.given import Given
from orchestrator.planning.planners import Layout, Tables
from orchestrator.runtime.build import Build, Manifest, Runtime
from orchestrator.util import archive
from orchestrator.util.devices import Device
from orchestrator.util.errors import UsageError
from orchestrator.util.files import read_folder

FORMAT = 4
SIGNATURE_FILE, MANIFEST_FILE = "signature.json", "launch.json"
_TABLES_FILE, _MASKS_FILE = "tables.npz", "masks.npz"


@dataclass(frozen=True)
class Parameter:
    """An operand as a caller sees it."""

    name: str
    buffer: str  # The launches' name for it.
    shape: Shape
    dtype: str
    static: bool = False
    strides: Shape | None = None  # In elements, unless it is contiguous.


@dataclass(frozen=True)
class Argument:
    """What a user's own kernel takes at one place: an operand, or a constant that is built in."""

    name: str
    operand: str | None
    constant: str = ""  # As Python shows it.


@dataclass(frozen=True)
class MaskShape:
    """What masks.npz doesn't say of a mask."""

    role: str
    shape: Pair
    block: Pair


@dataclass(frozen=True)
class Signature:
    """signature.json. An output that is updated in place is among the inputs too."""

    op: str
    device: Device
    runtime: Runtime
    inputs: tuple[Parameter, ...]
    output: Parameter
    layout: Layout
    dense_shape: Shape
    masks: dict[str, MaskShape]  # By config group.
    further_outputs: tuple[Parameter, ...] = ()
    arguments: tuple[Argument, ...] = ()
    format_version: int = FORMAT

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        return self.output, *self.further_outputs

    @property
    def operands(self) -> tuple[Parameter, ...]:
        return tuple(dict.fromkeys((*self.inputs, *self.outputs)))


_SIGNATURE, _MANIFEST = TypeAdapter(Signature), TypeAdapter(Manifest)


@dataclass(frozen=True, eq=False)
class Package:
    """A kernel's folder, once it has been read."""

    signature: Signature
    build: Build
    tables: Tables
    masks: dict[str, Mask]

    @functools.cached_property
    def blocks(self) -> NDArray[np.intp] | None:
        """The layout, row and column of each block of a packed output."""
        signature = self.signature
        if signature.layout is Layout.MATRIX:
            return None
        (mask,) = (self.masks[g] for g, m in signature.masks.items() if m.role == "output")
        if signature.layout is Layout.ENTRIES:
            entries = by_entry(mask)
            lines = np.divmod(entries.entry_rows().astype(np.intp), mask.shape[0])
            return np.column_stack([*lines, entries.columns])
        kept = mask.blocks
        grid = kept if signature.layout is Layout.KEPT_BLOCKS else True
        layouts = max(mask.heads for mask in self.masks.values())
        return np.argwhere(np.broadcast_to(grid, (layouts, *kept.shape[1:])))


def package_files(
    problem: Problem,
    device: Device,
    runtime: Runtime,
    layout: Layout,
    tables: bytes,
    updates: Collection[str] = (),
) -> dict[str, bytes]:
    """What a build's files and manifest need beside them. It also reads the outputs `updates`."""
    op, arguments = problem.op, tuple[Argument, ...]()
    operands = {
        name: Parameter(
            o.label or name, name, tuple(o.shape), o.dtype, o.role == "static", o.strides
        )
        for name, o in problem.operands.items()
    }
    if isinstance(op, Given):
        own, shown = op.arguments, op.arguments.described()
        buffers = {name: own.buffer_of(name) for name in own.passed}
        arguments = tuple(Argument(n, b, "" if b else shown[n]) for n, b in buffers.items())
        operands = {name: one for name, one in operands.items() if name in own.passed}
    inputs = [one for name, one in operands.items() if name in (*problem.inputs, *updates)]
    output, *further = map(operands.__getitem__, problem.outputs)
    if layout is not Layout.MATRIX:
        output = dataclasses.replace(output, shape=layout.shape(problem))
    masks = {group: role for group, role in op.roles.items() if role in problem.masks}
    signature = Signature(
        op.kind,
        device,
        runtime,
        tuple(inputs),
        output,
        layout,
        op.result_shape(),
        {g: MaskShape(r, problem.masks[r].shape, problem.masks[r].block) for g, r in masks.items()},
        tuple(further),
        arguments,
    )
    arrays = {
        f"{group}.{name}": array
        for group, role in masks.items()
        for name, array in problem.masks[role].packed().items()
    }
    return {
        SIGNATURE_FILE: _SIGNATURE.dump_json(signature, indent=1),
        _TABLES_FILE: tables,
        _MASKS_FILE: archive.npz(arrays),
    }


def build_files(build: Build) -> dict[str, bytes]:
    manifest = json.dumps(dataclasses.asdict(build.manifest), indent=1)
    return build.files | {MANIFEST_FILE: manifest.encode()}


def read_package(files: Mapping[str, bytes], origin: str) -> Package:
    try:
        version = json.loads(files[SIGNATURE_FILE])["format_version"]
        if version > FORMAT:
            raise UsageError(f"{origin} has format {version}, which needs a later kernelsweep")
        signature = _SIGNATURE.validate_json(files[SIGNATURE_FILE])
        manifest = _MANIFEST.validate_json(files[MANIFEST_FILE])
        for launch in (*manifest.setup, *manifest.launches) or [manifest]:
            files[launch.binary or manifest.binary]
        tables, arrays = (_arrays(files[name]) for name in (_TABLES_FILE, _MASKS_FILE))
        masks = {
            group: _mask(group, one, arrays, version) for group, one in signature.masks.items()
        }
    except KeyError as error:
        raise UsageError(f"{origin} is damaged: it lacks {error.args[0]}") from error
    except (*archive.DAMAGE, TypeError) as error:
        raise UsageError(f"{origin} is damaged: {str(error).splitlines()[0]}") from error
    return Package(signature, Build(manifest, dict(files)), tables, masks)


def package_in(folder: Path) -> Package:
    return read_package(read_folder(folder), f"the kernel in {folder}")


def _mask(group: str, sides: MaskShape, arrays: dict[str, np.ndarray], version: int) -> Mask:
    own = {name.removeprefix(f"{group}."): array for name, array in arrays.items()}
    if version == 1:  # It has the elements of every partly filled block, and no batch.
        return normal(sides.shape, sides.block, own["blocks"], own["partial"], own["elements"])
    if "offsets" in own:
        return EntryMask(sides.shape, own["offsets"], own["columns"])
    return Mask.unpacked(sides.shape, sides.block, own)


def _arrays(content: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(content)) as arrays:
        return dict(arrays)
