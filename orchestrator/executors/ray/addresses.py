"""The address of a cluster's head."""

import ipaddress
import os
import socket

from orchestrator.executors.ray.node import LOOPBACK, QUIET
from orchestrator.util.errors import UsageError


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "://" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"{address}: expected the head's HOST:PORT")
    return host.strip("[]"), int(port)


def reached(address: str) -> str:
    """The head's IP address. Ray itself would try one that doesn't answer for minutes."""
    try:
        with socket.create_connection(split(address), timeout=10) as link:
            return str(link.getpeername()[0])
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from error


def prepare_for(ip: str | None) -> None:
    """Before Ray is imported. With a head on loopback, nothing of ours listens elsewhere."""
    os.environ.update(QUIET | (LOOPBACK if ip and ipaddress.ip_address(ip).is_loopback else {}))
