import gc
import os
import sys
from pathlib import Path

import hypothesis
import pytest

from tests import support

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
os.environ["TVM_BIND_THREADS"] = "0"  # Or this process and its children keep only half the CPUs.
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "FORCE_COLOR"):
    os.environ.pop(name, None)

gc.set_threshold(100_000)  # With TVM, torch and MLflow loaded, a collection takes long.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.get_closest_marker("hopper"):
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not support.gpu():
        pytest.skip("no GPU")
    if item.get_closest_marker("hopper") and getattr(support.gpu(), "arch", "") != "sm_90":
        pytest.skip("no sm_90 GPU")


@pytest.fixture(scope="session", autouse=True)
def guarded_children():
    """Every Python process that a test starts loads the guard, and pytest's own workers don't."""
    guard = str(Path(__file__).parent / "e2e/guard")
    sys.path.append(guard)  # Some get their path from this.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [guard, os.environ.get("PYTHONPATH")]))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return support.cpu() if request.param == "cpu" else support.gpu()
