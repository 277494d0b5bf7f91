"""The public names for an op, mask or back end of your own. docs/extending.md describes them."""

from orchestrator.backends.base import Backend, Build, Candidate, Space
from orchestrator.devices import Device
from orchestrator.errors import StageError, Status
from orchestrator.masks.base import Pattern
from orchestrator.ops.base import Problem
from orchestrator.ops.unmasked import Unmasked, whole_reference
from orchestrator.planning.base import Layout, Plan

__all__ = [
    "Backend",
    "Build",
    "Candidate",
    "Device",
    "Layout",
    "Pattern",
    "Plan",
    "Problem",
    "Space",
    "StageError",
    "Status",
    "Unmasked",
    "whole_reference",
]
