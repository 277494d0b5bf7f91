"""Kernels for a torch model, without a sweep. docs/attention.md describes them."""

from orchestrator.nn.functional import attention
from orchestrator.nn.mask import Mask
from orchestrator.nn.transformers import register_transformers

__all__ = ["Mask", "attention", "register_transformers"]
