"""Free TCP ports on this host."""

import random
import socket
from collections.abc import Collection

from shardfleet.spec.errors import UnreachableError

LOOPBACK = "127.0.0.1"

# Below the range that the kernel gives to outgoing connections, which could take a restarting server's port.
USUAL_RANGE = range(16000, 32000)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def free_port(avoid: Collection[int] = (), among: range = USUAL_RANGE) -> int:
    for port in random.SystemRandom().sample(among, min(len(among), 200)):
        if port not in avoid and is_free(port):
            return port
    fix = "Widen SHARDFLEET_PORTS."
    if among == USUAL_RANGE:
        fix = "Check that the loopback interface is up and that this user may listen on it."
    raise UnreachableError(f"No port from {among[0]} to {among[-1]} could be opened on {LOOPBACK}.", fix)
