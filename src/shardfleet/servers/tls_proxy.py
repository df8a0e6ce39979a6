"""The process that ends TLS in front of Redis. Redis's own TLS has had flaws that need no login."""

import argparse
import asyncio
import socket
import ssl
from contextlib import closing, suppress
from pathlib import Path

from shardfleet.host.processes import raise_file_limit
from shardfleet.servers.config import CA_FILE, CERTIFICATE_FILE, KEY_FILE
from shardfleet.servers.pipes import CHUNK, pipe

_HANDSHAKE_PATIENCE = 10.0
_BACKLOG = 4096
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 20, socket.TCP_KEEPCNT: 3}


def _context(certificates: Path, *, mutual: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / CERTIFICATE_FILE, certificates / KEY_FILE)
    if mutual:
        context.load_verify_locations(certificates / CA_FILE)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _enable_keepalive(link: socket.socket) -> None:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        link.setsockopt(socket.IPPROTO_TCP, option, value)


async def _serve(options: argparse.Namespace) -> None:
    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            _enable_keepalive(writer.get_extra_info("socket"))
            redis_reader, redis_writer = await asyncio.open_connection(
                options.redis_host, options.redis_port, limit=CHUNK
            )
            with closing(redis_writer):
                await pipe((reader, writer), (redis_reader, redis_writer))

    server = await asyncio.start_server(
        carry,
        options.address,
        options.port,
        ssl=_context(options.certificates, mutual=options.mutual),
        ssl_handshake_timeout=_HANDSHAKE_PATIENCE,
        backlog=_BACKLOG,
        limit=CHUNK,
    )
    await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("port", type=int)
    parser.add_argument("redis_host")
    parser.add_argument("redis_port", type=int)
    parser.add_argument("certificates", type=Path)
    parser.add_argument("--mutual", action="store_true", help="clients need a certificate too")
    raise_file_limit()
    asyncio.run(_serve(parser.parse_args()))


if __name__ == "__main__":
    main()
