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

# Every Python process that a test starts loads the guard. Some get their path from `sys.path`.
GUARD = str(Path(__file__).parent / "e2e/guard")
sys.path.append(GUARD)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [GUARD, os.environ.get("PYTHONPATH")]))
os.environ["GUARD_LOG"] = os.devnull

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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return support.cpu() if request.param == "cpu" else support.gpu()
