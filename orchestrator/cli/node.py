"""`kernelsweep node`: runs one node of a cluster, until it is ended or loses the head."""

import argparse
import contextlib
import ipaddress
import os
import socket
import time

from orchestrator.executors.ray import addresses
from orchestrator.executors.ray.node import LocalNode, NodeSpec, token_file
from orchestrator.util import devices
from orchestrator.util.errors import UsageError

_WAIT_FOR_HEAD_S = 300


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="kernelsweep node", description=__doc__)
    parser.add_argument("address", metavar="HOST:PORT", help="of the head")
    parser.add_argument("--head", action="store_true", help="this node is the head")
    parser.add_argument("--cpus", type=int, default=devices.usable_cpus(), help="offer only these")
    parser.add_argument("--gpus", type=int, help="offer only the first of them")
    options = parser.parse_args(arguments)
    host, port = addresses.split(options.address)
    gpus = list(devices.visible_gpus())
    for name, most in (("cpus", devices.usable_cpus()), ("gpus", len(gpus))):
        if not 0 <= (getattr(options, name) or 0) <= most:
            raise UsageError(f"--{name}={getattr(options, name)}: this machine gives us {most}")
    if not (os.environ.get("RAY_AUTH_TOKEN") or token_file().exists()):
        raise UsageError(f"a cluster needs a token: set RAY_AUTH_TOKEN, or write {token_file()}")
    os.environ["RAY_AUTH_MODE"] = "token"
    ip = _own(host, port) if options.head else _awaited(options.address)
    addresses.prepare_for(ip)
    address = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
    node = LocalNode(NodeSpec(options.cpus, gpus[: options.gpus], address, joins=not options.head))
    try:
        role = "the head" if options.head else "a node"
        print(f"{socket.gethostname()} is {role} of {node.address()}", flush=True)
        raise UsageError(f"the node has ended: {node.wait()}")
    except KeyboardInterrupt:
        pass
    finally:
        node.stop()


def _own(host: str, port: int) -> str:
    try:
        family, _, _, _, (ip, *_) = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((ip, port), family=family).close()
    except OSError as error:
        raise UsageError(f"cannot listen at {host}:{port}: {error.strerror}") from error
    if ipaddress.ip_address(ip).is_unspecified:
        raise UsageError(f"{host}: give the address at which the other nodes reach this one")
    return str(ip)


def _awaited(address: str) -> str:
    """All nodes may be started at once."""
    deadline = time.monotonic() + _WAIT_FOR_HEAD_S
    while time.monotonic() < deadline:
        with contextlib.suppress(UsageError):
            return addresses.reached(address)
        time.sleep(0.5)
    return addresses.reached(address)
