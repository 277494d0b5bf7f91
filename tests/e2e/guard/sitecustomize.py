"""Loaded by every Python process of a tested command: it keeps them all on loopback.

A look-up or a connection that would leave is refused before it happens, and written down.
The scheduler's statistics and a GPU's other processes are hidden, or tests that run side by side
would drop each other's times.
"""

import contextlib
import gc
import os
import sys

LOOPBACK = ("127.", "::1", "localhost", "::ffff:127.")
LOOPBACK += tuple(os.environ.get("GUARD_OWN_NETWORK", "").split())  # In a test's namespaces.


def note(line):
    with open(os.environ.get("GUARD_LOG", os.devnull), "a") as log:
        log.write(line + "\n")


def audit(event, args):
    host = None
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event == "import" and args[0] in ("ray", "tvm"):
        note(f"import {args[0]}")
    elif event == "open" and str(args[0]).endswith("/schedstat"):
        raise FileNotFoundError(args[0])
    if isinstance(host, str) and not host.startswith(LOOPBACK) and host != os.uname().nodename:
        note(f"outside {host}")
        raise OSError(f"the tests allow loopback only, not {host}")


sys.addaudithook(audit)
if "SIMULATED_GPUS" in os.environ:
    import simulated_devices  # noqa: F401
elif os.path.exists("/dev/nvidiactl"):
    with contextlib.suppress(ImportError):
        import pynvml

        pynvml.nvmlDeviceGetComputeRunningProcesses = lambda gpu: [os.getpid()]
        pynvml.nvmlDeviceGetGraphicsRunningProcesses = lambda gpu: []
gc.set_threshold(100_000)  # These processes mostly import, and collecting takes a tenth of that.
