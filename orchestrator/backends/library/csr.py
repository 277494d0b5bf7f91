"""What the libraries' routines for compressed rows (CSR) have in common."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from orchestrator.backends.base import Candidate
from orchestrator.backends.library.backend import Calling
from orchestrator.kernels.common.space import Params, Space
from orchestrator.masks.entries import MOST_ENTRIES, EntryMask, by_entry
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.masked_matmul import has_transposed_i
from orchestrator.planning.planners import Csr, Planner
from orchestrator.runtime.hosts import Host
from orchestrator.runtime.launcher import Call, in_order
from orchestrator.util.devices import Device


class Product(NamedTuple):
    """One call of a library. In SpMM `w` has the entries' values, and in SDDMM `out` has."""

    mask: EntryMask
    w: Array
    i: Array  # As n x k, or as k x n once it is transposed.
    out: Array


class CsrLibrary(Calling):
    """A back end that has nothing but such routines."""

    further_plans = (Csr,)

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if not isinstance(planner, Csr):
            return f"backend {self.library_name} has only plan=csr"
        return unsupported(problem)

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        defaults = next(iter(self.space(problem, device, planner)), {})
        return self.candidate(device, Csr().plan(problem, {}), defaults | params)


def unsupported(problem: Problem) -> str | None:
    if problem.op.family != "masked_matmul":
        return f"the library has no sparse routine for op={problem.op.name}"
    is_ready = problem.by_entry or "W" in problem.op.static_operands
    if "weight" in problem.masks and not is_ready:
        return "the library needs its weight compressed beforehand: set op.static_w=true"
    return None


def space(problem: Problem, **axes: tuple[str, ...]) -> Space:
    """The default comes first. With `transpose`, each call of SpMM first copies I to k x n."""
    if "weight" not in problem.masks:
        return Space()
    return Space(axes if has_transposed_i(problem) else {"transpose": (1, 0), **axes})


def products(problem: Problem, buffers: dict[str, Array], host: Host) -> Iterator[Product]:
    """One for each matrix."""
    ((role, mask),), matrices = problem.masks.items(), problem.op.output_shape()[0]
    tall, m, shared = by_entry(mask), mask.shape[0], _shared(problem, buffers)
    for layout in range(mask.layouts):
        offsets = tall.offsets[layout * m : (layout + 1) * m + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        own = EntryMask(mask.shape, offsets - offsets[0], tall.columns[entries])
        for matrix in range(layout, matrices, mask.layouts):
            w, i = (buffers[name] if name in shared else buffers[name][matrix] for name in "WI")
            if role == "output":
                yield Product(own, w, i, buffers["O"][matrix // mask.layouts, entries, 0, 0])
                continue
            if not problem.by_entry:
                w = w[host.upload(own.entry_rows()), host.upload(own.columns)]
            yield Product(own, w, i, buffers["O"][matrix])


def joined(problem: Problem, buffers: dict[str, Array], host: Host) -> list[Product]:
    """All matrices as one, whose mask has theirs along its diagonal, unless an operand is shared.

    SpMM's `i` is then a stack, which is one matrix only as k x n.
    """
    ((role, mask),), (w, i, out) = problem.masks.items(), (buffers[name] for name in "WIO")
    matrices, (m, width), repeats = problem.op.output_shape()[0], mask.shape, problem.repeats
    is_too_large = max(mask.kept * repeats, matrices * max(mask.shape)) > MOST_ENTRIES
    if matrices == 1 or is_too_large or _shared(problem, buffers):
        return list(products(problem, buffers, host))
    tall = by_entry(mask)
    rows = (np.arange(repeats)[:, None] * tall.shape[0] + tall.entry_rows()).ravel()
    columns = np.tile(tall.columns, repeats)
    offsets = np.r_[0, np.tile(np.diff(tall.offsets), repeats).cumsum()]
    whole = EntryMask((matrices * m, matrices * width), offsets, rows // m * width + columns)
    if role == "output":
        return [Product(whole, w.reshape(matrices * m, -1), i.reshape(-1, i.shape[2]), out.ravel())]
    if not problem.by_entry:
        w = w.reshape(matrices * m, -1)[host.upload(rows), host.upload(columns)]
    return [Product(whole, w.ravel(), i, out.reshape(matrices * m, -1))]


def by_rows(
    problem: Problem,
    buffers: dict[str, Array],
    host: Host,
    transposer: Callable[[Array, Array], Call],
    routine: Callable[[Product], Call],
) -> Call:
    """SpMM on I as k x n, which the libraries prefer. Unless it lies so, each call copies it."""
    copies: dict[int, Array] = {}
    before, calls, n = [], [], problem.sizes["n"]
    for product in joined(problem, buffers, host):
        dense, address = product.i, host.address(product.i)
        if not has_transposed_i(problem) and address not in copies:
            copies[address] = host.empty(dense.mT.shape, dense.dtype)
            before.append(transposer(dense, copies[address]))
        dense = dense if has_transposed_i(problem) else copies[address]
        calls.append(routine(product._replace(i=dense.reshape(-1, n))))
    return in_order([*before, *calls])


def _shared(problem: Problem, buffers: dict[str, Array]) -> list[str]:
    axes = {"W": 1 if problem.by_entry and "weight" in problem.masks else 2, "I": 2}
    return [name for name in "WI" if buffers[name].ndim == axes[name]]
