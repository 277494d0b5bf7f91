"""`backend=cusparselt`: the sparse tensor cores, for a weight that is pruned to 2:4."""

import functools

import numpy as np

from orchestrator.backends.base import Candidate
from orchestrator.backends.library.backend import Calling, is_dense
from orchestrator.kernels.common.space import Params, Space
from orchestrator.masks.algebra import reblocked
from orchestrator.masks.mask import Mask
from orchestrator.ops.base import Array, Problem
from orchestrator.planning.planners import Layout, Plan, Planner, Tiles
from orchestrator.runtime.build import Build
from orchestrator.runtime.launcher import Call, Returning
from orchestrator.util.devices import Device

_SEARCH = -1


class Cusparselt(Calling):
    """Through torch. By default the library's own search chooses the algorithm, once."""

    imports = ("torch",)

    def unsupported(self, problem: Problem, device: Device) -> str | None:
        if device.kind != "cuda" or device.capability < 80 or problem.dtype == "float32":
            return "backend cusparselt needs float16 or bfloat16, and an NVIDIA GPU from sm_80 on"
        is_spmm = problem.op.family == "masked_matmul" and list(problem.masks) == ["weight"]
        if not is_spmm or "W" not in problem.op.static_operands:
            return "backend cusparselt takes op=spmm, with op.static_w=true"
        if problem.sizes["m"] % 16 or problem.sizes["k"] % 16 or problem.sizes["n"] % 8:
            return "cuSPARSELt needs op.m and op.k to be multiples of 16, and op.n of 8"
        if not _is_two_of_four(problem.masks["weight"]):
            return "cuSPARSELt needs a mask that keeps at most 2 of each 4 neighbours, as mask=nm"
        return None

    def unsupported_plan(self, problem: Problem, device: Device, planner: Planner) -> str | None:
        if not isinstance(planner, Tiles) or is_dense(problem, planner):
            return "backend cusparselt has only its own plan: use plan=auto"
        return None

    def space(self, problem: Problem, device: Device, planner: Planner) -> Space:
        """The library's search runs with a warm L2, and so may miss the fastest."""
        return Space({"algorithm": range(_SEARCH, 8)})

    def generate(
        self, problem: Problem, device: Device, planner: Planner, params: Params
    ) -> Candidate:
        plan = Plan("2:4", Layout.MATRIX, stats={"skipped_work": 0.5})
        return self.candidate(device, plan, {"algorithm": _SEARCH} | params)

    def prepare(
        self, build: Build, problem: Problem, device: Device, buffers: dict[str, Array]
    ) -> Call:
        import torch

        w, i = (buffers[name].reshape(-1, *buffers[name].shape[-2:]) for name in "WI")
        kept, calls = torch.asarray(problem.masks["weight"].dense(), device=w.device), []
        chosen = {"alg_id": self.settings(build)["algorithm"]}
        for b in range(len(buffers["O"])):
            packed = torch._cslt_compress(w[b % len(w)] * kept[b % len(kept)])
            dense = i[b % len(i)].T
            if chosen["alg_id"] == _SEARCH:
                found = torch._C._cusparselt.mm_search(packed, dense, None, None, None, False)
                chosen = dict(zip(("alg_id", "split_k", "split_k_mode"), found, strict=False))
            calls.append(functools.partial(torch._cslt_sparse_mm, packed, dense, **chosen))
        return Returning(lambda: [call() for call in calls])


def _is_two_of_four(mask: Mask) -> bool:
    if mask.density > 0.5:
        return False
    if mask.block[1] % 4:
        mask = reblocked(mask, (16, 16))
    counts = np.count_nonzero(mask.patterns.reshape(-1, 4), axis=1)
    return not mask.whole().any() and counts.max(initial=0) <= 2
