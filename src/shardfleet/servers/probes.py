"""Whether a local server is ready, asked over a plain socket."""

import socket
import ssl
import tempfile
from contextlib import ExitStack

from shardfleet.host.ports import LOOPBACK

_AMQP_GREETING = b"AMQP\x00\x00\x09\x01"
_AMQP_METHOD_FRAME = b"\x01\x00\x00"
_EPMD_LIST_NAMES = b"\x00\x01n"


def tls_context(ca_pem: str, client_pem: str | None = None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca_pem)
    if client_pem:
        with tempfile.NamedTemporaryFile("w") as file:  # ssl takes a key from a file only
            print(client_pem, file=file, flush=True)
            context.load_cert_chain(file.name)
    return context


def rabbit_answers(port: int, address: str = LOOPBACK, tls: ssl.SSLContext | None = None) -> bool:
    return _replies(address, port, _AMQP_GREETING, _AMQP_METHOD_FRAME, tls)


def redis_answers(
    port: int, password: str, address: str = LOOPBACK, tls: ssl.SSLContext | None = None
) -> bool:
    """False while Redis loads its data, and for a Redis that is not ours."""
    return _replies(address, port, f"AUTH {password}\r\nPING\r\n".encode(), b"+OK\r\n+PONG", tls)


def completes_handshake(port: int, address: str, tls: ssl.SSLContext) -> bool:
    return _replies(address, port, b"", b"", tls)


def epmd_answers(port: int) -> bool:
    return _replies(LOOPBACK, port, _EPMD_LIST_NAMES, port.to_bytes(4, "big"))


def _replies(
    address: str, port: int, request: bytes, expected: bytes, tls: ssl.SSLContext | None = None
) -> bool:
    try:
        with ExitStack() as stack:
            link = stack.enter_context(socket.create_connection((address, port), timeout=2))
            if tls:
                link = stack.enter_context(tls.wrap_socket(link, server_hostname=address))
            link.sendall(request)
            return stack.enter_context(link.makefile("rb")).read(len(expected)) == expected
    except OSError:
        return False
