"""Chooses the attention kernel's parameters, and writes its launch."""

import math
from fractions import Fraction

from orchestrator.kernels.attention import arguments
from orchestrator.kernels.attention.call import PRODUCTS, Combine, KernelType, Part, Variant
from orchestrator.kernels.attention.writing import Kernels
from orchestrator.kernels.common.program import Kernel
from orchestrator.kernels.common.space import Choice, Params, Space, Value, power_of_two
from orchestrator.kernels.common.triton_recipe import (
    Recipe,
    options_of,
    parameters_of,
    shared_limit,
    source_of,
)
from orchestrator.kernels.common.tvm_recipe import Parameters, Pointer, Scalar
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import ITEM_BYTES, Problem
from orchestrator.planning import balance
from orchestrator.planning.attention.costs import Costs
from orchestrator.planning.attention.tables import JobShape
from orchestrator.util.devices import Device

_LARGEST_HEAD = 256
_SIDES = 16, 32, 64, 128
# Rows, keys and warps.
_SHORT = {(128, 64, 8), (128, 64, 4), (64, 128, 4), (64, 64, 4), (64, 32, 4)}
_SHORT |= {(32, 32, 2), (16, 32, 1), (16, 16, 1)}
_SHORT_OF_GRADIENTS = (128, 64), (128, 32), (64, 64), (64, 32), (32, 32)
_MOST_ACCUMULATORS = 192


def unsupported(problem: Problem) -> str | None:
    if problem.sizes["k"] > _LARGEST_HEAD:
        return f"Triton's attention takes heads of up to {_LARGEST_HEAD} values"
    return None


