"""One run's shared servers, as the host that starts them sees them."""

import secrets
from contextlib import AbstractContextManager
from pathlib import Path

from shardfleet.host.ports import LOOPBACK, free_port
from shardfleet.output.host_record import SharedEndpoint
from shardfleet.servers.addresses import bind_address, local_address, own_addresses
from shardfleet.servers.certificates import SharedAuthority
from shardfleet.servers.local.folder import HostFolder
from shardfleet.servers.local.servers import LocalServers
from shardfleet.servers.local.state import Public, ServerState
from shardfleet.servers.settings import load_settings
from shardfleet.servers.shared.relay import certified_name
from shardfleet.servers.shared.secret import Secret
from shardfleet.spec.errors import UsageError


class SharedServers:
    """Shared servers, whose addresses and ports are chosen first so that they can be recorded before the start."""

    def __init__(self, secret: Secret, prefix: Path) -> None:
        settings = load_settings()
        self.id = secrets.token_hex(8)
        self.local = LocalServers(settings.home, HostFolder.for_sharing(settings.home, self.id))
        self._secret = secret
        self._prefix = prefix
        addresses = [settings.address] if settings.address else own_addresses()[:16]
        if not addresses:
            addresses = [LOOPBACK]
        ports: dict[str, int] = {}
        for name in ("amqp", "redis"):
            ports[name] = free_port(ports.values(), settings.port_range)
        self.endpoint = SharedEndpoint(addresses=addresses, ports=ports, fingerprint=secret.fingerprint)
        self.bound_to = bind_address(addresses[0])

    def running(self) -> AbstractContextManager[ServerState]:
        """Start the servers for the length of a `with` block. They may still be booting when it begins."""
        return self.local.start_afresh(self._prepare)

    def _prepare(self, certificates: Path) -> ServerState:
        host = self.endpoint.addresses[0]
        ports = self.endpoint.ports
        authority = SharedAuthority(self._secret.derive("authority"))
        authority.issue_to_servers(certificates, [certified_name(self.id), local_address(host)])
        chosen = {"amqp_tls": ports["amqp"], "redis_tls": ports["redis"]}
        state = ServerState(
            ports=chosen,
            rabbit=self._secret.passwords("rabbitmq"),
            redis=self._secret.passwords("redis"),
            prefix=str(self._prefix),
            public=Public(host, authority.pem),
            client_pem=authority.issue_to_client(),
        ).on_free_ports()
        if not chosen.items() <= state.ports.items():
            raise UsageError(
                "Another program took a port that was chosen for the servers.", "Run this again."
            )
        return state
