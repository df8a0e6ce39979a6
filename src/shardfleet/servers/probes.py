"""Whether a local server is ready, asked over a plain socket."""

import socket
import ssl
from contextlib import ExitStack

from shardfleet.servers.ports import LOOPBACK

_AMQP_GREETING = b"AMQP\x00\x00\x09\x01"
_AMQP_METHOD_FRAME = b"\x01\x00\x00"
_EPMD_LIST_NAMES = b"\x00\x01n"


def rabbit_answers(port: int, address: str = LOOPBACK, ca_pem: str | None = None) -> bool:
    return _replies(address, port, _AMQP_GREETING, _AMQP_METHOD_FRAME, ca_pem)


def redis_answers(port: int, password: str, address: str = LOOPBACK, ca_pem: str | None = None) -> bool:
    """False while Redis loads its data, and for a Redis that is not ours."""
    return _replies(address, port, f"AUTH {password}\r\nPING\r\n".encode(), b"+OK\r\n+PONG", ca_pem)


def epmd_answers(port: int) -> bool:
    return _replies(LOOPBACK, port, _EPMD_LIST_NAMES, port.to_bytes(4, "big"))


def _replies(address: str, port: int, request: bytes, expected: bytes, ca_pem: str | None = None) -> bool:
    try:
        with ExitStack() as stack:
            link = stack.enter_context(socket.create_connection((address, port), timeout=2))
            if ca_pem:
                context = ssl.create_default_context(cadata=ca_pem)
                link = stack.enter_context(context.wrap_socket(link, server_hostname=address))
            link.sendall(request)
            return stack.enter_context(link.makefile("rb")).read(len(expected)) == expected
    except OSError:
        return False