class _Triton(Kernels):
    """The constants were fitted on an H100."""

    def space_of(self, part: Part, kind: KernelType, rows: int, device: Device) -> Space:
        def allows(given: Choice) -> bool:
            choice = _completed(part, kind, device, given)
            registers = _accumulators(part, kind, choice)
            is_used = registers >= 16 or part != "attention"
            return is_used and registers <= _MOST_ACCUMULATORS and _fits(part, kind, device, choice)

        heights = [side for side in _SIDES if side <= max(16, power_of_two(rows))]
        if part != "attention":
            return Space({"tile_rows": heights, "tile_cols": _SIDES[:3]}, allows)
        axes = {"tile_cols": _SIDES, "num_warps": (1, 2, 4, 8), "num_stages": (1, 2, 3, 4)}
        return Space({"tile_rows": heights, **axes}, allows)

    def shortlist_of(self, part: Part, space: Space) -> list[Params]:
        if part != "attention":
            return [c for c in space if (c["tile_rows"], c["tile_cols"]) in _SHORT_OF_GRADIENTS]
        return [
            config
            for config in space
            if (config["tile_rows"], config["tile_cols"], config["num_warps"]) in _SHORT
            and config["num_stages"] == (2 if config["tile_cols"] == 128 else 3)
        ]

    def suggest(self, part: Part, kind: KernelType, mask: Mask, device: Device) -> list[Params]:
        tallest = _completed(part, kind, device, {})["tile_rows"]
        return [{"tile_rows": rows} for rows in (64, 32, 16) if rows <= tallest]

    def variant(
        self, part: Part, kind: KernelType, run: int, device: Device, params: Params
    ) -> Variant:
        given = {name: int(value) for name, value in params.items()}
        choice, (dtype, head_dim, scores) = _completed(part, kind, device, given), kind
        rows, step, options = choice["tile_rows"], choice["tile_cols"], options_of(choice)
        dims: dict[str, Value] = {"DIM": head_dim, "PADDED_DIM": _padded(head_dim)}
        dims["OPTIONS"] = scores.softcap + 2 * scores.alibi + 4 * bool(scores.bias)
        tile = {"RUN": run, "ROWS": rows, "STEP": step, "ALIGN": alignment(dtype, head_dim)}
        shape, span = JobShape(rows, step, run), 2**32 * alignment(dtype, head_dim)
        resident = shared_limit(device.arch) // _shared_bytes(part, kind, device, choice)
        workers = device.units * max(1, min(resident, 16 // choice["num_warps"]))

        def combine(by_table: bool) -> Combine:
            types = arguments.combine_parameters(dtype, scores, part == "attention", by_table)
            sides: Params = {"ROWS": 16, "PARTS": 2} if by_table else {"ROWS": 1, "PARTS": 32}
            return Combine(
                _kernel("triton", "combine", types, dims | sides), Fraction(sides["ROWS"])
            )

        if part != "attention":
            own: Params = {"tile_rows": rows, "tile_cols": step}
            types = arguments.gradient_parameters(dtype, scores, by_key=part == "dkv")
            main = _kernel("triton_gradient", "gradient", types, dims | tile, own, options)
        else:
            is_plain = device.kind == "cuda" and dtype != "float32" and not scores.changes_scores
            if is_plain and _accumulators(part, kind, choice) <= 64:
                # A few more would cost a multiprocessor one program in four.
                options["maxnreg"] = 128
            own, types = dict(choice), arguments.forward_parameters(dtype, scores)
            main = _kernel("triton", "attention", types, dims | tile, own, options)
        return Variant(
            own,
            shape,
            main,
            balance.for_queue,
            _costs(part, kind, shape, workers, device),
            ITEM_BYTES[dtype],
            merge=combine(by_table=True),
            longest_span=span,
            combine=combine(by_table=False) if part == "attention" else None,
        )

    def sink_gradient(self) -> Kernel:
        return _kernel("triton_gradient", "sink_gradient", arguments.sink_parameters())


KERNELS = _Triton()
space, shortlist, write = KERNELS.space, KERNELS.shortlist, KERNELS.write


def alignment(dtype: str, head_dim: int) -> int:
    """Every stride is a multiple of so many elements."""
    return math.gcd(head_dim, 16 // ITEM_BYTES[dtype])


def _costs(part: Part, kind: KernelType, shape: JobShape, workers: int, device: Device) -> Costs:
    """A step loads its keys whatever the rows, which costs as much as 32 of them do."""
    values = _padded(kind.head_dim) * (8 if kind.dtype == "float32" else 1)
    step = PRODUCTS[part] * (shape.rows + 32) * shape.step * (values + 32) * 3e-4
    gathering = 1.15 if shape.rows >= 64 else 2.2  # Few warps can't hide a load for each key.
    step *= (1 if shape.run >= 8 else gathering) * workers / device.units
    row = kind.head_dim * ITEM_BYTES[kind.dtype] / 2000
    alone = min(1.0, max(500 / step, 1.3 * device.units / workers))
    return Costs(workers, step, 2 * shape.rows * row * workers, alone, 4000, row / 2)


def _completed(part: Part, kind: KernelType, device: Device, given: Choice) -> Choice:
    """The first of ever smaller choices that fits into shared memory, or else the smallest."""
    is_wide = kind.dtype == "float32" or kind.head_dim > 128
    # Without tensor cores, the operands of the backward pass's products crowd the registers.
    most = 4096 // _padded(kind.head_dim) if kind.dtype == "float32" and part != "attention" else 64
    heights = (
        [given["tile_rows"]] if "tile_rows" in given else [r for r in (64, 32, 16) if r <= most]
    )
    # In the backward pass, a third stage of long rows would leave room for one program only.
    deepest = 2 if part != "attention" and (is_wide or kind.head_dim > 64) else 3
    choices = [
        {
            "tile_rows": rows,
            "tile_cols": cols,
            "num_warps": min(8, rows // (8 if is_wide else 16)),
            "num_stages": stages,
        }
        | given
        for rows in heights
        for cols in (64 if rows >= 64 and not is_wide else 32, 16)
        for stages in range(deepest, 0, -1)
    ]
    return next((choice for choice in choices if _fits(part, kind, device, choice)), choices[-1])


def _kernel(
    module: str,
    name: str,
    types: Parameters,
    constants: dict[str, Value] | None = None,
    params: Params | None = None,
    options: dict[str, int] | None = None,
) -> Kernel:
    """Of the `types`, it takes those that its signature names. What they lack is None."""
    source = source_of(f"attention/{module}")
    types = {own: types[own] for own in parameters_of(source, name) if own in types}
    scalars = {n: kind.launch_type for n, kind in types.items() if isinstance(kind, Scalar)}
    recipe = Recipe(
        name,
        (1, 1, 1),
        {own: kind.element for own, kind in types.items() if isinstance(kind, Pointer)},
        dict.fromkeys(scalars, 1),
        constants or {},
        options or {},
        types=scalars,
        at_each_call=tuple(scalars),
    )
    return Kernel(source, params or {}, {}, recipe)


def _padded(head_dim: int) -> int:
    return max(16, power_of_two(head_dim))


def _accumulators(part: Part, kind: KernelType, choice: Choice) -> int:
    """The scores and sums that one thread holds."""
    scores, sums = {"attention": (1, 1), "dq": (2, 1), "dkv": (2, 2)}[part]
    values = choice["tile_rows"] * (scores * choice["tile_cols"] + sums * _padded(kind.head_dim))
    return values // (32 * choice["num_warps"])


def _shared_bytes(part: Part, kind: KernelType, device: Device, choice: Choice) -> int:
    own = choice["tile_rows"] * (1 if part == "attention" else 2)
    lines = own + 2 * choice["num_stages"] * choice["tile_cols"]
    # The weights may pass through it on their way to a product, and the bias has stages too.
    each = (0 if part == "attention" else 8) + 4 * choice["num_stages"] * bool(kind.options.bias)
    scores = choice["tile_rows"] * choice["tile_cols"] * each
    # Before sm_80, Triton multiplies without tensor cores, and in float32.
    item = 4 if device.kind == "cuda" and device.capability < 80 else ITEM_BYTES[kind.dtype]
    return lines * _padded(kind.head_dim) * item + scores


def _fits(part: Part, kind: KernelType, device: Device, choice: Choice) -> bool:
    return _shared_bytes(part, kind, device, choice) <= shared_limit(device.arch)
