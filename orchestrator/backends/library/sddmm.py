import functools
from types import ModuleType

from orchestrator.backends.base import Call
from orchestrator.ops.base import Array


def bind(library: ModuleType, buffers: dict[str, Array]) -> Call:
    # The transpose is a view, which both libraries hand to GEMM as a flag.
    transposed = buffers["I"].swapaxes(1, 2)
    return functools.partial(library.matmul, buffers["W"], transposed, out=buffers["O"])
