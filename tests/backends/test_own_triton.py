"""A Triton kernel as users write it: with decorators, helpers, and arguments of any type."""

import pickle
import re
import sys

import pytest
import torch

from orchestrator.planning.planners import Tiles
from orchestrator.util.callables import pickled
from orchestrator.util.errors import UsageError
from orchestrator.util.sources import module_of, run_file
from orchestrator.util.sources.triton_kernels import source_of
from tests import support
from tests.own import own

TUNED = """
import torch, triton, triton.language as tl

def small(configs, named_args, **kwargs):
    return [c for c in configs if c.kwargs["BLOCK"] <= named_args["x_ptr"].shape[0]]

configs = [triton.Config({"BLOCK": b, "SUM": tl.float32}, num_warps=1) for b in (32, 16, 64)]

@triton.autotune(configs, key=["n"], prune_configs_by={"early_config_prune": small})
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0,
                    "BIASED": lambda args: args["bias_ptr"] is not None})
@triton.jit
def gather(x_ptr, at_ptr, out_ptr, total_ptr, bias_ptr, n, stride, BLOCK: tl.constexpr,
           SUM: tl.constexpr, EVEN: tl.constexpr, BIASED: tl.constexpr):
    tl.static_assert(EVEN == (BLOCK == 16) and not BIASED)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x_ptr + tl.load(at_ptr + i, i < n, 0) * stride, i < n, 0)
    tl.store(out_ptr + i, values > 0, i < n)
    tl.atomic_add(total_ptr, tl.sum(values.to(SUM)))

OUTPUTS = ["out", "total"]
grid = lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)
def args():
    x, out = torch.randn(96).half()[::2], torch.empty(48, dtype=torch.bool)
    return dict(x=x, at=torch.randperm(48), out=out, total=torch.zeros(1), bias=None, n=48, step=2)
reference = lambda x, at: (x[at] > 0, x.sum())
"""
HOOKED = TUNED.replace("num_warps=1", "pre_hook=lambda a: a['total_ptr'].zero_()")


def outcome(folder, text, device):
    it = own(folder, text, device)
    space = [params["BLOCK"] for params in it.backend.space(it.problem, device, Tiles())]
    last = list(it.backend.space(it.problem, device, Tiles()))[-1]
    assert it.passes(**last)
    x, total = torch.ones(48).half().to(device.kind), torch.full((1,), 2.0).to(device.kind)
    kernel, at = it.kernel(**last), torch.arange(48).to(device.kind)
    out, total = kernel(x, at, *[total] * ("total" in kernel.inputs))
    return space, it.backend.runtime(device).kind, out.all().item(), total.item()


def test_autotune_gives_the_space_and_heuristics_are_applied(tmp_path, device):
    kind = "cubin" if device.kind == "cuda" else "interpreter"
    assert support.with_triton(device, outcome, tmp_path, TUNED, device) == (
        [32, 16],
        kind,
        True,
        50,
    )


def test_a_configurations_hook_runs_before_each_launch(tmp_path, device):
    found = support.with_triton(device, outcome, tmp_path, HOOKED, device)
    assert found == ([32, 16], "function", True, 48)


def test_it_is_built_for_a_gpu_with_its_pointers_types(tmp_path):
    build = own(tmp_path, TUNED, support.gpu_model("sm_90")).runnable().build
    (launch,) = build.manifest.launches
    assert (launch.args[:6], launch.grid) == (("x", "at", "out", "total", "n", "stride"), (2, 1, 1))


def test_arguments_out_of_order_and_a_misspelt_option_are_refused(tmp_path):
    plain = TUNED[: TUNED.index("@triton.autotune")] + TUNED[TUNED.index("@triton.jit") :]
    space = "dict(BLOCK=[16], SUM=[1], EVEN=[1], BIASED=[0], num_warp=[2])"
    with pytest.raises(UsageError, match="SPACE has num_warp, which neither"):
        own(tmp_path, f"{plain}grid, SPACE = 3, {space}")
    with pytest.raises(UsageError, match=re.escape("give them by the kernel's names")):
        own(tmp_path, TUNED.replace("n=48, step=2", "step=2, n=48"))


HELPERS = """
import triton
from triton import language
from triton.language import exp as power

SCALE = language.constexpr(float("inf"))

@triton.jit
def twice(x):
    return language.minimum(2 * power(x), SCALE)
"""
SCRIPT = """
import math, threading
import triton, triton.language as tl
import helpers

SCALE, KIND, LOCK = tl.constexpr(3), tl.constexpr(tl.float16), threading.Lock()

@triton.jit
def twice(x):
    return helpers.twice(x) * SCALE * math.pi

def make(inner):
    @triton.autotune([triton.Config({"N": 4})], key=[])
    @triton.jit(do_not_specialize=["n"])
    def kernel(x, n, N: tl.constexpr):
        language = tl.load(x + tl.arange(0, N))
        tl.store(x + tl.arange(0, N), inner(language).to(KIND))
    return kernel

kernel = make(twice)
"""


def test_a_live_kernel_becomes_a_file_with_all_that_it_uses(tmp_path):
    def live(helpers=HELPERS, script=SCRIPT):
        (tmp_path / "helpers.py").write_text(helpers)
        (tmp_path / "script.py").write_text(script)
        sys.modules["linecache"].checkcache()
        return run_file(str(tmp_path / "script.py"))["kernel"]

    source = source_of(live().fn)
    names = vars(module_of(source))
    assert sorted(names[name].value for name in ("SCALE", "SCALE_")) == [3, float("inf")]
    assert names["kernel"].do_not_specialize == ["n"]
    assert source_of(names["kernel"]) == source
    head = "kernel, OUTPUTS, grid, SPACE = kernel, ['x'], 1, {'N': [4]}\n"
    text = f"{source}{head}args = {{'x': np.ones(4, np.float32), 'n': 1}}"
    assert (
        b"ex2"
        in own(tmp_path, text, support.gpu_model("sm_90")).runnable().build.files["kernel.ptx"]
    )

    first = pickled(live(), "it")
    assert pickle.loads(first.payload).configs[0].kwargs == {"N": 4}
    assert pickled(live(script="# Moved.\n" + SCRIPT), "it").key == first.key
    assert pickled(live(HELPERS.replace("2 *", "4 *")), "it").key != first.key
    with pytest.raises(UsageError, match="uses LOCK, a lock that can't be written as source"):
        source_of(live(script=SCRIPT.replace("to(KIND)", "to(LOCK)")).fn)
