"""Whether a local server is ready, asked over a plain socket."""

import socket

from shardfleet.servers.ports import LOOPBACK

_AMQP_GREETING = b"AMQP\x00\x00\x09\x01"
_AMQP_METHOD_FRAME = b"\x01\x00\x00"
_EPMD_LIST_NAMES = b"\x00\x01n"


def rabbit_answers(port: int) -> bool:
    return _replies(port, _AMQP_GREETING, _AMQP_METHOD_FRAME)


def redis_answers(port: int, password: str) -> bool:
    """False while Redis loads its data, and for a Redis that is not ours."""
    return _replies(port, f"AUTH {password}\r\nPING\r\n".encode(), b"+OK\r\n+PONG")


def epmd_answers(port: int) -> bool:
    return _replies(port, _EPMD_LIST_NAMES, port.to_bytes(4, "big"))


def _replies(port: int, request: bytes, expected: bytes) -> bool:
    try:
        with socket.create_connection((LOOPBACK, port), timeout=2) as link, link.makefile("rb") as replies:
            link.sendall(request)
            return replies.read(len(expected)) == expected
    except OSError:
        return False
