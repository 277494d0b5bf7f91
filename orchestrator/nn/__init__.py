"""Kernels for a torch model, which docs/attention.md and docs/pruned.md describe."""

from orchestrator.nn.functional import attention
from orchestrator.nn.mask import Mask
from orchestrator.nn.sparse_linear import SparseLinear
from orchestrator.nn.sparsifying import sparsify
from orchestrator.nn.transformers import register_transformers

__all__ = ["Mask", "SparseLinear", "attention", "register_transformers", "sparsify"]
