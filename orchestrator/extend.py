"""The public names for an op, mask or back end of your own. docs/extending.md describes them."""

from orchestrator.backends.base import Backend, Candidate
from orchestrator.kernels.common.space import Space
from orchestrator.masks.base import Pattern
from orchestrator.ops.base import Operand, Problem
from orchestrator.ops.reference import whole_reference
from orchestrator.ops.unmasked import Declared, Unmasked
from orchestrator.planning.planners import Layout, Plan
from orchestrator.runtime.build import Build
from orchestrator.util.devices import Device
from orchestrator.util.errors import StageError, Status
