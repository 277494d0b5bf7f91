import os

if "SIMULATED_GPUS" in os.environ:
    import simulated_devices  # noqa: F401
