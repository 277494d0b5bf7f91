"""One batched matmul. Operands are masked first; the output is not."""

import functools
from types import ModuleType

from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.runtime.calls import Call, in_order


def bind(library: ModuleType, problem: Problem, buffers: dict[str, Array], params: Params) -> Call:
    operands, out = {name: buffers[name] for name in "WI"}, buffers["O"]
    calls: list[Call] = []
    for name, mask in problem.op.input_masks(problem).items():
        whole = operands[name]
        keep = library.asarray(mask.dense(), dtype=whole.dtype, device=whole.device)
        if whole.ndim == 2 and mask.heads > 1:
            whole = library.broadcast_to(whole, (len(out), *whole.shape))
        operands[name] = library.empty(whole.shape, dtype=whole.dtype, device=whole.device)
        source, target = (array.reshape(-1, *keep.shape) for array in (whole, operands[name]))
        multiply = functools.partial(library.multiply, source, keep, out=target)
        if name in problem.op.static_operands:
            multiply()
        else:
            calls.append(multiply)
    w, i = operands.values()
    if w.ndim == 3 and i.ndim == 2:  # The whole batch is then one tall product.
        w, out = w.reshape(-1, w.shape[-1]), out.reshape(-1, out.shape[-1])
    else:
        w, i = (library.broadcast_to(array, (len(out), *array.shape[-2:])) for array in (w, i))
    # The transpose is a view, which both libraries hand to GEMM as a flag.
    return in_order([*calls, functools.partial(library.matmul, w, i.swapaxes(-1, -2), out=out)])
