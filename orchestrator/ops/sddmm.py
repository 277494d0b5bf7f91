from typing import ClassVar

from orchestrator.ops.base import Role
from orchestrator.ops.masked_matmul import MaskedMatmul


class Sddmm(MaskedMatmul):
    """O = (W · Iᵀ) ∘ mask."""

    name: ClassVar[str] = "sddmm"
    roles: ClassVar[dict[str, Role]] = {"mask": "output"}
