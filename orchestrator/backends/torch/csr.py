"""torch's CSR products: `addmm` for a weight, and `sampled_addmm` for an output mask."""

import functools

from orchestrator.backends.library import csr
from orchestrator.kernels.common.space import Params
from orchestrator.ops.base import Array, Problem
from orchestrator.ops.entry_reference import sparse_matrix
from orchestrator.runtime.hosts import host_of
from orchestrator.runtime.launcher import Call, in_order


def bind(problem: Problem, buffers: dict[str, Array], settings: Params, kind: str) -> Call:
    """On a CPU the buffers are NumPy's, whose memory torch shares."""
    import torch

    host = host_of(kind)

    def weighted(product: csr.Product) -> Call:
        w, dense, out = map(torch.asarray, product[1:])
        weight = sparse_matrix(product.mask, w)
        return functools.partial(torch.addmm, out, weight, dense, beta=0, out=out)

    def sampled(product: csr.Product) -> Call:
        w, i, out = map(torch.asarray, product[1:])
        pattern, result = (sparse_matrix(product.mask, x) for x in (torch.zeros_like(out), out))
        return functools.partial(torch.sparse.sampled_addmm, pattern, w, i.T, beta=0, out=result)

    if "output" in problem.masks:
        return in_order(list(map(sampled, csr.joined(problem, buffers, host))))
    if settings.get("transpose", 1):
        return csr.by_rows(problem, buffers, host, transposer, weighted)
    return in_order([weighted(p._replace(i=p.i.T)) for p in csr.products(problem, buffers, host)])


def transposer(source: Array, target: Array) -> Call:
    """On a CPU, torch has a routine of its own for a single matrix."""
    import torch

    source, target = (torch.asarray(array).squeeze(0) for array in (source.mT, target))
    return functools.partial(target.copy_, source)
