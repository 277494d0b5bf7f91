"""With this folder on PYTHONPATH, SIMULATED_GPUS gives every process simulated devices."""

import os

if "SIMULATED_GPUS" in os.environ:
    import simulated_devices  # noqa: F401
