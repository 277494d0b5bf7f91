import gc
import os
import sys
from pathlib import Path

import hypothesis
import ml_dtypes  # noqa: F401 (TVM knows bfloat16 arrays only if this comes first)
import pytest

from tests import support
from tests.e2e.project import SIMULATED

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
os.environ["TVM_BIND_THREADS"] = "0"  # Or this process and its children keep only half the CPUs.
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "FORCE_COLOR"):
    os.environ.pop(name, None)

gc.set_threshold(100_000)  # With TVM, torch and MLflow loaded, a collection takes long.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_itemcollected(item):
    if item.get_closest_marker("hopper"):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("it takes --full")
    if item.get_closest_marker("gpu") and not support.gpu():
        pytest.skip("no GPU")
    if item.get_closest_marker("hopper") and getattr(support.gpu(), "arch", "") != "sm_90":
        pytest.skip("no sm_90 GPU")


@pytest.fixture(scope="session", autouse=True)
def guarded_children(tmp_path_factory):
    """Every Python process that a test starts loads the guard, and pytest's own workers don't."""
    guard, own = str(Path(__file__).parent / "e2e/guard"), tmp_path_factory.mktemp("children")
    sys.path[:0] = guard, str(SIMULATED)  # Workers get their path from this.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [guard, os.environ.get("PYTHONPATH")]))
    os.environ |= {"GUARD_LOG": str(own / "guard.log"), "KERNELSWEEP_LOCKS": str(own)}
    os.environ["XDG_CACHE_HOME"] = str(own)
    (own / "guard.log").touch()
    yield
    assert "outside" not in (own / "guard.log").read_text()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return support.cpu() if request.param == "cpu" else support.gpu()
