"""The driver's connection to Ray."""

import contextlib
import logging
import os
import signal
import warnings
from collections.abc import Iterator
from pathlib import Path

import ray

from orchestrator.executors.ray.node import DRIVERS_NODE
from orchestrator.util.errors import UsageError
from orchestrator.util.threads import in_thread

_ERRORS = (ConnectionError, ray.exceptions.RayError, RuntimeError, ValueError)
_LEAVING_S = 1.5


@contextlib.contextmanager
def connected(
    address: str, node: str | None = None, working_dir: Path | None = None
) -> Iterator[None]:
    """`node` is the folder of the node on this machine through which the driver joins."""
    on_termination = signal.getsignal(signal.SIGTERM)
    with _joining(address), warnings.catch_warnings(action="ignore"):
        ray.init(
            address=address,
            runtime_env={"working_dir": str(working_dir)} if working_dir else None,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            _temp_dir=node,
        )
    signal.signal(signal.SIGTERM, on_termination)  # Ray puts in a handler of its own.
    try:
        yield
    finally:
        with contextlib.suppress(TimeoutError):  # It waits for a head that is gone.
            in_thread(ray.shutdown).result(_LEAVING_S)


def node_here(address: str) -> str | None:
    """The folder of a node that the cluster has on this machine, and that no driver will end."""
    from ray._private.services import find_node_ids
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    with _joining(address):
        nodes = GcsClient(address=address).get_all_node_info(timeout=30)
    here = find_node_ids()
    usable = (
        node
        for id_, node in nodes.items()
        if id_.hex() in here and node.state == node.ALIVE and node.node_name != DRIVERS_NODE
        if os.path.exists(node.raylet_socket_name)
    )
    found = max(usable, key=lambda node: node.is_head_node, default=None)
    return str(found.temp_dir) if found else None


def own_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


@contextlib.contextmanager
def _joining(address: str) -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        cause = last_line(error)
        if isinstance(error, ray.exceptions.AuthenticationError):
            cause = "it needs its token, in RAY_AUTH_TOKEN or ~/.ray/auth_token"
        raise UsageError(f"cannot join Ray at {address}: {cause}") from error
