"""A user's kernel on the user's own arguments, at one size and mask."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from pydantic import PrivateAttr

from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES, Array, DType, Operand, Problem, Role
from orchestrator.ops.custom.arguments import Arguments, Values, normalised, plain
from orchestrator.ops.custom.definition import Definition
from orchestrator.ops.custom.functions import expected_of, taken_by
from orchestrator.ops.custom.mask_arrays import FORMS
from orchestrator.ops.hard_inputs import HardInputs
from orchestrator.ops.reference import Upload, unmasked_block
from orchestrator.ops.user import KernelFile, OwnKernel
from orchestrator.util.arrays import as_torch, is_tensor
from orchestrator.util.attachments import Attachment
from orchestrator.util.callables import Unkeyed
from orchestrator.util.errors import UsageError

ArraySet = dict[str, np.ndarray]
# Rounding the output costs at most half of this.
_FLOAT8_TOLERANCE = {"float8_e4m3fn": 0.08, "float8_e5m2": 0.16}


class Given(OwnKernel):
    """The op of a problem whose file has `args`. Its outputs are all that the kernel writes."""

    _arguments: Arguments = PrivateAttr()
    _asked_dtype: str = PrivateAttr()
    # Those that are known to start from the user's values. The harness finds out of the others.
    _updates: frozenset[str] = PrivateAttr()
    _outputs: tuple[str, ...] = PrivateAttr()  # In the user's order.
    _scratch: tuple[str, ...] = PrivateAttr()

    @classmethod
    def problem_of(cls, op: OwnKernel, mask: Mask | None, dtype: DType) -> Problem:
        given = cls(path=op.path, **op.all_sizes)
        file = given._file = op.file
        given._outputs, given._scratch = _distinct(file, "OUTPUTS"), _distinct(file, "SCRATCH")
        given._asked_dtype = dtype
        given._arguments = Arguments.of(given._made("args", mask, np.random.default_rng(0)))
        given._updates = given._validated()
        dtypes = [layout.type_name for layout in given._arguments.arrays.values()]
        narrowest = min(dtypes, key=lambda dtype: ("float" not in dtype, ITEM_BYTES[dtype]))
        _, m, n = given.output_shape()
        sizes, block = {"m": m, "n": n}, dict(zip("mn", unmasked_block(m), strict=True))
        masks: dict[Role, Mask] = {"weight": mask} if mask else {}
        return Problem(given, cast(DType, narrowest), sizes, block, masks)

    def key_fields(self) -> dict[str, object]:
        arguments = list(self._arguments.described().items())
        return super().key_fields() | {"arguments": [arguments, self._asked_dtype]}

    @property
    def arguments(self) -> Arguments:
        return self._arguments

    @property
    def checked(self) -> tuple[str, ...]:
        """The outputs without the scratch arrays, in the order in which a function returns them."""
        return self._outputs

    @property
    def undecided(self) -> list[str]:
        """The outputs that the kernel may or may not read."""
        return [name for name in self._outputs if name not in self._updates]

    @property
    def unkeyed(self) -> set[str]:
        """The arrays whose values are no part of its key."""
        args = self._file.get("args")
        values = args.items() if isinstance(args, Mapping) else ()
        return {n for n, v in values if isinstance(v, Values) and isinstance(v.held, Unkeyed)}

    @property
    def attachment(self) -> Attachment | None:
        return self._file.attachment if isinstance(self._file, Definition) else None

    @property
    def has_reference(self) -> bool:
        return self._file.get("reference") is not None

    @property
    def has_second_set(self) -> bool:
        return self._file.get("second") is not None or callable(self._file.get("args"))

    def operands(self, dtype: DType) -> dict[str, Operand]:
        roles: dict[str, Any] = dict.fromkeys(self._outputs, "output")
        roles |= dict.fromkeys(self._updates, "inout")
        return {
            name: Operand(
                one.shape, one.type_name, roles.get(name, "input"), "", one.element_strides
            )
            for name, one in self._arguments.arrays.items()
        }

    def launch_values(self, as_tensors: bool = False) -> dict[str, Any]:
        def without_values(name: str) -> object:
            layout = self._arguments.arrays[name]
            return layout.as_meta_tensor() if as_tensors or layout.home != "numpy" else layout

        arguments = self._arguments.with_arrays(without_values)
        return self.sizes | {name: plain(value) for name, value in arguments.items()}

    def note(self) -> str | None:
        if self.has_second_set:
            return None
        return "there is no second set of arguments, so the check after timing repeats the first"

    def hard_inputs(self, problem: Problem) -> list[HardInputs]:
        return []  # The user's values may be indices, or have a structure.

    def limit(self, problem: Problem, output: str) -> float:
        """Of the relative error. A wide output of narrow inputs may be computed narrowly."""
        limits = self._file.get("TOLERANCE")
        if isinstance(limits, Mapping) and output in limits:
            return float(limits[output])
        if "float" not in (dtype := problem.operands[output].dtype):
            return 0
        if limits is not None and not isinstance(limits, Mapping):
            return float(limits)
        # Products of 8-bit floats are summed in at least 16 bits.
        dtypes = (one.dtype for one in problem.operands.values() if "float" in one.dtype)
        widest = max(self.tolerance("bfloat16" if "float8" in one else one) for one in dtypes)
        return _FLOAT8_TOLERANCE.get(dtype, widest)

    def value_sets(self, problem: Problem, seed: int) -> list[ArraySet]:
        """The values that are timed, and those of the second check if there are any."""
        mask, rng = problem.masks.get("weight"), np.random.default_rng(seed)
        sets = [first := self._made("args", mask, rng)]
        if self.has_second_set:
            source = "args" if self._file.get("second") is None else "second"
            sets.append(first | self._made(source, mask, rng))
        for args in sets:
            require_alike(self._file, self._arguments, Arguments.of(args))
        return [{n: v.array for n, v in args.items() if isinstance(v, Values)} for args in sets]

    def reference(self, problem: Problem, inputs: ArraySet, upload: Upload) -> ArraySet:
        """For one of the `value_sets`. The user's gets copies, in float64 and in their library."""

        def copy(name: str) -> Array:
            layout = self._arguments.arrays[name]
            array = (
                inputs[name].astype(float) if "float" in layout.type_name else inputs[name].copy()
            )
            array = upload(array) if layout.home == "cuda" else array
            return array if layout.home == "numpy" or is_tensor(array) else as_torch(array)

        call = self.bound_to("reference", copy)
        with self._file.running("reference"):
            value = call()
        shapes = {name: self._arguments.arrays[name].shape for name in self._outputs}
        return expected_of(self._file, value, shapes)

    def bound_to(self, function: str, array_of: Callable[[str], Array]) -> Callable[[], Any]:
        """The reference or the baseline, with the arguments that it takes."""
        arguments, (by_place, by_name) = self._arguments, self._taken_by(function)
        taken = {arguments.buffer_of(name) for name in (*by_place, *by_name)}
        known = self.sizes | arguments.with_arrays(lambda b: array_of(b) if b in taken else None)
        call, named = self._file.get(function), {name: known[name] for name in by_name}
        placed = [known[name] for name in by_place]
        return lambda: call(*placed, **named)

    def _taken_by(self, function: str) -> tuple[list[str], list[str]]:
        arguments, written = self._arguments, {*self._outputs, *self._scratch}
        inputs = [n for n in arguments.names if arguments.buffer_of(n) and n not in written]
        known = list(dict.fromkeys([*arguments.names, *self.sizes]))
        return taken_by(self._file, function, known, inputs)

    def _made(self, name: str, mask: Mask | None, rng: np.random.Generator) -> dict[str, object]:
        file = self._file
        if callable(args := file.get(name)):
            known = self.sizes | {"rng": rng}
            known |= {} if "dtype" in file.unset() else {"dtype": self._asked_dtype}
            if mask:
                forms = {form: FORMS[form](mask) for form in FORMS if form in file.takes(name)}
                known |= {"mask_block": mask.block[0], **forms}
            args = file.call(name, known)
        try:
            return normalised(args, (*self._outputs, *self._scratch))
        except UsageError as error:
            raise file.error(str(error)) from error

    def _validated(self) -> frozenset[str]:
        """Returns the arrays that are known to be both read and written."""
        file, arguments, updates = self._file, self._arguments, _distinct(self._file, "UPDATES")
        if not self._outputs:
            raise file.error("OUTPUTS should name the arrays that the kernel writes")
        for name in (*self._outputs, *self._scratch):
            if name not in arguments.arrays or name not in arguments.passed:
                arrays = ", ".join(name for name in arguments.arrays if name in arguments.passed)
                raise file.error(
                    f"OUTPUTS or SCRATCH has {name}, and the arrays in args are {arrays}"
                )
            layout = arguments.arrays[name]
            steps = zip(layout.shape, layout.element_strides or (), strict=False)
            if 0 in layout.shape or any(side > 1 and not step for side, step in steps):
                raise file.error(f"{name} is written, so it can't be empty or a broadcast view")
        for name in set(updates) - set(self._outputs) | set(self._scratch) & set(self._outputs):
            raise file.error(f"{name} should be in OUTPUTS if it is in UPDATES, and not in SCRATCH")
        limits = file.get("TOLERANCE")
        by_name = limits if isinstance(limits, Mapping) else {self._outputs[0]: limits or 0}
        for name, limit in by_name.items():
            if name not in self._outputs:
                raise file.error(f"TOLERANCE has {name}, which is not in OUTPUTS")
            if not (isinstance(plain(limit), int | float) and 0 <= limit < 0.5):
                raise file.error(f"TOLERANCE should be from 0 to under 0.5, and is {limit!r}")
        if self.has_library:
            self._taken_by("baseline")
        if isinstance(second := file.get("second"), Mapping):
            require_alike(file, arguments, Arguments.of(normalised(second, self._outputs)))
        taken = self._taken_by("reference")[1] if self.has_reference else []
        # `@triton.autotune` has lists of them.
        keys = "reset_to_zero", "restore_value"
        lists = (getattr(layer, key, ()) for layer in self.decorators for key in keys)
        read = {*updates, *taken, *arguments.aliases.values(), *(n for some in lists for n in some)}
        return frozenset(read.intersection(self._outputs).union(self._scratch))


def listed(file: KernelFile, key: str) -> tuple[str, ...]:
    names = file.get(key) or ()
    names = [names] if isinstance(names, str) else names
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise file.error(f"{key} should be a list of texts, and is {names!r}")
    return tuple(names)


def _distinct(file: KernelFile, key: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(listed(file, key)))


def require_alike(file: KernelFile, first: Arguments, other: Arguments) -> None:
    """One launch serves all sets of values."""
    known = first.described()
    for name, shown in other.described().items():
        if shown != known.get(name):
            raise file.error(
                f"{name} is {known.get(name, 'absent')} in one set of arguments and {shown} in "
                "another, and only the values of their arrays may differ"
            )
