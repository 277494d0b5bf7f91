from typing import ClassVar

from orchestrator.ops.base import Role
from orchestrator.ops.masked_matmul import MaskedMatmul


class Spmm(MaskedMatmul):
    """O = (W ∘ mask) · Iᵀ."""

    name: ClassVar[str] = "spmm"
    roles: ClassVar[dict[str, Role]] = {"mask": "weight"}
