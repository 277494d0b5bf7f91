import dataclasses
import itertools
import subprocess
import sys

from orchestrator.backends.library.backend import Library
from orchestrator.util.errors import Status
from orchestrator.util.keys import PACKAGE
from tests import support

CALLS = []


class Named(Library):
    name: str

    def prepare(self, build, problem, device, buffers):
        assert all(array.ctypes.data % 64 == 0 for array in buffers.values())
        assert buffers["W"].min() < 0 < buffers["W"].max()
        call = super().prepare(build, problem, device, buffers)
        return lambda: (CALLS.append(self.name), call())


class Broken(Library):
    def prepare(self, build, problem, device, buffers):
        raise ValueError("no such kernel")


def measured(*backends, **settings):
    problem, device = support.problem(m=33), support.cpu()
    entries = [dataclasses.replace(support.library(problem, device), backend=b) for b in backends]
    return support.outcomes(
        problem, device, *entries, settings=support.QUICK.model_copy(update=settings)
    )


def test_runnables_take_turns():
    CALLS.clear()
    a, b = measured(Named(name="a"), Named(name="b"))
    turns = "".join(name for name, _ in itertools.groupby(CALLS))
    assert len(a.samples_us) == len(b.samples_us) >= 3
    assert turns == "ab" * (4 + len(a.samples_us))  # With three checks and the warm-up.


def test_a_first_measurement_waits_for_no_import_of_tvm_or_torch():
    code = (
        "import sys; from tests import support as s; s.harness.preload(s.Tvm(), s.cpu(), True);"
        "print({'tvm_ffi', 'torch'} <= sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent) == b"True\n"


def test_a_gpus_first_trace_has_no_import_of_inductor_in_it():
    code = (
        "import sys; from tests import support as s; import torch;"
        "s.harness.preload(s.Tvm(), s.gpu_model('sm_90')); before = set(sys.modules);"
        "profile = torch.profiler.profile(); profile.start(); profile.stop();"
        "print([name for name in sys.modules.keys() - before if 'inductor' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent) == b"[]\n"


def test_a_time_without_enough_evidence_is_flagged():
    (timing,) = measured(Library(), min_samples=10_000)
    assert timing.noisy
    assert timing.interval_us[0] <= timing.median_us <= timing.interval_us[1]


def test_the_seed_decides_the_inputs():
    errors = [measured(Library(), seed=seed)[0].rel_error for seed in (1, 1, 2)]
    assert errors[0] == errors[1] != errors[2]


def test_a_runnable_that_raises_fails_alone():
    broken, fine = measured(Broken(), Library())
    assert (broken.status, broken.message) == (Status.RUNTIME_ERROR, "ValueError: no such kernel")
    assert fine.median_us > 0
