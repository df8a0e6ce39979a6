"""Loopback ports that lead, over mutual TLS, to whichever host serves a shared run.

So consumers keep one pair of URLs through every change of host, and never hold a private key.
"""

import asyncio
import ssl
import threading
from contextlib import suppress
from functools import partial

from typing_extensions import Self

from shardfleet.host.ports import LOOPBACK
from shardfleet.output.host_record import SharedEndpoint
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.addresses import network_identity
from shardfleet.servers.certificates import SharedAuthority
from shardfleet.servers.config import OWNER
from shardfleet.servers.pipes import CHUNK, Streams, pipe
from shardfleet.servers.probes import tls_context
from shardfleet.servers.shared.secret import Secret

_DIAL_PATIENCE = 4.0


def certified_name(servers: str) -> str:
    """Return the host name in these servers' certificate, so that no other servers can answer for them."""
    return f"s{servers}.shardfleet.invalid"


class Relay:
    def __init__(self, secret: Secret, connect_timeout: float) -> None:
        authority = SharedAuthority(secret.derive("authority"))
        self._tls = tls_context(authority.pem, authority.issue_to_client())
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay", daemon=True)
        self._thread.start()
        self._target: tuple[str, SharedEndpoint] | None = None
        self._good_address: str | None = None
        self._links: set[asyncio.Task[None]] = set()
        self._listeners = {name: self._listen(name) for name in ("amqp", "redis")}
        self.ports = {name: server.sockets[0].getsockname()[1] for name, server in self._listeners.items()}
        # Behind the TLS proxy, a name is all that tells one host's connections from another's.
        redis = f"{LOOPBACK}:{self.ports['redis']}/0?client_name={network_identity()}"
        self.urls = ServerUrls(
            f"amqp://{OWNER}:{secret.passwords('rabbitmq').owner}@{LOOPBACK}:{self.ports['amqp']}/%2F",
            f"redis://default:{secret.passwords('redis').owner}@{redis}",
            connect_timeout=connect_timeout,
            by_record=True,
            place="the serving host",
        )

    def _listen(self, name: str) -> asyncio.Server:
        start = asyncio.start_server(partial(self._accept, name), LOOPBACK, 0, limit=CHUNK)
        return asyncio.run_coroutine_threadsafe(start, self._loop).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self) -> None:
        for listener in self._listeners.values():
            listener.close()
        self._switch(None)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def lead_to(self, servers: str, endpoint: SharedEndpoint) -> None:
        """Point the relay at these servers. Earlier connections are dropped, so nobody waits on a frozen host."""
        self._loop.call_soon_threadsafe(self._switch, (servers, endpoint))

    def _switch(self, target: tuple[str, SharedEndpoint] | None) -> None:
        self._target = target
        self._good_address = None
        for link in self._links:
            link.cancel()

    def _accept(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = asyncio.ensure_future(self._carry(name, reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)
        link.add_done_callback(lambda _: writer.close())

    async def _carry(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._target is None:
            return
        far = await self._dial(name, *self._target)
        if far is None:
            return
        _, far_writer = far
        try:
            await pipe((reader, writer), far)
        finally:
            far_writer.transport.abort()

    async def _dial(self, name: str, servers: str, endpoint: SharedEndpoint) -> Streams | None:
        """Connect by the address that worked last, or else try all of the host's addresses at once."""
        addresses = [self._good_address] if self._good_address else endpoint.addresses
        self._good_address = None
        winner: list[Streams] = []

        async def try_one(address: str) -> None:
            with suppress(OSError, ssl.CertificateError):
                reader, writer = await asyncio.open_connection(
                    address,
                    endpoint.ports[name],
                    ssl=self._tls,
                    server_hostname=certified_name(servers),
                    limit=CHUNK,
                )
                if winner:
                    writer.transport.abort()
                    return
                self._good_address = address
                winner.append((reader, writer))
                for other in tries - {asyncio.current_task()}:
                    other.cancel()

        tries = {asyncio.ensure_future(try_one(address)) for address in addresses}
        try:
            await asyncio.wait(tries, timeout=_DIAL_PATIENCE)
        finally:
            for one in tries:
                one.cancel()
        return winner[0] if winner else None
